"""The library's three verbs: train, preprocess and sample."""

from __future__ import annotations

import importlib.util
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from h3core.config.schema import build, under
from h3core.custom_modules.lora.adapters import FrozenAdapterConfig
from h3core.custom_modules.parallel.processes import Processes, run_on_all_ranks
from h3core.data.sources import fastvideo
from h3core.device import own_randomness
from h3core.engine.config import ConfigSource, RunConfig, load_config
from h3core.engine.launch import start_accelerator
from h3core.engine.loop import Callback, run_loop
from h3core.engine.output import checkpoints, recorded
from h3core.engine.output import folder as output
from h3core.engine.output.export import exported_step, load_export, lora_path
from h3core.engine.output.model_card import push
from h3core.engine.preflight import final_plan, name_device, preflight
from h3core.engine.stages.blueprint import Blueprint, check_trainers_processors, make_blueprint
from h3core.engine.stages.data import encode_data, scan_data
from h3core.engine.stages.loading import assemble, holding_memory, load_model
from h3core.engine.stages.start import start_training
from h3core.engine.validation import evaluating
from h3core.errors import CheckpointError, ConfigError
from h3core.weights.native import Qkv


@dataclass(frozen=True)
class TrainResult:
    """How `train` ended, and where its results are."""

    status: Literal["completed", "stopped"]
    step: int
    output_dir: Path
    checkpoint: Path
    loras: dict[str, Path]  # by adapter name; the one under `lora:` is "default"
    transformer: Path | None  # after training the weights themselves


def train(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    callback: Callback | None = None,
    on_start: Callable[[], object] | None = None,
) -> TrainResult:
    """Train from a YAML file, a dict or a RunConfig, resuming if `output_dir` holds a checkpoint.

    `callback` follows each step. `on_start` comes just before the first, until when an abort loses no training.
    """
    run = load_config(config, overrides)
    folder = Path(run.output_dir)
    for tracker in run.report_to:
        if importlib.util.find_spec(tracker) is None:
            raise ConfigError("report_to", f"{tracker} is not installed: pip install {tracker}")
    output.check_folder(run)
    accelerator = start_accelerator()
    name_device(run, accelerator.device)
    with ExitStack() as stack:
        stack.enter_context(own_randomness(accelerator.device, run.seed))
        blueprint = make_blueprint(run, accelerator, processes=Processes.arrange(run.parallel, accelerator))
        check_trainers_processors(blueprint)
        scanned = preflight(blueprint)
        run_on_all_ranks(lambda: stack.enter_context(output.owning(run)) if accelerator.is_main_process else None)
        checkpoint = checkpoint_to_resume(blueprint)
        stack.enter_context(holding_memory(blueprint))
        encoded = encode_data(scanned)
        assembly = assemble(load_model(blueprint, final_plan(encoded)), encoded)
        finished = has_result(blueprint, checkpoint)  # also, all have read the folder before the first writes to it
        stack.callback(blueprint.gallery.trackers.finish)
        training = start_training(assembly, checkpoint, finished)
        training.validate()
        if on_start:
            on_start()
        run_loop(training, callback)
        if not finished:
            training.export_result()
        if accelerator.is_main_process and run.push_to_hub and training.step == run.max_train_steps:
            push(run)
        accelerator.wait_for_everyone()
    return TrainResult(
        status="completed" if training.step == run.max_train_steps else "stopped",
        step=training.step,
        output_dir=folder,
        checkpoint=folder / "checkpoints" / f"step-{training.step}",
        loras={name: lora_path(folder, name) for name in run.exported_adapters()},
        transformer=folder / run.partition if run.lora is None else None,
    )


def checkpoint_to_resume(blueprint: Blueprint) -> checkpoints.Checkpoint | None:
    """The newest whole checkpoint, if this config can go on from it; None if the run may start anew."""
    config = blueprint.config
    checkpoint = checkpoints.newest_whole(Path(config.output_dir, "checkpoints"), blueprint.processes)
    if checkpoint:
        output.check_continues(config, checkpoint)
    else:
        output.check_nothing_is_lost(config)
    return checkpoint


def has_result(blueprint: Blueprint, checkpoint: checkpoints.Checkpoint | None) -> bool:
    """Whether the run was finished before. Its config may have changed since, and must not change the result."""
    at_end = checkpoint is not None and checkpoint.step == blueprint.config.max_train_steps
    looks = at_end and blueprint.accelerator.is_main_process
    return run_on_all_ranks(lambda: looks and output.recover_result(blueprint.config))[0]


def preprocess(
    config: ConfigSource, overrides: Sequence[str] = (), *, fastvideo_dir: str | os.PathLike[str] | None = None
) -> Path:
    """Fill the cache for training, and return its folder. Also write FastVideo's Parquet if asked."""
    blueprint = make_blueprint(load_config(config, overrides))
    if fastvideo_dir is not None:
        fastvideo.check_export_folder(Path(fastvideo_dir))
    blueprint.accelerator.wait_for_everyone()
    with own_randomness(blueprint.device):
        encode_data(scan_data(blueprint))
    if fastvideo_dir is not None and blueprint.accelerator.is_main_process:
        items = {(i.video_id, i.captions): i for trainer in blueprint.trainers for i in trainer.survey.train}
        fastvideo.export(Path(fastvideo_dir), list(items.values()), blueprint.shared.cache_keys)
    return blueprint.shared.cache.root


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
    `step` picks an earlier LoRA, and 0 the base model. `loras` are added: files of any dialect in `lora_qkv` order,
    or mappings with `path`, `scale` and `alpha`. The processors are those that the result was trained with, unless an
    override names `attn_config`.
    """
    moved = Path(config).absolute() if isinstance(config, str | os.PathLike) and Path(config).is_dir() else None
    run = load_config(moved / "config.yaml" if moved else config, overrides)
    folder = moved or Path(run.output_dir)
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


def saved_result(run: RunConfig, folder: Path, step: int | None) -> Path:
    """The folder that holds a run's result, or that of an earlier `step`."""
    saved = folder if step is None else folder / "loras" / f"step-{step}"
    expected = [lora_path(saved, name) for name in run.exported_adapters()] if run.lora else [saved / run.partition]
    if not all(path.exists() for path in expected):
        steps = ", ".join(path.name[5:] for path in checkpoints.numbered(folder / "loras"))
        mend = f"Choose a step from: {steps}." if steps else "Train first."
        raise CheckpointError(f"{saved} holds no result. {mend}")
    return saved


def unused(root: Path) -> Path:
    """A new numbered folder, so that earlier samples stay."""
    return next(path for number in itertools.count(1) if not (path := root / f"{number:03d}").exists())
