"""Write what a run has learned in the forms that stock diffusers loads, and read it back."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.lora.adapters import DEFAULT_ADAPTER, base_name, lora_path, lora_weights
from h3core.engine.config import RunConfig
from h3core.engine.output.about import describe
from h3core.engine.stages.loading import EXTRA_STATE, Assembly
from h3core.files import PARTIAL, finish, read_json, remove, write_json
from h3core.reporting.merges import Merge
from h3core.weights.lora_dialects import read_lora
from h3core.weights.lora_file import (
    COMFYUI_FILE,
    EXTRA_FILE,
    FILE_DTYPES,
    Pair,
    write_comfyui_lora,
    write_diffusers_lora,
)
from h3core.weights.lora_metadata import EXPORT_VERSION, own_metadata
from h3core.weights.merging import measure_survival
from h3core.weights.shards import Shards, check_fit, open_weights, read_metadata, write_shards, write_tensors
from h3core.weights.source import DiffusersSource

MOST_NAME_BYTES = 100  # of the run's name in a file's


def comfyui_name(run_folder: Path, adapter: str, step: int) -> str:
    """Name a step's ComfyUI file so that it differs from those of other steps and runs."""
    run = run_folder.name.encode(errors="replace")[:MOST_NAME_BYTES].decode(errors="ignore").lstrip(".")
    name = run if adapter == DEFAULT_ADAPTER else f"{run}-{adapter}"
    return f"{name}-step-{step:06d}.safetensors"


def export(
    assembly: Assembly, read: Callable[[str], torch.Tensor], folder: Path, step: int, named: bool = False
) -> None:
    """Write what the run has learned, except for its helpers, to `folder`.

    `read` gives a trained weight whole, in float32. LoRAs stay so; the transformer has the dtypes it ran in.
    `named` adds the ComfyUI files that are named by run and step.
    """
    config, about = assembly.config, describe(assembly.config, step, assembly.trainers)
    for adapter in assembly.blueprint.adapters.adapters:
        if adapter.name in config.exported_adapters():
            scale = (adapter.config.alpha or adapter.config.rank) / adapter.config.rank
            lora, own = {}, describe(config, step, assembly.trainers, adapter.name)
            for target in adapter.targets:
                down, up = (read(f"{target}.lora_{side}.{adapter.name}.weight").detach().cpu() for side in "AB")
                lora[target] = Pair(down, up, scale)
            write_diffusers_lora(path := lora_path(folder, adapter.name), lora, own)
            write_comfyui_lora(path.with_name(COMFYUI_FILE), lora, own)
            if named:
                name = comfyui_name(Path(config.output_dir), adapter.name, step)
                write_comfyui_lora(path.with_name(name), lora, own, FILE_DTYPES[config.comfyui_dtype])
    extra = exported_weights(assembly)
    extra |= {name: read(name) for name in extra.keys() & assembly.trained_weights().keys()}
    states = {key: module.get_extra_state() for key, module in assembly.stateful_modules().items()}
    extra |= without_helpers({key: state for key, state in states.items() if torch.is_tensor(state)}, config)
    if extra:
        write_tensors(folder / EXTRA_FILE, extra, own_metadata(about))
    if config.lora is None:
        dtypes = {name: weight.dtype for name, weight in assembly.trained_weights().items()}
        write_transformer(folder / config.partition, assembly.source, assembly.transformer, dtypes, read, step)
    for trainer in assembly.trainers:
        if not config.trains_helper(trainer.cfg):
            trainer.save_model(folder)


def measure_merges(assembly: Assembly, folder: Path) -> list[Merge]:
    """Measure how much of each LoRA that was exported to `folder` would survive ComfyUI's merge."""
    loras = {name: read_lora(lora_path(folder, name))[0] for name in assembly.config.exported_adapters()}
    measured = {name: measure_survival(lora, assembly.source) for name, lora in loras.items()}
    return [Merge(name, *survival) for name, survival in measured.items() if survival]


def exported_weights(assembly: Assembly) -> dict[str, torch.Tensor]:
    return without_helpers(assembly.extra_weights(), assembly.config)


def without_helpers(tensors: Mapping[str, torch.Tensor], config: RunConfig) -> dict[str, torch.Tensor]:
    """Leave out the tensors of trainers that only train a helper, such as a critic's head."""
    prefixes = tuple(f"trainers.{trainer.name}." for trainer in config.trainers if config.trains_helper(trainer))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}


def write_transformer(
    folder: Path,
    source: DiffusersSource,
    model: ConfigurableH3Transformer,
    dtypes: Mapping[str, torch.dtype],
    read: Callable[[str], torch.Tensor],
    step: int,
) -> None:
    """Write a stock transformer with the config of `model`. `dtypes` are the trained weights', which `read` gives.

    Frozen weights come from the base's files, so the export is whole however they were folded or quantised. An earlier
    export is replaced file by file, once all of the new one is on disk.
    """
    trained = {base_name(name): name for name in dtypes}  # a frozen adapter renames the layers that it wraps
    metas = source.meta_tensors.items()
    meta_tensors = {name: meta.to(dtypes[trained[name]]) if name in trained else meta for name, meta in metas}
    staged = folder.with_name(f".{folder.name}{PARTIAL}")
    remove(staged)
    write_shards(staged, meta_tensors, lambda name: read(trained[name]) if name in trained else source.weight(name))
    model.save_config(staged)
    earlier = (read_json(folder / "h3core.json") or {}).get("files", [])
    names = sorted(file.name for file in staged.iterdir())
    folder.mkdir(exist_ok=True)
    for name in names:
        finish(staged / name, folder / name)
    staged.rmdir()
    for name in set(earlier) - set(names):
        (folder / Path(name).name).unlink(missing_ok=True)
    write_json(folder / "h3core.json", {"format_version": EXPORT_VERSION, "step": step, "files": names})


def lora_run_files(config: RunConfig, folder: Path) -> list[Path]:
    """List the files that make a LoRA run's result: its LoRAs, or its extra weights if it trains no adapter."""
    return [lora_path(folder, name) for name in config.exported_adapters()] or [folder / EXTRA_FILE]


def exported_step(config: RunConfig, folder: Path) -> int:
    """Find the step whose result is in `folder`."""
    if config.lora is None:
        return int((read_json(folder / config.partition / "h3core.json") or {}).get("step", 0))
    return int(json.loads(read_metadata(lora_run_files(config, folder)[0]).get("h3core", "{}")).get("step", 0))


def load_export(assembly: Assembly, folder: Path) -> None:
    """Read the LoRAs and extra weights in `folder` into a loaded run."""
    config, stateful = assembly.config, assembly.stateful_modules()
    files: dict[Path, Mapping[str, torch.Tensor]] = {}
    for name in config.exported_adapters():
        weights, path = lora_weights(assembly.transformer, name), lora_path(folder, name)
        partition = next(iter(open_weights(path)), "").partition(".")[0]  # the other one's LoRAs may be played too
        files[path] = {f"{partition}.{key}": weight for key, weight in weights.items()}
    extra = exported_weights(assembly)
    if extra or (stateful and (folder / EXTRA_FILE).exists()):
        files[folder / EXTRA_FILE] = extra
    for path, targets in files.items():
        stored = Shards(path.parent, files=[path])
        metas = {key: meta for key, meta in stored.meta_tensors.items() if not key.endswith(EXTRA_STATE)}
        check_fit(path, metas, targets)
        for name, target in targets.items():  # one at a time: Windows charges for every open mapping of a file in full
            target.detach().copy_(stored[name])
        for key in stateful.keys() & stored.keys():
            stateful[key].set_extra_state(stored[key].to(assembly.blueprint.device, copy=True))
