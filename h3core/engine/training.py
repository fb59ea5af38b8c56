"""A loaded run: its optimizer and step, and the things the loop has it do between steps."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from h3core.custom_modules.parallel.collectives import run_on_all_ranks
from h3core.engine import validation
from h3core.engine.live_report import LiveReport
from h3core.engine.optim.optimization import Optimization
from h3core.engine.output import checkpoints
from h3core.engine.output import folder as output
from h3core.engine.output.export import describe, export, measure_merges
from h3core.engine.output.extra_state import gather_extra_state
from h3core.engine.output.marker import HUB_COMMITS, RUN_MARKER
from h3core.engine.output.model_card import write_model_card
from h3core.engine.stages.loading import Assembly
from h3core.engine.step_metrics import StepReporter
from h3core.errors import H3Error
from h3core.evaluation.report import State
from h3core.files import write_json
from h3core.reporting.merges import MERGE_FILE, write_merges
from h3core.reporting.metrics import MetricsFile
from h3core.reporting.side_files import SideFiles
from h3core.trainers.basic import BasicTrainer
from h3core.weights.commits import chosen_commits

logger = logging.getLogger(__name__)

VALIDATED = "validation/last_step.json"


class Training:
    """A run between its steps. Only the first process writes files, except for the shards of a checkpoint."""

    def __init__(
        self, assembly: Assembly, optimization: Optimization, provenance: dict[str, Any], live_report: LiveReport
    ) -> None:
        blueprint = assembly.blueprint
        self.assembly, self.optimization, self.provenance = assembly, optimization, provenance
        self.config, self.device, self.processes = blueprint.config, blueprint.device, blueprint.processes
        self.transformer, self.trainers = blueprint.transformer, blueprint.trainers
        self.folder = Path(self.config.output_dir)
        self.writes: bool = blueprint.accelerator.is_main_process
        self.metrics, self.trackers = MetricsFile(self.folder / "metrics.jsonl"), blueprint.gallery.trackers
        self.reporter, self.side_files = StepReporter(self.trainers, self.device), SideFiles()
        self.live_report, self.pace = live_report, live_report.pace
        self.checkpoint: checkpoints.Checkpoint | None = None  # the newest
        self.step = 0
        self.dropped = 0  # steps in a row that were not finite
        self.validated = -1  # the last step whose validation was finished before this process began

    def go_on_from(self, checkpoint: checkpoints.Checkpoint, validated: int) -> None:
        self.checkpoint, self.step, self.dropped = checkpoint, checkpoint.step, checkpoint.state["dropped"]
        self.validated = min(validated, self.step)
        self.pace.go_on_from(checkpoint.state)

    @property
    def is_at_end(self) -> bool:
        return self.step == self.pace.last_step

    def log(self, metrics: Mapping[str, float]) -> None:
        if self.writes:
            with self.side_files.writing(self.metrics.path):
                self.metrics.append(metrics)
            self.trackers.log({name: value for name, value in metrics.items() if name != "step"}, self.step)

    def due_for_validation(self) -> list[BasicTrainer]:
        """The trainers that validate at this step, unless an earlier process has done so."""
        if self.step <= self.validated:
            return []
        return [each for each in self.trainers if self.is_at_end or self.step % each.cfg.validation_interval == 0]

    def validate(self) -> None:
        """Run the validations that are due, on all processes together."""
        due = self.due_for_validation()
        if not due:
            return
        is_saved = self.checkpoint is not None and self.checkpoint.step == self.step
        shows_anything = any(trainer.validates or trainer.cfg.health_samples != 0 for trainer in due)
        if self.config.lora is not None and self.step and shows_anything and not is_saved:
            self.export_validated_step()
        with self.pace.timing("validation"), self.optimization.evaluating():
            validation.validate(due, self.step, final=self.is_at_end)
        if self.writes:
            with self.side_files.writing(self.folder / VALIDATED):
                write_json(self.folder / VALIDATED, self.step)
        self.report()

    def export_validated_step(self) -> None:
        """Write the LoRAs of a step that has no checkpoint. The run can do without them."""
        with self.side_files.writing(self.folder / RUN_MARKER):
            if self.writes and self.checkpoint is None:
                output.note(self.config, unsaved_loras=self.step)
        with self.side_files.writing(self.folder / "loras"):
            self.export_step()

    def export_step(self) -> None:
        folder = self.folder / "loras" / f"step-{self.step}"
        self.export(folder, named=True)
        if self.writes:
            with self.side_files.writing(folder.parent / MERGE_FILE):
                write_merges(folder, measure_merges(self.assembly, folder))

    def report(self, state: State = "training") -> None:
        if self.writes:
            with self.side_files.writing(self.folder / "report.html"):
                self.live_report.write(self.step, state)

    def save(self) -> None:
        """Write this step's LoRAs and then its checkpoint, whose existence says that the step needs no repeating."""
        is_first = not checkpoints.all_checkpoints(self.folder / "checkpoints")
        if self.writes and is_first:
            output.note(self.config, first_save=self.step)
        try:
            if self.config.lora is not None:
                self.export_step()
        except Exception as error:
            if self.processes.count == 1 or isinstance(error, H3Error):  # which all processes raise
                self.write_checkpoint()
            raise
        self.write_checkpoint()
        if self.writes:
            if is_first:
                output.note(self.config, first_save=None, unsaved_loras=None)
            checkpoints.prune(self.folder / "checkpoints", self.step, self.config.checkpoints_total_limit)

    def write_checkpoint(self) -> None:
        extra_state, state_tensors = gather_extra_state(self.assembly.stateful_modules(), self.processes)
        state = {
            "step": self.step,
            "dropped": self.dropped,
            "trainers": {trainer.name: [trainer.steps_taken, trainer.samples_seen] for trainer in self.trainers},
            "held_out": {trainer.name: held_out_files(trainer) for trainer in self.trainers},
            "identity": output.identity(self.config),
            "provenance": self.provenance,
            "extra_state": extra_state,
            HUB_COMMITS: chosen_commits(),
            **self.pace.state(self.step),
        }
        root, extra = self.folder / "checkpoints", self.assembly.extra_weights()
        self.checkpoint = checkpoints.save(root, state, self.optimization, extra, self.processes, state_tensors)

    def export_result(self) -> None:
        self.export(self.folder)
        if self.writes:
            with self.side_files.writing(self.folder / "README.md"):
                has_guides = any(item.guides for trainer in self.trainers for item in trainer.survey.train)
                write_model_card(self.config, self.folder, describe(self.config, self.step), has_guides)
            output.note(self.config, result=self.step)

    def export(self, folder: Path, named: bool = False) -> None:
        """Write the evaluation weights. Sharded ones come whole from this step's checkpoint."""
        optimization = self.optimization
        weights = optimization.masters | optimization.evaluation_weights()

        def read(name: str) -> torch.Tensor:
            if name not in optimization.sharded:
                return weights[name]
            assert self.checkpoint
            return self.checkpoint.evaluated(name, averaged=bool(optimization.averages))

        run_on_all_ranks(lambda: export(self.assembly, read, folder, self.step, named) if self.writes else None)


def held_out_files(trainer: BasicTrainer) -> list[str]:
    return sorted({item.file for item in trainer.survey.held_out})
