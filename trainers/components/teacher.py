"""Teacher matching: learn from a base model that is shown more than the student is."""

from __future__ import annotations

from dataclasses import dataclass

from h3core.errors import ConfigError
from h3core.trainers.components import BLANK, Component, Consult, Example, StepNeeds
from h3core.trainers.components.guidance import GuidanceLoss


@dataclass(frozen=True)
class TeacherMatching(Component):
    """Train toward the frozen base as it predicts when it is shown the clip's first and last frames.

    The student gets the text alone. So does the teacher above the base noise level `max_level`, and where the caption
    was dropped. Stills and sound alone have no keyframes, and keep their data as the target.
    """

    max_level: float = 0.75

    replaces = (GuidanceLoss,)  # the teacher's predictions have the guidance built in
    needs = StepNeeds(no_grad_passes=1, base=True, keyframes=True)

    def __post_init__(self) -> None:
        if not 0 < self.max_level <= 1:
            raise ConfigError("max_level", f"must be above 0 and at most 1, got {self.max_level}.")

    def __call__(self, noised: Example, consult: Consult) -> Example:
        has_keyframes = noised.sample.unshown is not None
        shown = has_keyframes and noised.level <= self.max_level
        teacher = consult(noised, base=True, keyframes=shown, wanted=has_keyframes or noised.sample.caption == BLANK)
        if teacher is None:
            return noised
        return noised._replace(video=noised.video.toward(teacher[0]), audio=noised.audio.toward(teacher[1]))
