"""A loaded run: its optimizer and step, and the things the loop has it do between steps."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from h3core.config.schema import to_plain
from h3core.custom_modules.parallel.processes import gather, run_on_all_ranks
from h3core.engine import validation
from h3core.engine.assembly import Assembly
from h3core.engine.optim.optimization import Optimization
from h3core.engine.output import checkpoints
from h3core.engine.output import folder as output
from h3core.engine.output.export import describe, export
from h3core.engine.output.model_card import write_model_card
from h3core.files import read_json, write_json
from h3core.reporting.gallery import Gallery
from h3core.reporting.metrics import MetricsFile
from h3core.reporting.report import write_report
from h3core.reporting.trackers import Trackers
from h3core.trainers.audio_video import warn_of_overshoot
from h3core.trainers.basic import BasicTrainer

logger = logging.getLogger(__name__)

VALIDATED = "validation/last_step.json"


class Training:
    """Only the first process writes files, but for its shard of a checkpoint."""

    def __init__(self, assembly: Assembly, checkpoint: checkpoints.Checkpoint | None) -> None:
        self.assembly, self.config, self.device = assembly, assembly.config, assembly.device
        self.transformer, self.trainers = assembly.transformer.train(), assembly.trainers
        self.folder, self.writes = Path(self.config.output_dir), assembly.accelerator.is_main_process
        self.metrics = MetricsFile(self.folder / "metrics.jsonl")
        self.processes, self.checkpoint = assembly.processes, checkpoint
        self.step = self.dropped = 0  # `dropped` counts steps in a row that were not finite
        self.validated = -1
        for trainer in self.trainers:
            batches = trainer.init_train_dataloader(assembly.shared)
            trainer.train_dataloader = trainer.train_dataloader if batches is None else batches
        self.batches_per_step = self.processes.data_size * self.config.gradient_accumulation_steps
        lr_scale = self.batches_per_step * max(trainer.cfg.train_batch_size for trainer in self.trainers)
        self.optimization = Optimization(
            assembly.trained_weights(),
            self.config.optimizer,
            self.config.max_train_steps,
            lr_scale,
            self.config.ema_decay,
        )
        if checkpoint:
            self._resume(checkpoint)
        # Then the config may differ from the one that was trained, and must not change the result.
        at_end = self.writes and self.step == self.config.max_train_steps
        self.finished_before = run_on_all_ranks(lambda: at_end and output.recover_result(self.config))[0]
        if self.writes:
            self._start_reporting()

    def _resume(self, checkpoint: checkpoints.Checkpoint) -> None:
        checkpoints.restore(checkpoint, self.optimization, self.assembly.extra_state(), self.processes)
        self.step, self.dropped = checkpoint.step, checkpoint.state["dropped"]
        self.validated = min(gather(read_json(self.folder / VALIDATED) or 0)[0], self.step)
        for trainer in self.trainers:
            trainer.steps_taken, trainer.samples_seen = checkpoint.state["trainers"][trainer.name]
            if new := set(held_out_files(trainer)) - set(checkpoint.state["held_out"][trainer.name]):
                logger.warning(
                    "Trainer '%s' now holds out %s, which it did not before. If that was trained on, the held-out "
                    "losses look better than they are.",
                    trainer.name,
                    min(new),
                )
        logger.info("Resuming from %s.", checkpoint.folder)

    def _start_reporting(self) -> None:
        config, first_new = self.config, self.step + 1 if self.step else 0
        run = {"id": output.begin(config, self.finished_before), "config": to_plain(config)}
        self.trackers = Trackers(self.assembly.accelerator)
        self.trackers.start(config.report_to, config.tracker_project_name, self.folder, first_new, run)
        gallery = Gallery(self.folder / "validation", self.trackers)
        self.metrics.rewind(first_new)
        gallery.metrics.rewind(self.validated + 1)
        logger.info("%s", self.summary())
        warn_of_overshoot(self.trainers)
        for trainer in self.trainers:
            trainer.gallery = gallery
            if self.step == 0:
                with validation.reporting_failure(trainer, 0):
                    validation.show_training_clips(trainer)

    def summary(self) -> str:
        trained = sum(weight.numel() for weight in self.optimization.weights.values())
        total = sum(weight.numel() for weight in self.transformer.parameters())
        dtype = str(self.assembly.dtype).removeprefix("torch.")
        steps = self.config.max_train_steps
        lines = [f"{trained:,} trainable parameters of {total:,}, in {dtype} on {self.device}, for {steps:,} steps"]
        if (processes := self.processes).count > 1:
            sharing = f"{processes.count // processes.data_size} to a sample"
            lines.append(f"  {processes.count} processes: weights in {processes.shards} shard(s), {sharing}")
        for trainer in self.trainers:
            line = f"  {trainer.log_name}: effective batch {trainer.cfg.train_batch_size * self.batches_per_step}"
            if items := trainer.survey.train:
                rows = [item.rows(self.assembly.shared.geometry) for item in items]
                span = f"{min(rows):,}" + (f" to {max(rows):,}" if max(rows) > min(rows) else "")
                line += f", {len(items):,} samples ({sum(item.has_audio for item in items):,} with sound)"
                line += f", {span} rows per sample plus its text"
            lines.append(line + (f", {len(held):,} held out" if (held := trainer.survey.held_out) else ""))
        return "\n".join(lines)

    def log(self, metrics: Mapping[str, float]) -> None:
        if self.writes:
            self.metrics.append(metrics)
            self.trackers.figures({name: value for name, value in metrics.items() if name != "step"}, self.step)

    def validate(self) -> None:
        """Processes that share the weights or the rows all take part. Once a step, also across a resume."""
        if self.step <= self.validated:
            return
        final = self.step == self.config.max_train_steps
        due = [trainer for trainer in self.trainers if final or self.step % trainer.cfg.validation_interval == 0]
        if due and (self.writes or self.processes.weights_mesh or self.processes.sequence_group):
            with self.optimization.averaged():
                validation.validate(due, self.step, final)
        if due and self.writes:
            write_json(self.folder / VALIDATED, self.step)
            self.report()

    def report(self) -> None:
        if self.writes:
            try:
                write_report(self.folder)
            except OSError as error:
                logger.warning("report.html cannot be written (%s). Training goes on.", error)

    def save(self) -> None:
        """The LoRAs first: a checkpoint's existence says that its step needs no repeating."""
        if self.config.lora is not None:
            self.export(self.folder / "loras" / f"step-{self.step}")
        places = {trainer.name: [trainer.steps_taken, trainer.samples_seen] for trainer in self.trainers}
        state = {
            "step": self.step,
            "dropped": self.dropped,
            "trainers": places,
            "held_out": {trainer.name: held_out_files(trainer) for trainer in self.trainers},
            "identity": output.identity(self.config),
        }
        root, extra = self.folder / "checkpoints", self.assembly.extra_state()
        self.checkpoint = checkpoints.save(root, state, self.optimization, extra, self.processes)
        if self.writes:
            checkpoints.prune(root, self.step, self.config.checkpoints_total_limit)

    def export_result(self) -> None:
        self.export(self.folder)
        self.report()
        if self.writes:
            write_model_card(self.config, self.folder, describe(self.config, self.step))
            output.note_result(self.config, self.step)

    def export(self, folder: Path) -> None:
        """The EMA, if there is one. Sharded weights come whole from this step's checkpoint."""
        optimization = self.optimization
        weights = optimization.averages or optimization.masters

        def read(name: str) -> torch.Tensor:
            if name not in optimization.sharded:
                return weights[name]
            assert self.checkpoint
            averaged = optimization.averages and f"ema/{name}" in self.checkpoint.parts[0]
            return self.checkpoint.read(f"{'ema' if averaged else 'weights'}/{name}")

        run_on_all_ranks(lambda: export(self.assembly, read, folder, self.step) if self.writes else None)


def held_out_files(trainer: BasicTrainer) -> list[str]:
    return sorted({item.file for item in trainer.survey.held_out})
