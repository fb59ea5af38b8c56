"""Keep a run within `max_train_hours`, by letting its schedule follow the clock where the steps are too slow."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from h3core.custom_modules.parallel.collectives import largest
from h3core.engine.config import RunConfig
from h3core.errors import ConfigError

logger = logging.getLogger(__name__)

HOUR = 3600
# Time that is kept free beyond all that was measured: a minute, but no more than a tenth of the limit.
MARGIN, MOST_MARGIN = 60, 0.1
GRACE = 0.1  # the share of the time by which the steps may lag at first, since compiling can take minutes
RECENT_STEPS = 50
LONG_PREPARATION = 1 / 3  # of the limit
clock = time.monotonic


def last_step_of(config: RunConfig, state: Mapping[str, Any]) -> int:
    """Find where a run ends, given its checkpoint's `state`. One that ran out of time goes on only with more time."""
    pace = state.get("pace", {})
    is_over = pace.get("ended") and (config.max_train_hours or math.inf) <= pace["hours"]
    return state["step"] if is_over else config.max_train_steps


def check_time_is_left(config: RunConfig, state: Mapping[str, Any]) -> None:
    """Refuse to continue another run that has used up this one's time."""
    if last_step_of(config, state) == state["step"] < config.max_train_steps:
        problem = f"is {config.max_train_hours:g}, and the run of resume_from_checkpoint has used that up."
        raise ConfigError("max_train_hours", f"{problem} Raise it, or remove it.")


class Pace:
    """Gives each step its position in the schedule, from 1 to `max_train_steps`.

    The position is the step itself, unless a clearly larger share of the time is gone than of the steps. It then
    follows the time, so that the learning rate and the late steps reach their end together with it.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config, self.began = config, clock()
        self.last_step, self.position = config.max_train_steps, 0
        self.longest = dict.fromkeys(("step", "validation", "save"), 0.0)  # seconds
        self.recent: deque[float] = deque(maxlen=RECENT_STEPS)  # only these count for the longest step
        self.origin: tuple[int, float] | None = None  # the position and the time at this process's first step

    def go_on_from(self, state: Mapping[str, Any]) -> None:
        """Take over the time that a checkpoint's run had used."""
        self.last_step, self.position = last_step_of(self.config, state), state["step"]
        if (saved := state.get("pace")) and self.config.max_train_hours:
            self.began, self.longest = self.began - saved["seconds"], saved["longest"]
            if saved["hours"] == self.config.max_train_hours:
                self.position = min(saved["position"], self.config.max_train_steps)

    def state(self, step: int) -> dict[str, Any]:
        """Return what a checkpoint of `step` must record. Without a limit there is nothing."""
        hours, ended = self.config.max_train_hours, step == self.last_step < self.config.max_train_steps
        pace = {"seconds": clock() - self.began, "position": self.position, "longest": self.longest}
        return {"pace": pace | {"hours": hours, "ended": ended}} if hours else {}

    @contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        started = clock()
        yield
        self.longest[kind] = max(self.longest[kind], clock() - started)
        if kind == "step":
            self.recent.append(clock() - started)
            self.longest[kind] = max(self.recent)

    def seconds_left(self) -> float:
        return (self.config.max_train_hours or math.inf) * HOUR - (clock() - self.began)

    def spare_seconds(self) -> float:
        """Count the time that is left after a last step, its checkpoint, its validation and the export."""
        margin = min(MARGIN, MOST_MARGIN * HOUR * (self.config.max_train_hours or 0))
        return self.seconds_left() - sum(self.longest.values()) - self.longest["save"] - margin

    def has_time_for(self, kind: str) -> bool:
        """Whether one more validation or save leaves time to end the run. All processes call this together."""
        return not (self.config.max_train_hours and largest([self.spare_seconds() < self.longest[kind]])[0])

    def advance(self, step: int) -> int:
        """Find the position of `step`, which begins now. All processes call this together."""
        end, hours = self.config.max_train_steps, self.config.max_train_hours
        if not hours:
            self.position = step
            return step
        first, started = self.origin = self.origin or (self.position, clock())
        used, spare = clock() - started, self.spare_seconds() - self.longest["step"]  # for another step after this
        share = 1 if spare <= 0 else (used / (used + spare) - GRACE) / (1 - GRACE)
        by_time = first + math.floor((end - first) * share)
        self.position = max(self.position, step, int(largest([by_time])[0]))
        if self.position >= end:
            if step == 1 < end:
                problem = f"is {hours:g}, and no time is left to train after the preparations."
                raise ConfigError("max_train_hours", f"{problem} Raise it, or run again: the encoded data is kept.")
            self.last_step = step
        if step == 1 and clock() - self.began > LONG_PREPARATION * hours * HOUR:
            logger.warning(
                "Downloading and preparing took %.2g of the %g hours of max_train_hours. They are kept, so to have all "
                "of the time for training, stop this run and start it with a new output_dir.",
                (clock() - self.began) / HOUR,
                hours,
            )
        return self.position
