"""What a noised sample is trained toward. An objective changes its targets, before the pass with gradient."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, overload

import torch

from h3core.config.schema import convert, find_object, parsed, setting, to_plain, typed_options, under
from h3core.data.dataset import Sample
from h3core.data.scan.captions import BLANK
from h3core.errors import ConfigError
from h3core.files import derive_seed
from h3core.flow import Noised
from h3core.trainers.contract.needs import StepNeeds

Prediction = tuple[torch.Tensor, torch.Tensor]  # the video's and the audio's velocity, each (1, rows, channels)
ANCHOR_LOSS = "audio_anchor"


class NoisedSample(NamedTuple):
    """A sample with its two noised streams and their targets. `_replace` gives a changed copy."""

    sample: Sample
    video: Noised
    audio: Noised
    level: float  # the base noise level
    condition_rows: tuple[list[torch.Tensor], list[torch.Tensor]]  # video and audio


class Consult(Protocol):
    """What an objective is handed to predict without gradient: the trainer's `consult`."""

    @overload
    def __call__(
        self, noised: NoisedSample, *, blank: bool = False, base: bool = False, keyframes: bool = False
    ) -> Prediction: ...

    @overload
    def __call__(
        self, noised: NoisedSample, *, blank: bool = False, base: bool = False, keyframes: bool = False, wanted: bool
    ) -> Prediction | None: ...

    def __call__(
        self,
        noised: NoisedSample,
        *,
        blank: bool = False,
        base: bool = False,
        keyframes: bool = False,
        wanted: bool = True,
    ) -> Prediction | None: ...


#: Returns the sample with other targets or weights. Its attribute `needs`, a `StepNeeds`, says what it consults.
#: Its attribute `stage` says when it runs: "condition", "guidance" or, by default, "target".
Objective = Callable[[NoisedSample, Consult], NoisedSample]


def needs_of(objective: Objective) -> StepNeeds:
    """What an objective declares. One that declares nothing is taken to make one pass without gradient."""
    needs: StepNeeds = getattr(objective, "needs", StepNeeds(no_grad_passes=1))
    return needs


@dataclass(frozen=True)
class GuidanceLoss:
    """Keep H3's distilled guidance. It predicts `u + s (c - u)`, so only the unguided `c` should match the data.

    `scale` is `s`. `from_base` takes the blank prompt's `u` from the frozen base, and below the base noise level
    `min_level` that pass is saved. With a `share` below 1 only so many samples get the pass, and its correction is
    scaled up so that the expected gradient stays the same.
    """

    scale: float = setting(4.0, "The guidance to keep built in.", least=1)
    from_base: bool = False
    min_level: float = setting(0.0, "The lowest base noise level that gets the blank prompt's pass.", least=0, most=1)
    share: float = 1.0

    stage = "guidance"

    def __post_init__(self) -> None:
        if self.scale <= 0:
            raise ConfigError("scale", f"must be above 0, got {self.scale}.")
        if not 0 < self.share <= 1:
            raise ConfigError("share", f"must be above 0 and at most 1, got {self.share}.")

    @property
    def needs(self) -> StepNeeds:
        """The blank prompt's pass, on average."""
        return StepNeeds(no_grad_passes=self.share, blank=True, base=self.from_base)

    def __call__(self, noised: NoisedSample, consult: Consult) -> NoisedSample:
        differs = self.from_base or noised.sample.caption != BLANK
        is_drawn = random.Random(derive_seed(noised.sample.seed, "guidance")).random() < self.share
        wanted = differs and is_drawn and noised.level >= self.min_level
        video, audio = consult(noised, blank=True, base=self.from_base, wanted=wanted) or (None, None)
        return noised._replace(
            video=replace(noised.video, guidance=self.scale, blank=video, blank_weight=1 / self.share),
            audio=replace(noised.audio, guidance=self.scale, blank=audio, blank_weight=1 / self.share),
        )


@dataclass(frozen=True)
class BaseTarget:
    """Train toward the frozen base's prediction instead of the data's velocity, as prior preservation does."""

    stage = "target"
    needs = StepNeeds(no_grad_passes=1, base=True)

    def __call__(self, noised: NoisedSample, consult: Consult) -> NoisedSample:
        video, audio = consult(noised, base=True)
        return noised._replace(video=held_to(noised.video, video), audio=held_to(noised.audio, audio))


@dataclass(frozen=True)
class TeacherMatching:
    """Train toward the frozen base as it predicts when it is shown the clip's first and last frames.

    The student gets the text alone. So does the teacher above the base noise level `max_level`, and where the caption
    was dropped. Stills and sound alone have no keyframes, and keep their data as the target.
    """

    max_level: float = 0.75

    stage = "target"
    needs = StepNeeds(no_grad_passes=1, base=True, keyframes=True)

    def __post_init__(self) -> None:
        if not 0 < self.max_level <= 1:
            raise ConfigError("max_level", f"must be above 0 and at most 1, got {self.max_level}.")

    def __call__(self, noised: NoisedSample, consult: Consult) -> NoisedSample:
        has_keyframes = noised.sample.keyframed is not None
        shown = has_keyframes and noised.level <= self.max_level
        teacher = consult(noised, base=True, keyframes=shown, wanted=has_keyframes or noised.sample.caption == BLANK)
        if teacher is None:
            return noised
        video, audio = teacher
        is_anchored = noised.audio.name == ANCHOR_LOSS  # to the base that sees what the student sees
        return noised._replace(
            video=held_to(noised.video, video), audio=noised.audio if is_anchored else held_to(noised.audio, audio)
        )


@dataclass(frozen=True)
class AudioAnchor:
    """Where the sound has no loss, hold its prediction to the frozen base's."""

    weight: float = 1.0

    stage = "target"
    needs = StepNeeds(no_grad_passes=1, base=True)

    def __post_init__(self) -> None:
        if self.weight < 0:
            raise ConfigError("weight", f"must be at least 0, got {self.weight}.")

    def __call__(self, noised: NoisedSample, consult: Consult) -> NoisedSample:
        base = consult(noised, base=True, wanted=not noised.audio.weight)
        if base is None:
            return noised
        _, audio = base
        return noised._replace(audio=replace(held_to(noised.audio, audio), weight=self.weight, name=ANCHOR_LOSS))


def held_to(stream: Noised, prediction: torch.Tensor) -> Noised:
    """The stream with a (1, rows, channels) prediction as its target."""
    return replace(stream, target=prediction[0].float(), guidance=1.0, blank=None)


def preserved(noised: NoisedSample, base: Prediction, weight: float) -> NoisedSample:
    """Both streams of a preservation sample held to the base's prediction, also one that the trainer does not learn."""
    video, audio = base
    return noised._replace(
        video=replace(held_to(noised.video, video), weight=weight, name="preservation_video_loss"),
        audio=replace(held_to(noised.audio, audio), weight=weight, name="preservation_audio_loss"),
    )


NAMED: dict[str, Any] = {
    "guidance_loss": GuidanceLoss,
    "base_target": BaseTarget,
    "teacher_matching": TeacherMatching,
    "audio_anchor": AudioAnchor,
}


@dataclass(frozen=True)
class ObjectiveSpec:
    """One entry of a trainer's `objectives`: a name or an import path, with the options of its class."""

    type: str
    options: dict[str, Any]

    @classmethod
    def read(cls, value: Any) -> ObjectiveSpec:
        """From "audio_anchor" or {"type": "audio_anchor", "weight": 0.5}."""
        if isinstance(value, ObjectiveSpec):
            return value
        options = convert(dict, {"type": value} if isinstance(parsed(value), str) else value)
        with under("type"):
            if "type" not in options:
                raise ConfigError("", f"is required: {', '.join(NAMED)}, or package.module:Name.")
            name = convert(str, options.pop("type"))
            target = find_object(name, NAMED)
        if isinstance(target, type):
            options = typed_options(target, options)
        elif options:
            raise ConfigError(next(iter(options)), f"{name} takes no options. Make it a class to give it some.")
        spec = cls(name, options)
        if not callable(spec.create()):  # the constructor checks the values
            raise ConfigError(
                "type", f"{name} is no objective: it cannot be called with a noised sample and `consult`."
            )
        return spec

    @property
    def target(self) -> Any:
        """The class or function."""
        return find_object(self.type, NAMED)

    def create(self) -> Any:
        target = self.target
        return target(**typed_options(target, self.options)) if isinstance(target, type) else target

    def to_plain(self) -> dict[str, Any]:
        return {"type": self.type, **to_plain(self.options)}


def read_objectives(values: Any) -> list[ObjectiveSpec]:
    if not isinstance(values, list | tuple):
        raise ConfigError("", f"expected a list, got {values!r}. Put it in [brackets].")
    specs = []
    for index, value in enumerate(values):
        with under(index):
            specs.append(ObjectiveSpec.read(value))
    return specs
