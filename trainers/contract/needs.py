"""What a step needs, as a trainer or an objective declares it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StepNeeds:
    """What one `forward_step` call, or one objective within it, asks of the run.

    The planner sizes the step by it, and the run prepares the blank prompt and the frozen base only if asked.

    Attributes:
        gradient_passes: transformer passes with gradient whose activations are held together until the backward pass.
        no_grad_passes: passes without gradient, on average. They cost time, and no further memory.
        blank: whether samples must come with the blank prompt's embedding.
        base: whether the frozen base is consulted. A full fine-tune then holds a copy of its weights.
        keyframes: whether clips must come `keyframed`, for `consult(keyframes=True)`.
        extra_gib: further device memory, such as a teacher's. The trainer's own parameters are counted already.
    """

    gradient_passes: int = 0
    no_grad_passes: float = 0
    blank: bool = False
    base: bool = False
    keyframes: bool = False
    extra_gib: float = 0.0

    def __post_init__(self) -> None:
        if min(self.gradient_passes, self.no_grad_passes, self.extra_gib) < 0:
            raise ValueError(f"{self} has a negative amount.")

    def __add__(self, other: StepNeeds) -> StepNeeds:
        return StepNeeds(
            gradient_passes=self.gradient_passes + other.gradient_passes,
            no_grad_passes=self.no_grad_passes + other.no_grad_passes,
            blank=self.blank or other.blank,
            base=self.base or other.base,
            keyframes=self.keyframes or other.keyframes,
            extra_gib=self.extra_gib + other.extra_gib,
        )
