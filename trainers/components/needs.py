"""What a step needs, as a trainer or a component declares it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from h3core.data.conditions import Prompt, Source
from h3core.packing import Kind
from h3core.sampling import Latents
from h3core.sequence import Example


class BaseClip(NamedTuple):
    """A clip for the base model to generate before training. It is generated once, and kept in the cache."""

    prompt: str
    num_frames: int
    height: int
    width: int
    num_inference_steps: int
    references: tuple[Source, ...] = ()  # the `conditions` of one of the dataset's items
    stores_steps: bool = False  # `start` then gets it as a `StoredSampling`

    @property
    def shape(self) -> tuple[int, int, int]:
        """Its frames, height and width."""
        return self.num_frames, self.height, self.width

    @property
    def passes(self) -> int:
        """The forward passes that generating it takes. Every second stored step also has the blank prompt's."""
        steps = self.num_inference_steps - 1
        return steps + self.stores_steps * -(-steps // 2)


@dataclass(frozen=True)
class StoredSampling(Latents):
    """A generated clip with the steps that led to it, as examples whose targets are the base's predictions.

    Attributes:
        steps: each step, with the prediction for the clip's prompt.
        blank_steps: every second step, with the prediction for the blank prompt.
    """

    steps: Sequence[Example]
    blank_steps: Sequence[Example]


@dataclass(frozen=True, kw_only=True)
class StepNeeds:
    """What one `forward_step` call, or one component within it, asks of the run.

    The planner sizes the step by it, and the run prepares only what is asked for. Add two to combine them.

    Attributes:
        gradient_passes: transformer passes with gradient whose activations are kept together until the backward pass.
        no_grad_passes: passes without gradient, on average. They cost time, and no further memory.
        blank: whether samples must come with the blank prompt's embedding.
        base: whether the frozen base predicts. A full fine-tune then keeps a copy of its weights.
        keyframes: whether each clip's first and last frames are encoded, for `consult(keyframes=True)`.
        decodes: whether the step decodes latents of its sample's size, as for a reward. The VAEs then need room.
        extra_gib: further device memory, such as a teacher's. The trainer's own parameters are counted already.
        prompts: texts to encode for training, which `shared_modules.text` then has. A `Prompt` has references too.
        conditions: the kinds of the most conditions that a pass is shown. It sizes a plan made before any data is read.
        guide_frames: the frames of the longest guide. It sizes that plan too.
        clips: for the base to generate. Only a component can ask for them, and its `start` gets them.
        swapped_share: the share of the samples that the `swap` of a component of the stage "sample" replaces.
    """

    gradient_passes: int = 0
    no_grad_passes: float = 0
    blank: bool = False
    base: bool = False
    keyframes: bool = False
    decodes: bool = False
    extra_gib: float = 0.0
    prompts: tuple[str | Prompt, ...] = ()
    conditions: tuple[Kind, ...] = ()
    guide_frames: int = 0
    clips: tuple[BaseClip, ...] = ()
    swapped_share: float = 0.0

    def __post_init__(self) -> None:
        if min(self.gradient_passes, self.no_grad_passes, self.extra_gib, self.swapped_share) < 0:
            raise ValueError(f"{self} has a negative amount.")

    def all_prompts(self) -> list[Prompt]:
        """List `prompts`, each as a `Prompt`."""
        return [Prompt(prompt) if isinstance(prompt, str) else prompt for prompt in self.prompts]

    def __add__(self, other: StepNeeds) -> StepNeeds:
        total = {name: value + getattr(other, name) for name, value in vars(self).items()}
        total.update((name, bool(total[name])) for name in ("blank", "base", "keyframes", "decodes"))
        return StepNeeds(**total)
