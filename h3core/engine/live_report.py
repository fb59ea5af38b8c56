"""Keep `report.html` and `results.json` current while a run trains."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from h3core.engine.output.saved_steps import files_of_run, files_of_step, saved_steps
from h3core.engine.output.settings import notable_settings
from h3core.engine.pace import Pace
from h3core.evaluation.best_step import Verdict, judge
from h3core.evaluation.curves import read_curves
from h3core.evaluation.damage import Protection
from h3core.evaluation.history import History, read_history
from h3core.evaluation.report import REFRESH_SECONDS, REPORT_FILE, write_report
from h3core.evaluation.status import RESULTS_FILE, State, Status, concerns_of_run, concerns_of_step, write_results
from h3core.reporting.merges import merge_warnings, read_merges
from h3core.reporting.side_files import SideFiles

logger = logging.getLogger(__name__)

MOST_TIME = 0.01  # the share of the run's time that the rewrites between validations may take


class LiveReport:
    """Writes the report, and times the run for it. The time left includes validations and checkpoints."""

    def __init__(self, pace: Pace, protections: Mapping[str, Protection], base_warnings: Sequence[str]) -> None:
        self.pace, self.base_warnings, config = pace, base_warnings, pace.config
        self.config, self.protections, self.folder = config, protections, Path(config.output_dir)
        self.start: tuple[int, float] | None = None  # the step and the time at which this process began to train
        self.due_at, self.verdict, self.side_files = 0.0, Verdict(), SideFiles()

    def start_clock(self, step: int) -> None:
        self.start = (step, time.monotonic())

    def is_due(self) -> bool:
        return time.monotonic() >= self.due_at

    def seconds_left(self, step: int) -> float | None:
        if self.start is None:
            return None
        first_step, started = self.start
        if step in (first_step, self.pace.last_step):
            return None
        by_steps = (time.monotonic() - started) / (step - first_step) * (self.pace.last_step - step)
        return max(0.0, min(by_steps, self.pace.seconds_left()))

    def write(self, step: int, state: State, error: str | None = None) -> None:
        began, folder = time.monotonic(), self.folder
        self.due_at = began + REFRESH_SECONDS  # also if it fails
        history = read_history(folder / "validation")
        status = self.status(history, step, state, error)
        with self.side_files.writing(folder / REPORT_FILE):
            write_report(folder, status)
        with self.side_files.writing(folder / RESULTS_FILE):
            concerns = concerns_of_run(status, history, read_curves(folder).get("dropped", []))
            files = files_of_run(self.config, folder, status.results, status.best_step)
            write_results(folder, status, history, concerns, files)
        self.due_at = max(self.due_at, began + (time.monotonic() - began) / MOST_TIME)
        if state == "finished":
            self.sum_up(status, history)

    def status(self, history: History, step: int, state: State, error: str | None) -> Status:
        config, saved = self.config, saved_steps(self.config, self.folder)
        self.verdict = best, problem = judge(history, saved, self.protections)
        return Status(
            state=state,
            step=step,
            last_step=self.pace.last_step,
            seconds_left=self.seconds_left(step) if state == "training" else None,
            error=error,
            best=best,
            why_no_best=problem,
            best_files=files_of_step(config, self.folder, best.step, saved[best.step]) if best else {},
            results=saved,
            protections=self.protections,
            base_warnings=self.base_warnings,
            merges=read_merges(saved),
            settings=notable_settings(config),
        )

    def sum_up(self, status: Status, history: History) -> None:
        for warning in (*merge_warnings(status.merges, status.best_step), *self.base_warnings):
            logger.warning("%s", warning)
        if status.best:
            logger.info("The best step is %d. %s", *status.best)
        elif status.why_no_best:
            logger.warning("%s", status.why_no_best)
        if titles := dict.fromkeys(title for title, _ in concerns_of_step(history, status.best_step, self.protections)):
            logger.warning("The best step has warnings too. %s. See %s.", ". ".join(titles), self.folder / REPORT_FILE)
