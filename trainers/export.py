"""Write what a run has learned in the forms that stock diffusers loads, and read it back."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from h3core import __version__
from h3core.custom_modules.adapters import DEFAULT_ADAPTER, lora_weights
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.errors import CheckpointError
from h3core.files import PARTIAL, read_json, remove, write_json
from h3core.trainers.assembly import Assembly
from h3core.weights.lora_file import EXPORT_VERSION, EXTRA_FILE, LORA_FILE, PREFIX, own_metadata, write_lora
from h3core.weights.shards import read_tensors, write_shards, write_tensors


def lora_path(folder: Path, adapter: str) -> Path:
    return (folder if adapter == DEFAULT_ADAPTER else folder / "adapters" / adapter) / LORA_FILE


def export(assembly: Assembly, masters: Mapping[str, torch.Tensor], folder: Path, step: int) -> None:
    """LoRAs are written from their float32 masters; a whole transformer in the dtypes it ran in."""
    config, transformer = assembly.config, assembly.transformer
    about = {
        "version": __version__,
        "base": config.pretrained_model_name_or_path,
        "partition": "transformer",
        "step": step,
        "trigger_words": sorted({trainer.trigger_word for trainer in config.trainers if trainer.trigger_word}),
        "attn_configs": {trainer.name: trainer.attn_config.to_dict() for trainer in config.trainers},
    }
    for name, lora in config.adapters_in_use().items():
        weights = {
            key: masters[f"{key.removesuffix('weight')}{name}.weight"] for key in lora_weights(transformer, name)
        }
        write_lora(lora_path(folder, name), weights, lora.rank, lora.alpha or lora.rank, about)
    if extra := assembly.extra_state():
        write_tensors(
            folder / EXTRA_FILE, {name: masters.get(name, value) for name, value in extra.items()}, own_metadata(about)
        )
    if config.lora is None:
        write_transformer(folder / "transformer", assembly, step)
    for trainer in assembly.trainers:
        trainer.save_model(folder)


def write_transformer(folder: Path, assembly: Assembly, step: int) -> None:
    """Frozen weights come from the base's files, so the export is whole however they were folded or quantised.

    An earlier export is replaced file by file, once all of the new one is on disk.
    """
    trained, base = assembly.storage.trained, assembly.base
    weights = {name: assembly.transformer.get_parameter(name) if name in trained else base[name] for name in base}
    staged = folder.with_name(f".{folder.name}{PARTIAL}")
    remove(staged)
    write_shards(staged, weights)
    assembly.transformer.save_config(staged)
    earlier = (read_json(folder / "h3core.json") or {}).get("files", [])
    names = sorted(file.name for file in staged.iterdir())
    folder.mkdir(exist_ok=True)
    for name in names:
        (staged / name).replace(folder / name)
    staged.rmdir()
    for name in set(earlier) - set(names):
        (folder / Path(name).name).unlink(missing_ok=True)
    write_json(folder / "h3core.json", {"format_version": EXPORT_VERSION, "step": step, "files": names})


@torch.no_grad()
def load_export(assembly: Assembly, folder: Path, plans: list[BlockPlan] | None = None) -> int:
    """Fill a weightless assembly with the base and with what `export` wrote to `folder`. Returns that export's step."""
    config, step = assembly.config, 0
    if config.lora is None:
        step = (read_json(folder / "transformer" / "h3core.json") or {}).get("step", 0)
    assembly.load(plans, folder / "transformer" if config.lora is None else None)
    files: dict[Path, Mapping[str, torch.Tensor]] = {
        lora_path(folder, name): {PREFIX + key: w for key, w in lora_weights(assembly.transformer, name).items()}
        for name in config.adapters_in_use()
    }
    if extra := assembly.extra_state():
        files[folder / EXTRA_FILE] = extra
    for path, targets in files.items():
        tensors, metadata = read_tensors(path)
        copy_exactly(tensors, targets, path)
        step = json.loads(metadata.get("h3core", "{}")).get("step", step)
    return int(step)


def copy_exactly(source: Mapping[str, torch.Tensor], targets: Mapping[str, torch.Tensor], path: Path) -> None:
    """Nothing is copied unless every name and shape agrees."""
    for name in sorted(source.keys() | targets.keys()):
        saved, wanted = (list(side[name].shape) if name in side else "absent" for side in (source, targets))
        if saved != wanted:
            raise CheckpointError(f"{path} does not fit this config: {name} is {saved} there and {wanted} here.")
    for name, target in targets.items():
        target.detach().copy_(source[name])
