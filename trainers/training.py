"""A loaded run: its optimizer and step, and the things the loop has it do between steps."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

from h3core.config.schema import to_plain
from h3core.reporting.metrics import MetricsFile
from h3core.reporting.trackers import Trackers
from h3core.trainers import checkpoints, output, validation
from h3core.trainers.assembly import Assembly
from h3core.trainers.export import export
from h3core.trainers.gallery import Gallery
from h3core.trainers.optimization import Optimization

logger = logging.getLogger(__name__)


class Training:
    """Only the first process writes files and validates."""

    def __init__(self, assembly: Assembly, checkpoint: checkpoints.Checkpoint | None) -> None:
        self.assembly, self.config, self.device = assembly, assembly.config, assembly.device
        self.transformer, self.trainers = assembly.transformer.train(), assembly.trainers
        self.folder, self.writes = Path(self.config.output_dir), assembly.accelerator.is_main_process
        self.metrics = MetricsFile(self.folder / "metrics.jsonl")
        self.step = 0
        for trainer in self.trainers:
            batches = trainer.init_train_dataloader(assembly.shared)
            trainer.train_dataloader = trainer.train_dataloader if batches is None else batches
        self.batches_per_step = assembly.accelerator.num_processes * self.config.gradient_accumulation_steps
        lr_scale = self.batches_per_step * max(trainer.cfg.train_batch_size for trainer in self.trainers)
        self.optimization = Optimization(
            assembly.trained_weights(), self.config.optimizer, self.config.max_train_steps, lr_scale
        )
        if checkpoint:
            self._resume(checkpoint)
        if self.writes:
            self._start_reporting()

    def _resume(self, checkpoint: checkpoints.Checkpoint) -> None:
        checkpoints.restore(checkpoint, self.optimization, self.assembly.extra_state())
        self.step = checkpoint.step
        for trainer in self.trainers:
            trainer.steps_taken, trainer.samples_seen = checkpoint.state["trainers"][trainer.name]
        logger.info("Resuming from %s.", checkpoint.folder)

    def _start_reporting(self) -> None:
        run_id, accelerator = (
            output.begin(self.config, self.step == self.config.max_train_steps),
            self.assembly.accelerator,
        )
        first_new = self.step + 1 if self.step else 0
        wandb = {"id": run_id, "resume": "allow", "dir": str(self.folder), "name": self.folder.name}
        options = {"tensorboard": {"purge_step": first_new}, "wandb": wandb | {"config": to_plain(self.config)}}
        accelerator.init_trackers(self.config.tracker_project_name, init_kwargs=options)
        self.trackers = Trackers(accelerator)
        gallery = Gallery(self.folder / "validation", self.trackers)
        for metrics in (self.metrics, gallery.metrics):
            metrics.rewind(first_new)
        logger.info("%s", self.summary())
        for trainer in self.trainers:
            trainer.gallery = gallery
            if self.step == 0:
                validation.show_training_clips(trainer)

    def summary(self) -> str:
        trained = sum(weight.numel() for weight in self.optimization.weights.values())
        total = sum(weight.numel() for weight in self.transformer.parameters())
        dtype = str(self.assembly.dtype).removeprefix("torch.")
        steps = self.config.max_train_steps
        lines = [f"{trained:,} trainable parameters of {total:,}, in {dtype} on {self.device}, for {steps:,} steps"]
        for trainer in self.trainers:
            line = f"  {trainer.name}: effective batch {trainer.cfg.train_batch_size * self.batches_per_step}"
            if items := trainer.survey.train:
                rows = [
                    self.assembly.shared.geometry.media_rows(i.cut.num_frames, i.cut.height, i.cut.width) for i in items
                ]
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
        if self.writes:
            validation.validate(self.trainers, self.step, final=self.step == self.config.max_train_steps)

    def save(self) -> None:
        """The LoRAs first: a checkpoint's existence says that its step needs no repeating."""
        if not self.writes:
            return
        if self.config.lora is not None:
            self.export(self.folder / "loras" / f"step-{self.step}")
        places = {trainer.name: [trainer.steps_taken, trainer.samples_seen] for trainer in self.trainers}
        state = {"step": self.step, "trainers": places, "identity": output.identity(self.config)}
        limit = self.config.checkpoints_total_limit
        checkpoints.save(self.folder / "checkpoints", state, self.optimization, self.assembly.extra_state(), limit)

    def export(self, folder: Path) -> None:
        if self.writes:
            export(self.assembly, self.optimization.masters, folder, self.step)
