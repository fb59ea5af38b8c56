"""Apply objectives of the released kind, which declare no stage and may change the model's inputs at any point."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from h3core.errors import TrainingError
from h3core.sequence import Example, Prediction

LATE_CHANGE = "the model's inputs are changed after other objectives have predicted from them"
FIX = 'Give the objective that changes them the attribute stage = "condition".'


def apply_with_unstaged(
    staged: Sequence[tuple[Any, str | None]],
    listed: Sequence[Any],
    noised: Example,
    consult: Any,
    must_repeat: Callable[[bool], bool],
) -> Example:
    """Apply sorted objectives, each given with its stage. `listed` are those of them that the config lists.

    The guidance and the trainer's own objectives must predict from the inputs that the model is then trained on. If
    an objective with no stage changes those later, all are applied once more. `must_repeat` is told whether this
    process needs that, and says whether any does.
    """

    def apply_later(following: Any) -> Example:
        changed = noised
        for objective, stage in staged:
            follows = stage == "guidance" or (stage and not any(objective is other for other in listed))
            changed = objective(changed if stage else with_own_rows(changed), following if follows else consult)
        return changed

    seen: list[Example] = []

    def noting(sample: Example, **options: Any) -> Prediction | None:
        prediction: Prediction | None = consult(sample, **options)
        if prediction is not None:
            seen.append(sample)
        return prediction

    torch_state, python_state = torch.get_rng_state(), random.getstate()
    first = apply_later(noting)
    if not must_repeat(not all(first.has_inputs_of(sample) for sample in seen)):
        return first
    torch.set_rng_state(torch_state)
    random.setstate(python_state)
    second = apply_later(lambda _, **options: consult(first, **options))
    if not first.has_inputs_of(second):
        raise TrainingError(f"{LATE_CHANGE}. {FIX}")
    return second


def with_own_rows(noised: Example) -> Example:
    """Copy the rows, so that a change in place shows too."""
    video, audio = (replace(stream, rows=stream.rows.clone()) for stream in (noised.video, noised.audio))
    return noised._replace(video=video, audio=audio)
