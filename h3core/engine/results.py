"""Use what a run has saved: sample from it, or export an earlier step."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from h3core.config.schema import build, under
from h3core.custom_modules.lora.adapters import FrozenAdapterConfig
from h3core.device import own_randomness
from h3core.engine.config import ConfigSource, RunConfig, load_config
from h3core.engine.launch import start_accelerator
from h3core.engine.output import checkpoints, recorded
from h3core.engine.output.export import exported_step, load_export, lora_path
from h3core.engine.output.from_checkpoint import export_checkpoint
from h3core.engine.preflight import final_plan, name_device, preflight
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import encode_data
from h3core.engine.stages.loading import assemble, holding_memory, load_model
from h3core.engine.validation import evaluating
from h3core.errors import CheckpointError, ConfigError
from h3core.files import atomic
from h3core.weights.native import Qkv


def sample(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    prompts: Sequence[str | Mapping[str, Any]] = (),
    step: int | None = None,
    loras: Sequence[str | Mapping[str, Any]] = (),
    lora_qkv: Qkv | None = None,
    output_dir: str | os.PathLike[str] | None = None,
) -> list[Path]:
    """Validate a saved result again, and return the files written.

    `config` may be the run's folder. `prompts`, texts or mappings as in the config, replace every trainer's own.
    `step` picks an earlier step, and 0 the base model. `loras` are added: files of any dialect in `lora_qkv` order,
    or mappings with `path`, `scale` and `alpha`. The processors are those that the result was trained with, unless an
    override names `attn_config`.
    """
    run, folder = open_run(config, overrides)
    saved = None if step == 0 else saved_result(run, folder, step)
    recorded.adopt_adapters(run, saved)
    added = [added_lora(lora, lora_qkv) for lora in loras]
    if not any("attn_config" in override.partition("=")[0] for override in overrides):
        recorded.adopt_processors(run, saved, [adapter.path for adapter in added])
    run.frozen_adapters += added
    for trainer_config in run.trainers:
        if run.trains_helper(trainer_config):  # no result holds its adapter
            trainer_config.validation_prompts = []
        elif prompts:
            trainer_config.validation_prompts = list(prompts)
    run = load_config(run)
    if run.lora is None and saved:
        run.transformer_path, run.transformer_qkv = str(saved / run.partition), None
    step = exported_step(run, saved) if saved else 0
    root = Path(output_dir or folder / "samples")
    taken = output_dir is None or any((root / trainer.name / f"step-{step}").exists() for trainer in run.trainers)

    accelerator = start_accelerator()
    name_device(run, accelerator.device)
    blueprint = make_blueprint(run, accelerator, trains=False, gallery_folder=unused(root) if taken else root)
    trainers = [trainer for trainer in blueprint.trainers if trainer.validates]
    if not trainers:
        raise ConfigError("trainers.0.validation_prompts", "there is nothing to sample. Give a prompt.")
    with own_randomness(blueprint.device, run.seed), holding_memory(blueprint):
        encoded = encode_data(preflight(blueprint))
        assembly = assemble(load_model(blueprint, final_plan(encoded)), encoded)
        if saved:
            load_export(assembly, saved)
        for trainer in trainers:
            with evaluating(trainer):
                trainer.do_validation(step, final=True)
    return blueprint.gallery.written


def added_lora(lora: str | Mapping[str, Any], qkv: Qkv | None) -> FrozenAdapterConfig:
    keys = lora if isinstance(lora, Mapping) else {"path": lora}
    with under("loras"):
        return build(FrozenAdapterConfig, {"use": "validation", "qkv": qkv, **keys})


def export(run: ConfigSource, step: int, *, output_dir: str | os.PathLike[str] | None = None) -> Path:
    """Give the result of an earlier step, and return its folder. `run` is a run's folder, or its config.

    A full fine-tune is exported from that step's checkpoint, by default to the run's `exports/step-N`. LoRAs lie ready
    in `loras/step-N`, and are copied if `output_dir` is given. Nothing that exists is overwritten.
    """
    config, folder = open_run(run, ())
    if output_dir is None:
        return saved_result(config, folder, step)
    destination = Path(output_dir).absolute()
    if destination.exists():
        raise ConfigError("--output", f"{destination} exists already. Choose a new folder.")
    checkpoint = folder / "checkpoints" / f"step-{step}"
    if config.lora is None and checkpoint.is_dir():
        export_checkpoint(config, checkpoint, destination)
    else:
        with atomic(destination) as partial:
            shutil.copytree(saved_result(config, folder, step), partial)
    return destination


def open_run(source: ConfigSource, overrides: Sequence[str]) -> tuple[RunConfig, Path]:
    """A run's config and its folder, from either."""
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        return load_config(Path(source, "config.yaml"), overrides), Path(source).absolute()
    config = load_config(source, overrides)
    return config, Path(config.output_dir)


def saved_result(run: RunConfig, folder: Path, step: int | None) -> Path:
    """The folder that holds a run's result, or that of an earlier `step`, which a full fine-tune exports first."""
    places = ["loras"] if run.lora else ["exports", "checkpoints"]
    saved = folder if step is None else folder / places[0] / f"step-{step}"
    if run.lora is None and step is not None and not saved.exists():
        if exported_step(run, folder) == step:
            return folder
        if (folder / "checkpoints" / f"step-{step}").is_dir():
            export_checkpoint(run, folder / "checkpoints" / f"step-{step}", saved)
    expected = [lora_path(saved, name) for name in run.exported_adapters()] if run.lora else [saved / run.partition]
    if not all(path.exists() for path in expected):
        steps = sorted({int(path.name[5:]) for place in places for path in checkpoints.numbered(folder / place)})
        mend = f"Choose a step from: {', '.join(map(str, steps))}." if steps else "Train first."
        raise CheckpointError(f"{saved} holds no result. {mend}")
    return saved


def unused(root: Path) -> Path:
    """A new numbered folder, so that earlier samples stay."""
    return next(path for number in itertools.count(1) if not (path := root / f"{number:03d}").exists())
