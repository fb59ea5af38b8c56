"""Pick a run's best step from its validations."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from h3core.evaluation.damage import Protection, damage

LIKENESS_SLACK = 0.1  # of the largest gain over the base
UNHARMED_SLACK = 0.25  # of that gain, which is given up for a step with no warning
LOSS_SLACK = 0.1  # of the lowest loss
HELD_OUT_LOSSES = ("held_out_video_loss", "held_out_audio_loss")

Metrics = dict[str, dict[str, float]]  # by trainer, and then by name


class BestStep(NamedTuple):
    step: int
    rule: str  # as a sentence


def by_step(lines: Sequence[Mapping[str, float | None]]) -> dict[int, Metrics]:
    """Group the lines of `validation/metrics.jsonl` by step and trainer. Each name there is `<trainer>/<metric>`."""
    steps: dict[int, Metrics] = {}
    for line in lines:
        trainers = steps.setdefault(int(line["step"] or 0), {})
        for key, value in line.items():
            trainer, _, name = key.rpartition("/")
            if trainer and value is not None:
                trainers.setdefault(trainer, {})[name] = value
    return steps


def mean_by_step(steps: Mapping[int, Metrics], names: Collection[str]) -> dict[int, float]:
    """The mean of the metrics of these names, at each step that has all of them. Class datasets do not count."""
    keys = {
        (trainer, name)
        for metrics in steps.values()
        for trainer, own in metrics.items()
        for name in own
        if name in names and not trainer.startswith("regularisation/")
    }
    return {
        step: fmean(metrics[trainer][name] for trainer, name in keys)
        for step, metrics in steps.items()
        if keys and all(name in metrics.get(trainer, {}) for trainer, name in keys)
    }


def most_like(steps: Sequence[int], likeness: Mapping[int, float], slack: float) -> list[int]:
    """Keep the steps that miss the largest gain in likeness by no more than the share `slack` of it."""
    highest = max(likeness[step] for step in steps)
    gain = max(0.0, highest - likeness.get(0, min(likeness.values())))
    return [step for step in steps if likeness[step] >= highest - slack * gain]


def pick_best_step(
    steps: Mapping[int, Metrics], saved: Collection[int], protections: Mapping[str, Protection]
) -> BestStep | None:
    """Narrow the `saved` steps down by warnings, likeness and held-out loss, and take the least damaged of the rest."""
    candidates = sorted(step for step in steps if step > 0 and step in saved)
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
    rule = "There is no likeness_model or held-out data, so it is the last step with no warning, or else the last."
    return BestStep(max(unharmed or candidates), rule)
