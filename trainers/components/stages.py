"""Apply components stage by stage, so that they combine correctly in whatever order they are listed."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, get_args

import torch

from h3core.errors import TrainingError
from h3core.sequence import Example, Prediction
from h3core.trainers.components.base import Consult, Objective, Stage

# `sample` sets the targets of swapped samples. `condition` changes what the model is shown. `guidance` says how a
# prediction is compared with the data. `target` replaces the data or weighs it, and so must come last: a model's
# prediction has guidance built in already.
STAGES = get_args(Stage)
LATE_CHANGE = "the model's inputs are changed after other objectives have predicted from them"
FIX = 'Give the objective that changes them the attribute stage = "condition".'


def declared_stage(objective: Objective) -> str | None:
    stage = getattr(objective, "stage", None)
    return stage if isinstance(stage, str) and stage in STAGES else None


def in_stages(objectives: Iterable[Objective]) -> list[Objective]:
    """Sort by stage. Within a stage the order stays."""
    return sorted(objectives, key=lambda objective: STAGES.index(declared_stage(objective) or "target"))


def of_stage(objectives: Iterable[Objective], *stages: str | None) -> list[Objective]:
    return [objective for objective in objectives if declared_stage(objective) in stages]


def apply_in_stages(
    objectives: Sequence[Objective],
    listed: Sequence[Objective],
    noised: Example,
    consult: Consult,
    must_repeat: Callable[[bool], bool],
) -> Example:
    """Apply the stages from `condition` on. `listed` are those of the sorted `objectives` that the config lists.

    The guidance and the trainer's own objectives must predict from the inputs that the model is then trained on. If
    an objective with no stage changes those later, all are applied once more. `must_repeat` is told whether this
    process needs that, and says whether any does.
    """
    for objective in of_stage(objectives, "condition"):
        noised = objective(noised, consult)
    later = of_stage(objectives, "guidance", "target", None)

    def apply_later(following: Any) -> Example:
        changed = noised
        for objective in later:
            stage = declared_stage(objective)
            follows = stage == "guidance" or (stage and not any(objective is other for other in listed))
            changed = objective(changed if stage else with_own_rows(changed), following if follows else consult)
        return changed

    if all(map(declared_stage, later)):
        return apply_later(consult)
    seen: list[Example] = []

    def noting(sample: Example, **options: Any) -> Prediction | None:
        prediction: Prediction | None = consult(sample, **options)
        if prediction is not None:
            seen.append(sample)
        return prediction

    torch_state, python_state = torch.get_rng_state(), random.getstate()
    first = apply_later(noting)
    if not must_repeat(not all(same_inputs(sample, first) for sample in seen)):
        return first
    torch.set_rng_state(torch_state)
    random.setstate(python_state)
    second = apply_later(lambda _, **options: consult(first, **options))
    if not same_inputs(first, second):
        raise TrainingError(f"{LATE_CHANGE}. {FIX}")
    return second


def with_own_rows(noised: Example) -> Example:
    """Copy the rows, so that a change in place shows too."""
    video, audio = (replace(stream, rows=stream.rows.clone()) for stream in (noised.video, noised.audio))
    return noised._replace(video=video, audio=audio)


def same_inputs(first: Example, second: Example) -> bool:
    def inputs(noised: Example) -> list[torch.Tensor]:
        video, audio, given = noised.video, noised.audio, noised.condition_rows
        times = (torch.as_tensor(s.time if s.row_times is None else s.row_times) for s in (video, audio))
        return [noised.sample.text.embeds, video.rows, audio.rows, *times, *given[0], *given[1]]

    ours, theirs = inputs(first), inputs(second)
    return len(ours) == len(theirs) and all(
        one is other or torch.equal(one, other.to(one.device)) for one, other in zip(ours, theirs, strict=True)
    )
