"""Pick a run's best step from its validations."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from h3core.evaluation.damage import CLASS_DATASET, Protection, damage, has_health, why_ruined
from h3core.evaluation.history import CHANGES, History, Metrics

LIKENESS_SLACK = 0.1  # of the largest gain over the base
UNHARMED_SLACK = 0.25  # of that gain, which is given up for a step with no warning
LOSS_SLACK = 0.1  # of the lowest loss
HELD_OUT_LOSSES = ("held_out_video_loss", "held_out_audio_loss")
COMPARED = ("held_out", "likeness")  # the kinds of metrics by which steps are compared with each other

Protections = Mapping[str, Protection]  # by the trainers' names in the metrics


class BestStep(NamedTuple):
    step: int
    rule: str  # as a sentence


class Verdict(NamedTuple):
    """A run's best step, or why it has none. Both are None until a saved step has been measured."""

    best: BestStep | None = None
    problem: str | None = None


def judge(history: History, saved: Collection[int], protections: Protections) -> Verdict:
    """Pick the best of the `saved` steps. Steps that were measured on different samples are never compared."""
    changes = {step: CHANGES[kind] for kind in reversed(COMPARED) for step in history.changes(kind)}
    starts = sorted({0, *changes})
    for start, end in reversed(list(zip(starts, [*starts[1:], math.inf], strict=True))):
        steps = {step: metrics for step, metrics in history.steps.items() if start <= step < end}
        if best := pick_best_step(steps, saved, protections):
            if changes:
                compared = f"Only steps {min(steps)} to {max(steps)} are compared"
                change = f"{changes[start or int(end)]} changed after step {(start or int(end)) - 1}"
                best = best._replace(rule=f"{best.rule} {compared}, because {change}.")
            return Verdict(best)
    ruined = ruined_steps(history.steps, saved, protections)
    if not ruined:
        return Verdict()
    first = min(ruined)
    problem = f"No step is usable. Already at step {first}, the first that was saved and measured, {ruined[first]}."
    fix = "Train again in a new output_dir, with a lower optimizer.learning_rate, such as a third of this one."
    return Verdict(problem=f"{problem} {fix}")


def ruined_steps(steps: Mapping[int, Metrics], saved: Collection[int], protections: Protections) -> dict[int, str]:
    """Find the saved steps that nobody should use, with the reason for each."""
    ruined = {}
    for step in sorted(step for step in steps if step > 0 and step in saved):
        for trainer, metrics in steps[step].items():
            if reason := why_ruined(trainer, metrics, protections.get(trainer, Protection())):
                ruined[step] = reason
    return ruined


def mean_by_step(steps: Mapping[int, Metrics], names: Collection[str]) -> dict[int, float]:
    """The mean of the metrics of these names, at each step that has all of them. Class datasets do not count."""
    keys = {
        (trainer, name)
        for metrics in steps.values()
        for trainer, own in metrics.items()
        for name in own
        if name in names and not trainer.startswith(CLASS_DATASET)
    }
    return {
        step: fmean(metrics[trainer][name] for trainer, name in keys)
        for step, metrics in steps.items()
        if keys and all(math.isfinite(metrics.get(trainer, {}).get(name, math.nan)) for trainer, name in keys)
    }


def most_like(steps: Sequence[int], likeness: Mapping[int, float], slack: float) -> list[int]:
    """Keep the steps that miss the largest gain in likeness by no more than the share `slack` of it."""
    highest = max(likeness[step] for step in steps)
    gain = max(0.0, highest - likeness.get(0, min(likeness.values())))
    return [step for step in steps if likeness[step] >= highest - slack * gain]


def pick_best_step(steps: Mapping[int, Metrics], saved: Collection[int], protections: Protections) -> BestStep | None:
    """Narrow the usable steps down by warnings, likeness and held-out loss, and take the least damaged of the rest."""
    ruined = ruined_steps(steps, saved, protections)
    candidates = sorted(step for step in steps if step > 0 and step in saved and step not in ruined)
    if not candidates:
        return None
    damages = {
        step: max((damage(own, protections.get(name, Protection())) for name, own in steps[step].items()), default=0.0)
        for step in candidates
    }
    unharmed = {step for step in candidates if damages[step] <= 1}
    conditions = []

    likeness = mean_by_step(steps, ["likeness"])
    if scored := [step for step in candidates if step in likeness]:
        preferred = [step for step in most_like(scored, likeness, UNHARMED_SLACK) if step in unharmed]
        if preferred:
            conditions.append("that have no warning")
        candidates = most_like(preferred or scored, likeness, LIKENESS_SLACK)
        conditions.append(f"whose likeness has reached {1 - LIKENESS_SLACK:.0%} of the largest gain among them")

    losses = mean_by_step(steps, HELD_OUT_LOSSES)
    if scored := [step for step in candidates if step in losses]:
        lowest = min(losses[step] for step in scored)
        candidates = [step for step in scored if losses[step] <= (1 + LOSS_SLACK) * lowest]
        conditions.append(f"whose held-out loss is within {LOSS_SLACK:.0%} of the lowest among them")

    if conditions:
        rule = f"It is the least damaged of the steps {' and '.join(conditions)}."
        return BestStep(min(candidates, key=lambda step: (damages[step], -step)), rule)
    if not any(has_health(own) for step in candidates for own in steps[step].values()):
        return BestStep(candidates[-1], "No health was measured, so it is only the last step, and may be damaged.")
    rule = (
        "There is no likeness_model or held-out data, so it is the last step with no warning, or else the last usable."
    )
    return BestStep(max(unharmed or candidates), rule)
