"""Start or resume the training of an assembled run."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

from h3core.config.flat import flatten
from h3core.config.schema import to_plain, under
from h3core.custom_modules.parallel.collectives import gather
from h3core.data.items import forms_by_clip
from h3core.engine import validation
from h3core.engine.live_report import LiveReport
from h3core.engine.optim.optimization import Optimization
from h3core.engine.output import abandoned, checkpoints, folder
from h3core.engine.output.checkpoints import Checkpoint
from h3core.engine.output.extra_state import pack_extra_state, restore_extra_state
from h3core.engine.output.provenance import check_base_of_bundle, check_same_base, provenance_of
from h3core.engine.output.resuming import carry_over
from h3core.engine.pace import Pace
from h3core.engine.stages.base_clips import generate_clips, remember_model
from h3core.engine.stages.loading import Assembly
from h3core.engine.stages.measuring import probes_of, start_measuring
from h3core.engine.stages.tuning import RUN_FILE, record_in_run
from h3core.engine.training import VALIDATED, Training, held_out_files
from h3core.evaluation.curves import TABLE_METRICS
from h3core.evaluation.history import PROBES_FILE, record_probes
from h3core.evaluation.likeness import FrameEmbedder
from h3core.files import read_json
from h3core.trainers.components.base import name_of

logger = logging.getLogger(__name__)


def start_training(
    assembly: Assembly,
    checkpoint: Checkpoint | None = None,
    finished: bool = False,
    embedders: Mapping[str, FrameEmbedder] | None = None,
    base_warnings: Sequence[str] = (),
    pace: Pace | None = None,
) -> Training:
    """Open the data, build the optimizers, resume from `checkpoint`, and begin the run's reporting.

    `finished` says that the folder has the last step's result already. `embedders` are the likeness models.
    The report shows the `base_warnings`. `pace` has the time at which the run began.
    """
    provenance = provenance_of(assembly)
    check_base_of_bundle(assembly.blueprint, provenance["base"])
    if checkpoint:
        check_same_base(assembly.config, provenance["base"], checkpoint)
    assembly.transformer.train()
    blueprint = assembly.blueprint
    base = remember_model(blueprint, provenance["base"], assembly.source.qkv)
    for runner in blueprint.runners:
        trainer = runner.trainer
        with under(f"trainers.{trainer.index}"):
            for component in runner.components:
                component.start(generate_clips(blueprint, trainer, component.needs.clips, base))
            start_measuring(blueprint, runner, embedders or {})
            runner.open_data(*checkpoint.state["trainers"][trainer.name] if checkpoint else (0, 0))
    protections = {runner.trainer.log_name: runner.protection for runner in blueprint.runners}
    pack_extra_state(assembly.stateful_modules(), {})  # what cannot be saved shows now, not at the first checkpoint

    optimization = Optimization(blueprint, assembly.placement.optimizer_on_host)
    live_report = LiveReport(pace or Pace(assembly.config), protections, base_warnings)
    training = Training(assembly, optimization, provenance, live_report)
    if checkpoint:
        resume(training, checkpoint)
    if training.writes:
        start_reporting(training, finished)
    return training


def resume(training: Training, checkpoint: Checkpoint) -> None:
    assembly = training.assembly
    checkpoints.restore(checkpoint, training.optimization, assembly.extra_weights(), training.processes)
    restore_extra_state(checkpoint, assembly.stateful_modules(), training.processes, training.device)
    validated = gather(last_validated(training, checkpoint))[0]
    training.go_on_from(checkpoint, validated)
    for trainer in training.trainers:
        newly_held_out = set(held_out_files(trainer)) - set(checkpoint.state["held_out"][trainer.name])
        if newly_held_out:
            logger.warning(
                "Trainer '%s' now holds out %s, which it did not before. If that file was trained on, the held-out "
                "losses look better than they are.",
                trainer.name,
                min(newly_held_out),
            )
    logger.info("Resuming from %s.", checkpoint.folder)


def last_validated(training: Training, checkpoint: Checkpoint) -> int:
    """Find the last step whose validation finished. If the note of it is damaged or missing, use the metrics."""
    if not checkpoint.folder.is_relative_to(training.folder):  # another run's, whose curves are carried over
        return checkpoint.step
    noted = read_json(training.folder / VALIDATED) if (training.folder / VALIDATED).is_file() else None
    return noted if isinstance(noted, int) else training.assembly.blueprint.gallery.metrics.last_step() or 0


def start_reporting(training: Training, finished: bool) -> None:
    config, gallery = training.config, training.assembly.blueprint.gallery
    first_new_step = training.step + 1 if training.step else 0
    abandoned.set_aside_results(training.folder, training.step)
    with training.side_files.writing(gallery.folder):
        abandoned.set_aside_samples(training.folder, max(training.validated, training.step - 1))
    run = {"id": folder.begin(config, training.step, finished), "config": to_plain(config), **config.wandb.given()}
    if not finished:  # a manifest may bring guides that the config does not name
        folder.note(config, guides=any(item.guides for trainer in training.trainers for item in trainer.survey.train))
    gallery.trackers.start(config.report_to, config.tracker_project_name, training.folder, first_new_step, run)
    shown = [f"{trainer.log_name}/{name}" for trainer in training.trainers for name in TABLE_METRICS]
    gallery.trackers.hyperparameters(flatten(to_plain(config)), ["loss", *shown])
    with training.side_files.writing(training.folder / RUN_FILE):
        record_in_run(training.assembly.blueprint)
    if training.checkpoint:
        with training.side_files.writing(training.metrics.path):
            carry_over(training.checkpoint, training.folder)
    for metrics, first_step in ((training.metrics, first_new_step), (gallery.metrics, training.validated + 1)):
        with training.side_files.writing(metrics.path):
            metrics.rewind(first_step)
    if not finished:
        with training.side_files.writing(gallery.folder / PROBES_FILE):
            note_probes(training)
    logger.info("%s", summary(training))
    if training.step == 0:
        for trainer in training.trainers:
            with validation.reporting_failure(trainer, 0):
                validation.show_training_clips(trainer)


def note_probes(training: Training) -> None:
    """Record what the validations from now on measure. Of an earlier version's, only the held-out files are known."""
    blueprint, checkpoint = training.assembly.blueprint, training.checkpoint
    probes = probes_of(blueprint)
    held_out = {trainer.name: held_out_files(trainer) for trainer in training.trainers}
    earlier = probes | ({"held_out": "other files"} if checkpoint and checkpoint.state["held_out"] != held_out else {})
    record_probes(blueprint.gallery.folder, training.validated + 1, probes, earlier)


def summary(training: Training) -> str:
    """Say what is trained, where, and on how much data."""
    blueprint, processes = training.assembly.blueprint, training.processes
    trained = sum(weight.numel() for weight in training.optimization.weights.values())
    total = sum(weight.numel() for weight in training.transformer.parameters())
    dtype, steps = str(blueprint.dtype).removeprefix("torch."), training.config.max_train_steps
    lines = [f"{trained:,} trainable parameters of {total:,}, in {dtype} on {training.device}, for {steps:,} steps"]
    if processes.count > 1:
        sharing = f"{processes.count // processes.data_size} to a sample"
        lines.append(f"  {processes.count} processes: weights in {processes.shards} shard(s), {sharing}")
    for runner in blueprint.runners:
        trainer = runner.trainer
        batch = trainer.cfg.train_batch_size * trainer.batches_per_step * processes.data_size
        line = f"  {trainer.log_name}: effective batch {batch}"
        items = trainer.survey.train
        if items:
            rows = [item.rows(blueprint.shared.geometry) for item in items]
            span = f"{min(rows):,} to {max(rows):,}" if max(rows) > min(rows) else f"{min(rows):,}"
            sounding = [any(items[place].has_audio for place in own) for own in forms_by_clip(items).values()]
            line += f", {len(sounding):,} samples ({sum(sounding):,} with sound)"
            line += f", {span} rows per sample plus its text"
        if trainer.survey.held_out:
            line += f", {len(trainer.survey.held_out):,} held out"
        if runner.swapper:
            needs = runner.swapper.needs
            line += f", {needs.swapped_share:.0%} swapped by {name_of(runner.swapper)}"
            line += (
                f" for {sum(bool(text.strip()) for text, _ in needs.all_prompts()):,} prompts" if needs.prompts else ""
            )
        lines.append(line)
    return "\n".join(lines)
