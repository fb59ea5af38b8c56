"""The noise levels that a sample passes through, and the kind of step between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

StepKind = Literal["euler", "renoise"]


def problem_with_levels(levels: Sequence[float]) -> str | None:
    """Say what is wrong with a list of base noise levels, if anything."""
    if len(levels) == 0 or levels[0] != 1:
        return "must start at 1, which is pure noise, as in [1, 0.75, 0.5, 0.25]."
    if levels[-1] == 0:
        return "must not end with 0, because no pass is made there. Leave the 0 out."
    if not all(higher > lower for higher, lower in itertools.pairwise([*levels, 0])):
        return f"must fall from each level to the next and stay above 0, got {list(levels)}."
    return None


@dataclass(frozen=True)
class Schedule:
    """The noise levels of one sample, and how it moves between them. None leaves a choice to the schedulers."""

    num_inference_steps: int | None
    video_shift: float | None = None
    audio_shift: float | None = None
    levels: Sequence[float] | None = None
    step_kind: StepKind | None = None

    def __post_init__(self) -> None:
        if self.levels is None and self.num_inference_steps is None:
            raise ValueError("Give `num_inference_steps` or `levels`.")
        if self.levels is not None:
            if problem := problem_with_levels(self.levels):
                raise ValueError(f"`levels` {problem}")
            if self.num_inference_steps not in (None, steps := len(self.levels) + 1):
                raise ValueError(f"With these `levels`, `num_inference_steps` must be {steps} or be left out.")
        if not all(shift is None or 0 < shift < math.inf for shift in (self.video_shift, self.audio_shift)):
            raise ValueError("`video_shift` and `audio_shift` must be finite and above 0.")
        if self.step_kind not in (None, *get_args(StepKind)):
            raise ValueError(f"`step_kind` must be 'euler' or 'renoise', got {self.step_kind!r}.")

    def schedulers(self, usual: tuple[Any, Any]) -> tuple[Any, Any]:
        """Return the video's and the audio's scheduler. The usual ones stay as they are, since training reads them."""
        if all(choice is None for choice in (self.video_shift, self.audio_shift, self.levels, self.step_kind)):
            return usual
        options: dict[str, Any] = {"shift_provided_sigmas": True}
        if self.step_kind:
            options |= {"stochastic_sampling": self.step_kind == "renoise", "euler_update_form": "blend"}
        video, audio = (
            type(own).from_config(own.config, shift=shift or own.shift, **options)
            for own, shift in zip(usual, (self.video_shift, self.audio_shift), strict=True)
        )
        return video, audio
