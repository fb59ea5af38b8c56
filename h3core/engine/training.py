"""A loaded run: its optimizer and step, and the things the loop has it do between steps."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from h3core.custom_modules.parallel.agreement import is_known_to_all
from h3core.custom_modules.parallel.collectives import run_on_all_ranks
from h3core.engine import validation
from h3core.engine.live_report import LiveReport
from h3core.engine.optim.optimization import Optimization
from h3core.engine.output import checkpoints
from h3core.engine.output import folder as output
from h3core.engine.output.export import export, measure_merges
from h3core.engine.output.extra_state import gather_extra_state
from h3core.engine.output.marker import HUB_COMMITS, RUN_MARKER
from h3core.engine.output.model_card import write_model_card
from h3core.engine.stages.loading import Assembly
from h3core.engine.step_metrics import StepReporter
from h3core.errors import H3Error, causes_of
from h3core.evaluation.report import REPORT_FILE
from h3core.evaluation.status import State
from h3core.files import write_json
from h3core.reporting.merges import MERGE_FILE, write_merges
from h3core.reporting.metrics import MetricsFile
from h3core.reporting.run_log import FILE_ONLY
from h3core.reporting.side_files import SideFiles
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.frozen_base import TornWeights
from h3core.weights.commits import chosen_commits

logger = logging.getLogger(__name__)

VALIDATED = "validation/last_step.json"


class FinishedStep(NamedTuple):
    step: int
    dropped: int
    position: int  # in the schedule
    last_step: int
    places: list[tuple[int, int]]  # each trainer's steps and samples so far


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
        self.asked_to_validate: int | None = None  # the step at which the user last asked for samples
        self.finished_step: FinishedStep | None = None  # while the weights are those of a step that is not saved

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
            shown = (
                f"{name} {metrics[name]:.4g}" for name in ("loss", "lr", "grad_norm", "step_time_s") if name in metrics
            )
            logger.log(FILE_ONLY, "Step %d: %s", self.step, ", ".join(shown))

    @property
    def all_validate(self) -> bool:
        """Whether every trainer validates at this step, whatever its interval."""
        return self.is_at_end or self.step == self.asked_to_validate

    def due_for_validation(self) -> list[BasicTrainer]:
        """The trainers that validate at this step, unless an earlier process has done so."""
        if self.step <= self.validated:
            return []
        return [each for each in self.trainers if self.all_validate or self.step % each.cfg.validation_interval == 0]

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
            validation.validate(due, self.step, final=self.all_validate)
        if self.writes:
            with self.side_files.writing(self.folder / VALIDATED):
                write_json(self.folder / VALIDATED, self.step)
        self.report()

    def export_validated_step(self) -> None:
        """Write the LoRAs of a step that has no checkpoint. The run can do without them."""
        with self.side_files.writing(self.folder / RUN_MARKER):
            if self.writes and not checkpoints.has_regular(self.folder / "checkpoints"):
                output.note(self.config, unsaved_loras=self.step)
        with self.side_files.writing(self.folder / "loras"):
            self.export_step()

    def export_step(self) -> None:
        folder = self.folder / "loras" / f"step-{self.step}"
        self.export(folder, named=True)
        if self.writes:
            with self.side_files.writing(folder.parent / MERGE_FILE):
                write_merges(folder, measure_merges(self.assembly, folder))

    def report(self, state: State = "training", error: str | None = None) -> None:
        if self.writes:
            with self.side_files.writing(self.folder / REPORT_FILE):
                self.live_report.write(self.step, state, error)

    def save(self, rescue: bool = False) -> None:
        """Write this step's LoRAs and then its checkpoint, whose existence says that the step needs no repeating."""
        self.finished_step = None  # a failure to save is not answered by saving again
        is_first = not checkpoints.has_regular(self.folder / "checkpoints")
        if self.writes and is_first:
            output.note(self.config, first_save=self.step)
        try:
            if self.config.lora is not None:
                self.export_step()
        except Exception as error:
            if self.processes.count == 1 or isinstance(error, H3Error):  # which all processes raise
                self.write_checkpoint(rescue)
            raise
        self.write_checkpoint(rescue)
        if self.writes and not rescue:
            if is_first:
                output.note(self.config, first_save=None, unsaved_loras=None)
            checkpoints.prune(self.folder / "checkpoints", self.step, self.config.checkpoints_total_limit)

    def note_finished_step(self, step: int) -> None:
        """Remember how the run stands after `step`, which `rescue` goes back to."""
        places = [(runner.steps_taken, runner.samples_seen) for runner in self.assembly.blueprint.runners]
        self.finished_step = FinishedStep(step, self.dropped, self.pace.position, self.pace.last_step, places)

    def rescue(self, failure: BaseException) -> None:
        """Save the last finished step, unless the weights are no longer that step's or a process cannot take part."""
        finished, causes = self.finished_step, causes_of(failure)
        if finished is None or any(isinstance(cause, TornWeights) for cause in causes):
            return
        if self.processes.count > 1 and not any(map(is_known_to_all, causes)):
            return
        self.step, self.dropped, self.pace.position, self.pace.last_step, places = finished
        for runner, place in zip(self.assembly.blueprint.runners, places, strict=True):
            runner.steps_taken, runner.samples_seen = place
        try:
            self.optimization.drop_gradients()
            self.save(rescue=not self.is_at_end)
            logger.warning("The run ends early, and has saved step %d. Run the same command to resume.", self.step)
        except Exception as error:  # the first failure is the one to raise
            logger.error("The run ends early, and step %d cannot be saved: %s", self.step, error)

    def write_checkpoint(self, rescue: bool = False) -> None:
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
            **({"rescue": True} if rescue else {}),
        }
        root, extra = self.folder / "checkpoints", self.assembly.extra_weights()
        self.checkpoint = checkpoints.save(root, state, self.optimization, extra, self.processes, state_tensors)

    def export_result(self) -> None:
        self.export(self.folder)
        if self.writes:
            with self.side_files.writing(self.folder / "README.md"):
                write_model_card(self.config, self.folder, self.folder, self.step)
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
