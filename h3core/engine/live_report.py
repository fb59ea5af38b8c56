"""Keep `report.html` current while a run trains."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from h3core.engine.output.saved_steps import best_step, files_of_step, saved_steps
from h3core.engine.pace import Pace
from h3core.evaluation.damage import Protection
from h3core.evaluation.report import REFRESH_SECONDS, State, Status, write_report
from h3core.reporting.merges import merge_warnings, read_merges

logger = logging.getLogger(__name__)

MOST_TIME = 0.01  # the share of the run's time that the rewrites between validations may take


class LiveReport:
    """Writes the report, and times the run for it. The time left includes validations and checkpoints."""

    def __init__(self, pace: Pace, protections: Mapping[str, Protection], base_warnings: Sequence[str]) -> None:
        self.pace, self.base_warnings, config = pace, base_warnings, pace.config
        self.config, self.protections, self.folder = config, protections, Path(config.output_dir)
        self.start: tuple[int, float] | None = None  # the step and the time at which this process began to train
        self.due_at = 0.0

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

    def write(self, step: int, state: State) -> None:
        began = time.monotonic()
        self.due_at = began + REFRESH_SECONDS  # also if it fails
        config, folder = self.config, self.folder
        saved, best = saved_steps(config, folder), best_step(config, folder, self.protections)
        status = Status(
            state=state,
            step=step,
            last_step=self.pace.last_step,
            seconds_left=self.seconds_left(step) if state == "training" else None,
            best=best,
            best_files=files_of_step(config, folder, best.step, saved[best.step]) if best else {},
            results=saved,
            protections=self.protections,
            base_warnings=self.base_warnings,
            merges=read_merges(saved),
        )
        write_report(folder, status)
        self.due_at = max(self.due_at, began + (time.monotonic() - began) / MOST_TIME)
        if state == "finished":
            if best:
                logger.info("The best step is %d. %s", best.step, best.rule)
            for warning in (*merge_warnings(status.merges, best.step if best else None), *self.base_warnings):
                logger.warning("%s", warning)
