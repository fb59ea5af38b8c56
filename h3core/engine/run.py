"""Train a run, or only fill its cache."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from h3core.custom_modules.lora.adapters import lora_path
from h3core.custom_modules.parallel.collectives import gather, run_on_all_ranks
from h3core.data.sources import fastvideo
from h3core.device import own_randomness
from h3core.engine.config import ConfigSource
from h3core.engine.launch import leave_group_at_exit, load_launched_config, start_accelerator
from h3core.engine.loop import Callback, run_loop
from h3core.engine.output import checkpoints
from h3core.engine.output import folder as output
from h3core.engine.output.commits import check_same_commits, using_recorded_commits
from h3core.engine.output.model_card import push
from h3core.engine.output.resuming import check_can_resume, checkpoint_to_resume
from h3core.engine.pace import Pace, last_step_of
from h3core.engine.preflight import final_plan, name_device, preflight
from h3core.engine.sample import sample
from h3core.engine.stages.base_check import check_encoder_files, check_transformer
from h3core.engine.stages.blueprint import Blueprint, check_trainers_processors, make_blueprint
from h3core.engine.stages.cache_use import keeping_entries
from h3core.engine.stages.data import encode_data, scan_data
from h3core.engine.stages.loading import assemble, holding_memory, load_model
from h3core.engine.stages.measuring import load_embedders
from h3core.engine.stages.start import start_training
from h3core.engine.stages.tuning import tuned
from h3core.engine.training import Training
from h3core.errors import ConfigError, H3Error
from h3core.evaluation.history import History
from h3core.evaluation.status import RESULTS_FILE, State, Status, write_results
from h3core.reporting.run_log import LOG_FILE, RunLog
from h3core.reporting.side_files import SideFiles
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
    best_step: int | None = None  # None if no saved step was measured, or if none is usable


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
    with RunLog() as log, ExitStack() as stack:
        run = load_launched_config(config, overrides)
        folder, pace = Path(run.output_dir), Pace(run)
        check_installed(run.report_to)
        output.check_folder(run)
        accelerator = start_accelerator()
        name_device(run, accelerator.device)
        if accelerator.is_main_process:
            log_in(run.report_to)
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
        if checkpoint:
            check_can_resume(blueprint, checkpoint)
        with noting_failure(blueprint, log):
            stack.enter_context(keeping_entries(scanned))
            stack.enter_context(holding_memory(blueprint))
            blueprint = tuned(blueprint, "scanned")
            encoded = encode_data(replace(scanned, blueprint=blueprint))
            loaded = load_model(blueprint, final_plan(encoded))
            base_warnings += check_transformer(loaded)
            assembly = assemble(loaded, encoded)
            finished = has_result(blueprint, checkpoint)  # also, all have read the folder before one writes to it
            stack.callback(blueprint.gallery.trackers.finish)
            for runner in blueprint.runners:
                stack.callback(runner.close_data)
            training = start_training(assembly, checkpoint, finished, embedders, base_warnings, pace)
        if training.writes and not finished:
            log.write_to(folder)
        run_to_the_end(training, finished, callback, on_start)
        if accelerator.is_main_process and run.push_to_hub and training.is_at_end:
            push(run)
        best = gather(training.live_report.verdict.best)[0]  # all wait here for the first
    leave_group_at_exit()
    assert training.checkpoint
    return TrainResult(
        status="completed" if training.is_at_end else "stopped",
        step=training.step,
        output_dir=folder,
        checkpoint=training.checkpoint.folder,
        loras={name: lora_path(folder, name) for name in run.exported_adapters()},
        transformer=folder / run.partition if run.lora is None else None,
        best_step=best.step if best else None,
    )


@contextmanager
def noting_failure(blueprint: Blueprint, log: RunLog) -> Iterator[None]:
    """Open the scope in which a run prepares. A new run logs from here on, and its results.json gets a failure.

    A folder with a checkpoint stays as it is until the run really goes on, since it may yet be refused.
    """
    config, folder = blueprint.config, Path(blueprint.config.output_dir)
    if not blueprint.accelerator.is_main_process or checkpoints.all_checkpoints(folder / "checkpoints"):
        yield
        return
    log.write_to(folder)
    try:
        yield
    except BaseException as failure:
        state, error = end_by(failure)
        with SideFiles().writing(folder / RESULTS_FILE):
            status = Status(state=state, step=0, last_step=config.max_train_steps, error=error)
            write_results(folder, status, History({}, {}), [], {"log": folder / LOG_FILE})
        raise


def run_to_the_end(
    training: Training, finished: bool, callback: Callback | None, on_start: Callable[[], object] | None
) -> None:
    """Validate, train and export. However that ends, the finished steps are saved and the report says so."""
    try:
        if not finished:
            training.report()
        training.validate()
        if on_start:
            on_start()
        run_loop(training, callback)
        if not finished:
            training.export_result()
    except BaseException as failure:
        try:
            training.rescue(failure)
        finally:
            training.report(*end_by(failure))
        raise
    training.report("finished" if training.is_at_end else "stopped")


def end_by(failure: BaseException) -> tuple[State, str | None]:
    """Give the state and the message of a run that ends with this exception."""
    if not isinstance(failure, Exception):  # Ctrl-C, or `sys.exit`
        return "stopped", None
    return "failed", str(failure) if isinstance(failure, H3Error) else f"{type(failure).__name__}: {failure}"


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
