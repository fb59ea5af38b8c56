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

from h3core.custom_modules.lora.adapters import FrozenAdapterConfig
from h3core.custom_modules.parallel.processes import run_on_all_ranks, start_accelerator
from h3core.data.sources import fastvideo
from h3core.device import own_randomness, release_memory
from h3core.engine.assembly import Assembly
from h3core.engine.config import ConfigSource, load_config
from h3core.engine.loop import Callback, run_loop
from h3core.engine.output import checkpoints, recorded
from h3core.engine.output import folder as output
from h3core.engine.output.export import load_export, lora_path
from h3core.engine.output.model_card import push
from h3core.engine.planning.jobs import plan_blocks
from h3core.engine.training import Training
from h3core.engine.validation import evaluating
from h3core.errors import CheckpointError, ConfigError
from h3core.reporting.gallery import Gallery
from h3core.reporting.trackers import Trackers
from h3core.weights.native import Qkv


@dataclass(frozen=True)
class TrainResult:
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
    with ExitStack() as stack:
        stack.callback(release_memory)
        stack.enter_context(own_randomness(accelerator.device, run.seed))
        assembly = Assembly(run, accelerator)
        assembly.spread()
        assembly.check_processors()
        assembly.survey_data()
        run_on_all_ranks(lambda: stack.enter_context(output.owning(run)) if accelerator.is_main_process else None)
        if checkpoint := checkpoints.newest_whole(folder / "checkpoints", assembly.processes):
            output.check_continues(run, checkpoint)
        else:
            output.check_nothing_is_lost(run)
        assembly.encode()
        assembly.load(plan_blocks(assembly))
        accelerator.wait_for_everyone()  # all have read the folder before the first writes to it
        stack.callback(Trackers(accelerator).finish)
        training = Training(assembly, checkpoint)
        training.validate()
        if on_start:
            on_start()
        run_loop(training, callback)
        if not training.finished_before:
            training.export_result()
        if accelerator.is_main_process and run.push_to_hub and training.step == run.max_train_steps:
            push(run)
        accelerator.wait_for_everyone()
    return TrainResult(
        status="completed" if training.step == run.max_train_steps else "stopped",
        step=training.step,
        output_dir=folder,
        checkpoint=folder / "checkpoints" / f"step-{training.step}",
        loras={name: lora_path(folder, name) for name in run.adapters_in_use()},
        transformer=folder / run.partition if run.lora is None else None,
    )


def preprocess(
    config: ConfigSource, overrides: Sequence[str] = (), *, fastvideo_dir: str | os.PathLike[str] | None = None
) -> Path:
    """Fill the cache for training, and return its folder. Also write FastVideo's Parquet if asked."""
    assembly = Assembly(load_config(config, overrides), start_accelerator())
    if fastvideo_dir is not None:
        fastvideo.check_export_folder(Path(fastvideo_dir))
    assembly.accelerator.wait_for_everyone()
    assembly.survey_data()
    with own_randomness(assembly.device):
        assembly.encode()
    if fastvideo_dir is not None and assembly.accelerator.is_main_process:
        items = {(i.video_id, i.captions): i for trainer in assembly.trainers for i in trainer.survey.train}
        fastvideo.export(Path(fastvideo_dir), list(items.values()), assembly.shared.cache_keys)
    return assembly.shared.cache.root


def sample(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    prompts: Sequence[str | Mapping[str, Any]] = (),
    step: int | None = None,
    loras: Sequence[str] = (),
    lora_qkv: Qkv | None = None,
    output_dir: str | os.PathLike[str] | None = None,
) -> list[Path]:
    """Validate a saved result again, and return the files written.

    `config` may be the run's folder. `prompts`, texts or mappings as in the config, replace every trainer's own.
    `step` picks an earlier LoRA, and 0 the base model. `loras` are files of any dialect to add, in `lora_qkv` order.
    The processors are those that the result was trained with, unless an override names `attn_config`.
    """
    moved = Path(config).absolute() if isinstance(config, str | os.PathLike) and Path(config).is_dir() else None
    run = load_config(moved / "config.yaml" if moved else config, overrides)
    folder = moved or Path(run.output_dir)
    saved = folder if step is None else folder / "loras" / f"step-{step}"
    expected = [lora_path(saved, name) for name in run.adapters_in_use()] if run.lora else [saved / run.partition]
    if step != 0 and not all(path.exists() for path in expected):
        steps = ", ".join(path.name[5:] for path in checkpoints.numbered(folder / "loras"))
        raise CheckpointError(
            f"{saved} holds no result. " + (f"Choose a step from: {steps}." if steps else "Train first.")
        )
    recorded.adopt_adapters(run, None if step == 0 else saved)
    if not any("attn_config" in override.partition("=")[0] for override in overrides):
        recorded.adopt_processors(run, None if step == 0 else saved, list(loras))
    run.frozen_adapters += [FrozenAdapterConfig(path=path, use="validation", qkv=lora_qkv) for path in loras]
    for trainer_config in run.trainers:
        trainer_config.validation_prompts = list(prompts) or trainer_config.validation_prompts
    run = load_config(run)

    if run.lora is None and step != 0:
        run.transformer_path, run.transformer_qkv = str(saved / run.partition), None

    assembly = Assembly(run, start_accelerator(), trains=False)
    trainers = [trainer for trainer in assembly.trainers if trainer.validates]
    if not trainers:
        raise ConfigError("trainers.0.validation_prompts", "there is nothing to sample. Give a prompt.")
    with own_randomness(assembly.device, run.seed):
        assembly.survey_data()
        assembly.encode()
        assembly.load(plan_blocks(assembly))
        step = 0 if step == 0 else load_export(assembly, saved)
        root = Path(output_dir or folder / "samples")
        taken = output_dir is None or any((root / trainer.name / f"step-{step}").exists() for trainer in trainers)
        gallery = Gallery(unused(root) if taken else root, Trackers(assembly.accelerator))
        for trainer in trainers:
            trainer.gallery = gallery
            with evaluating(trainer):
                trainer.do_validation(step, final=True)
    return gallery.written


def unused(root: Path) -> Path:
    """A new numbered folder, so that earlier samples stay."""
    return next(path for number in itertools.count(1) if not (path := root / f"{number:03d}").exists())
