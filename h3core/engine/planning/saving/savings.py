"""Plan a run again with some keys changed, to see what the shortcuts save."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from h3core.engine.config import load_config
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.jobs import USUAL_TEXT_ROWS, plan_problem, pose
from h3core.engine.planning.plan import Plan
from h3core.engine.planning.planner import Problem
from h3core.engine.planning.saving.shortcuts import SHORTCUTS, Changes, Shortcut, overrides_of
from h3core.engine.planning.tracer import RoughTracer, Tracer
from h3core.engine.stages.blueprint import Blueprint, build_runners, make_blueprint
from h3core.errors import ConfigError

MOST_LISTED = 3
LEAST_SAVING = 0.01  # of the run's time


class Saving(NamedTuple):
    shortcut: Shortcut
    changes: Changes
    hours: float  # at the slow end of the estimate


@dataclass(frozen=True)
class Planned:
    """A run and its plan, for one machine."""

    problem: Problem
    plan: Plan
    gpu: Budgets | None
    text_rows: int

    @classmethod
    def of(cls, blueprint: Blueprint, gpu: Budgets | None, text_rows: int = USUAL_TEXT_ROWS) -> Planned:
        problem = pose(blueprint, "config", text_rows, gpu)
        return cls(problem, plan_problem(problem, "config"), gpu, text_rows)

    @property
    def hours(self) -> float:
        """The slow end of the whole run's estimate. Infinite if the run does not fit."""
        return sum(self.plan.time.hours[1]) if self.plan.time and self.plan.time.hours else float("inf")

    def changed(self, changes: Changes, roughly: bool = False) -> Planned:
        """Plan with the changes. `roughly` scales the passes that were traced already, instead of tracing any."""
        old, config = self.problem.blueprint, load_config(self.problem.blueprint.config, overrides_of(changes))
        tracer: Tracer = self.problem.tracer
        if config.lora != old.config.lora and not roughly:
            blueprint = replace(make_blueprint(config, model=old.model, speed=old.speed), tuning=old.tuning)
            tracer = Tracer(blueprint.stand_in, blueprint.shared)
        else:
            blueprint = replace(old, config=config)
            blueprint = replace(blueprint, runners=build_runners(blueprint))
            vars(blueprint)["stand_in"] = old.stand_in  # building another takes a second
        if roughly:
            tracer = RoughTracer(tracer, first_trained=changes.get("lora.blocks", [0])[0])
        problem = pose(blueprint, "config", self.text_rows, self.gpu, tracer, self.problem.vae)
        return replace(self, problem=problem, plan=plan_problem(problem, "config", advice=False))

    def offered(self, shortcut: Shortcut, roughly: bool = False) -> tuple[Saving, Planned] | None:
        """Try a shortcut. None if it does not apply, if a trainer refuses it, or if it saves next to nothing."""
        changes = dict(shortcut.changes(self.problem.blueprint))
        try:
            shorter = self.changed(changes, roughly) if changes else self
        except ConfigError:
            return None
        saved = self.hours - shorter.hours
        return (Saving(shortcut, changes, saved), shorter) if saved > LEAST_SAVING * self.hours else None

    def best_savings(self) -> list[Saving]:
        """Estimate what each shortcut saves by itself, and list the best."""
        offers = filter(None, (self.offered(shortcut, roughly=True) for shortcut in SHORTCUTS))
        return sorted((saving for saving, _ in offers), key=lambda saving: -saving.hours)[:MOST_LISTED]
