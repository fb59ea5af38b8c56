"""What a noised sample is trained toward. Each part changes its targets, before the pass with gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch

from h3core.data.dataset import Sample
from h3core.data.scan.captions import BLANK
from h3core.flow import Noised

Prediction = tuple[torch.Tensor, torch.Tensor]  # the video's and the audio's velocity, each (1, rows, channels)


class NoisedSample(NamedTuple):
    sample: Sample
    video: Noised
    audio: Noised
    level: float  # the base noise level
    condition_rows: tuple[list[torch.Tensor], list[torch.Tensor]]  # video and audio


class Consult(Protocol):
    """A prediction without gradient; None unless `wanted`."""

    def __call__(
        self, noised: NoisedSample, *, blank: bool = False, base: bool = False, wanted: bool = True
    ) -> Prediction | None: ...


Objective = Callable[[NoisedSample, Consult], NoisedSample]


@dataclass(frozen=True)
class GuidanceLoss:
    """H3 predicts `u + s (c - u)`, with its guidance built in. Only the unguided `c` should match the data."""

    scale: float
    from_base: bool = False
    min_level: float = 0.0

    def __call__(self, noised: NoisedSample, consult: Consult) -> NoisedSample:
        differs = self.from_base or noised.sample.caption != BLANK
        blank = consult(noised, blank=True, base=self.from_base, wanted=differs and noised.level >= self.min_level)
        video, audio = blank or (None, None)
        return noised._replace(
            video=replace(noised.video, guidance=self.scale, blank=video),
            audio=replace(noised.audio, guidance=self.scale, blank=audio),
        )


@dataclass(frozen=True)
class BaseTarget:
    """Prior preservation against the frozen base's prediction, in place of the data's velocity."""

    def __call__(self, noised: NoisedSample, consult: Consult) -> NoisedSample:
        base = consult(noised, base=True)
        assert base
        return noised._replace(video=held_to(noised.video, base[0]), audio=held_to(noised.audio, base[1]))


@dataclass(frozen=True)
class AudioAnchor:
    """Where the sound has no loss, hold its prediction to the frozen base's."""

    weight: float

    def __call__(self, noised: NoisedSample, consult: Consult) -> NoisedSample:
        if (base := consult(noised, base=True, wanted=not noised.audio.weight)) is None:
            return noised
        return noised._replace(audio=replace(held_to(noised.audio, base[1]), weight=self.weight, name="audio_anchor"))


def held_to(stream: Noised, prediction: torch.Tensor) -> Noised:
    return replace(stream, target=prediction[0].float(), guidance=1.0, blank=None)
