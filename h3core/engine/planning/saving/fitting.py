"""Take shortcuts, the safest first, until a run ends within a given time."""

from __future__ import annotations

import math
from collections.abc import Iterator

from h3core.engine.planning.saving.savings import Planned, Saving
from h3core.engine.planning.saving.shortcuts import SHORTCUTS, Shortcut
from h3core.errors import ConfigError
from h3core.reporting.console import progress

FEWEST_STEPS = 0.5  # of the recipe's. With fewer, a run is not called useful
STEP_MULTIPLE = 10
FEWER_STEPS = Shortcut(
    "fewer steps",
    lambda _: iter(()),
    "The concept may be learned only in part.",
    "The miniature, which showed its concept in two of three samples after half of the steps.",
)


def take_shortcuts(planned: Planned, hours: float = 0) -> Iterator[tuple[Saving, Planned]]:
    """Take shortcuts until the run ends in `hours`. Yield what each saves after those before it, and the new plan."""
    with progress("Looking for shortcuts", len(SHORTCUTS), transient=True) as bar:
        for shortcut in SHORTCUTS:
            if planned.hours > hours and (offer := planned.offered(shortcut)):
                _, planned = offer
                yield offer
            bar.update()


def fit_to_hours(whole: Planned, hours: float) -> tuple[list[Saving], Planned]:
    """Return the shortcuts that are needed, with fewer steps as the last resort, and the resulting plan."""
    taken, planned = list[Saving](), whole
    for saving, shorter in take_shortcuts(whole, hours):
        taken, planned = [*taken, saving], shorter
    if planned.hours <= hours:
        return taken, planned
    steps, shorter = most_steps(planned, hours)
    return [*taken, Saving(FEWER_STEPS, {"max_train_steps": steps}, planned.hours - shorter.hours)], shorter


def most_steps(planned: Planned, hours: float) -> tuple[int, Planned]:
    """Find the most steps that end in time. Refuse a time that leaves too few."""
    whole = planned.problem.blueprint.config.max_train_steps
    fewest = math.ceil(FEWEST_STEPS * whole)
    shortest = planned.changed({"max_train_steps": fewest})
    if shortest.hours > hours:
        raise ConfigError(
            "--hours",
            f"{hours:g} is too short for a useful run. With every shortcut and only {fewest:,} of the {whole:,} steps, "
            f"it takes up to {math.ceil(10 * shortest.hours) / 10:g} hours. Give that much, or use a faster card.",
        )
    # The time is nearly proportional, but for the validations, which come at whole intervals.
    guess = fewest + (whole - fewest) * (hours - shortest.hours) / (planned.hours - shortest.hours)
    for steps in range(int(guess) // STEP_MULTIPLE * STEP_MULTIPLE, fewest, -STEP_MULTIPLE):
        if (shorter := planned.changed({"max_train_steps": steps})).hours <= hours:
            return steps, shorter
    return fewest, shortest
