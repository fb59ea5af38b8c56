"""Train a run, or only fill its cache."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from h3core.custom_modules.parallel.collectives import run_on_all_ranks
from h3core.data.sources import fastvideo
from h3core.device import own_randomness
from h3core.engine.config import ConfigSource
from h3core.engine.launch import leave_group_at_exit, load_launched_config, start_accelerator
from h3core.engine.loop import Callback, run_loop
from h3core.engine.output import checkpoints
from h3core.engine.output import folder as output
from h3core.engine.output.commits import check_same_commits, using_recorded_commits
from h3core.engine.output.export import lora_path
from h3core.engine.output.model_card import push
from h3core.engine.output.resuming import checkpoint_to_resume
from h3core.engine.pace import Pace, check_time_is_left, last_step_of
from h3core.engine.preflight import final_plan, name_device, preflight
from h3core.engine.sample import sample
from h3core.engine.stages.base_check import check_encoder_files, check_transformer
from h3core.engine.stages.blueprint import Blueprint, check_trainers_processors, make_blueprint
from h3core.engine.stages.data import encode_data, scan_data
from h3core.engine.stages.loading import assemble, holding_memory, load_model
from h3core.engine.stages.measuring import load_embedders
from h3core.engine.stages.start import start_training
from h3core.engine.stages.tuning import tuned
from h3core.engine.training import Training
from h3core.errors import ConfigError
from h3core.evaluation.report import State
from h3core.reporting.trackers import check_installed, log_in

__all__ = ["TrainResult", "preprocess", "sample", "train"]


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
    """Train from a YAML file, a dict or a RunConfig, resuming if `output_dir` has a checkpoint.

    `callback` is called after each step. `on_start` is called just before the first; until then an abort loses nothing.
    """
    run = load_launched_config(config, overrides)
    folder, pace = Path(run.output_dir), Pace(run)
    check_installed(run.report_to)
    output.check_folder(run)
    accelerator = start_accelerator()
    name_device(run, accelerator.device)
    if accelerator.is_main_process:
        log_in(run.report_to)
    with ExitStack() as stack:
        stack.enter_context(using_recorded_commits(run, folder))
        stack.enter_context(own_randomness(accelerator.device, run.seed))
        blueprint = make_blueprint(run, accelerator, together=True)
        check_trainers_processors(blueprint)
        scanned = preflight(blueprint)
        check_same_commits(blueprint.processes)
        base_warnings = check_encoder_files(blueprint)
        embedders = load_embedders(blueprint)
        run_on_all_ranks(lambda: stack.enter_context(output.owning(run)) if accelerator.is_main_process else None)
        checkpoint = checkpoint_to_resume(run, blueprint.processes)
        if checkpoint and not checkpoint.folder.is_relative_to(folder):
            check_time_is_left(run, checkpoint.state)
        stack.enter_context(holding_memory(blueprint))
        blueprint = tuned(blueprint, "scanned")
        encoded = encode_data(replace(scanned, blueprint=blueprint))
        loaded = load_model(blueprint, final_plan(encoded))
        base_warnings += check_transformer(loaded)
        assembly = assemble(loaded, encoded)
        finished = has_result(blueprint, checkpoint)  # also, all have read the folder before the first writes to it
        stack.callback(blueprint.gallery.trackers.finish)
        for runner in blueprint.runners:
            stack.callback(runner.close_data)
        training = start_training(assembly, checkpoint, finished, embedders, base_warnings, pace)
        run_to_the_end(training, finished, callback, on_start)
        if accelerator.is_main_process and run.push_to_hub and training.is_at_end:
            push(run)
        accelerator.wait_for_everyone()
    leave_group_at_exit()
    assert training.checkpoint
    return TrainResult(
        status="completed" if training.is_at_end else "stopped",
        step=training.step,
        output_dir=folder,
        checkpoint=training.checkpoint.folder,
        loras={name: lora_path(folder, name) for name in run.exported_adapters()},
        transformer=folder / run.partition if run.lora is None else None,
    )


def run_to_the_end(
    training: Training, finished: bool, callback: Callback | None, on_start: Callable[[], object] | None
) -> None:
    """Validate, train and export. However that ends, the report says so and stops reloading."""
    state: State = "failed"
    try:
        training.validate()
        if on_start:
            on_start()
        run_loop(training, callback)
        if not finished:
            training.export_result()
        state = "finished" if training.is_at_end else "stopped"
    except KeyboardInterrupt:
        state = "stopped"
        raise
    finally:
        training.report(state)


def has_result(blueprint: Blueprint, checkpoint: checkpoints.Checkpoint | None) -> bool:
    """Whether the run was finished before. Its config may have changed since, and must not change the result."""
    last = last_step_of(blueprint.config, checkpoint.state if checkpoint else {})
    looks = checkpoint is not None and checkpoint.step == last and blueprint.accelerator.is_main_process
    return run_on_all_ranks(lambda: looks and output.recover_result(blueprint.config, last))[0]


def preprocess(
    config: ConfigSource, overrides: Sequence[str] = (), *, fastvideo_dir: str | os.PathLike[str] | None = None
) -> Path:
    """Fill the cache for training, and return its folder. Also write FastVideo's Parquet if asked."""
    run = load_launched_config(config, overrides)
    with using_recorded_commits(run, Path(run.output_dir)):
        blueprint = make_blueprint(run)
        if fastvideo_dir is not None:
            fastvideo.check_export_folder(Path(fastvideo_dir))
            if any(trainer.mixes_sizes for trainer in run.trainers):
                raise ConfigError("--fastvideo", "has one size for each clip. Remove mixed_sizes and late.sizes.")
        blueprint.accelerator.wait_for_everyone()
        with own_randomness(blueprint.device):
            encode_data(scan_data(blueprint))
        if fastvideo_dir is not None and blueprint.accelerator.is_main_process:
            items = {(i.video_id, i.captions): i for trainer in blueprint.trainers for i in trainer.survey.train}
            fastvideo.export(Path(fastvideo_dir), list(items.values()), blueprint.shared.cache_keys)
    leave_group_at_exit()
    return blueprint.shared.cache.root
