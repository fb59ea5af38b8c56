"""Noise a sample at the levels of a trainer's `noise:` section."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import torch

from h3core.config.schema import setting
from h3core.data.dataset import Sample
from h3core.errors import ConfigError
from h3core.flow import add_noise, shift_sigma
from h3core.packing import audio_to_rows, condition_rows, video_to_rows
from h3core.sequence import Example
from h3core.trainers.shared import SharedModules


@dataclass(kw_only=True)
class NoiseConfig:
    distribution: Literal["uniform", "logit_normal"] = setting(
        "uniform", "How the base noise level is drawn, before the shifts."
    )
    logit_mean: float = setting(0.0, "The mean of logit_normal.", least=-10, most=10)
    logit_std: float = setting(1.0, "The standard deviation of logit_normal.", above=0)
    range: tuple[float, float] = setting((0.0, 1.0), "The lowest and highest base level; 1 is noise.", least=0, most=1)
    video_shift: float | None = setting(
        None, "The shift of the video's noise level. Default: the scheduler's, 12 for H3.", above=0
    )
    audio_shift: float | None = setting(
        None, "The shift of the audio's noise level. Default: its scheduler's, 3 for H3.", above=0
    )

    def __post_init__(self) -> None:
        if self.range[0] > self.range[1]:
            raise ConfigError("range", f"expected [lowest, highest], got {list(self.range)}.")
        if self.distribution == "uniform" and (self.logit_mean, self.logit_std) != (0, 1):
            raise ConfigError("distribution", "is uniform, so logit_mean and logit_std have no effect.")

    def level(self, draw: torch.Tensor) -> torch.Tensor:
        """The base noise level at the quantile `draw` of the distribution, cut to the range."""
        low, high = self.range
        if self.distribution == "uniform":
            return low + draw * (high - low)
        ends = torch.special.ndtr((torch.tensor(self.range).double().logit() - self.logit_mean) / self.logit_std)
        normal = torch.special.ndtri(ends[0] + draw * (ends[1] - ends[0]))
        level: torch.Tensor = (self.logit_mean + self.logit_std * normal).sigmoid().clamp(low, high).float()
        return level


def noise_sample(
    sample: Sample, shared: SharedModules, noise: NoiseConfig, level: float | None = None, audio_weight: float = 1.0
) -> Example:
    """Noise both streams from one base level, drawn unless given, as one inference step has them."""
    generator, patch_size = torch.Generator().manual_seed(sample.seed), shared.geometry.patch_size
    drawn = noise.level(torch.rand((), generator=generator))  # in any case, so that the noise is the same
    base = drawn if level is None else torch.tensor(level)
    video_sigma = shift_sigma(base, noise.video_shift or shared.scheduler.shift)
    audio_sigma = shift_sigma(base, noise.audio_shift or shared.audio_scheduler.shift)
    video = add_noise(video_to_rows(sample.video, patch_size), video_sigma, generator)
    audio = add_noise(audio_to_rows(sample.audio), audio_sigma, generator)
    mask = None if sample.mask is None else video_to_rows(sample.mask.expand_as(sample.video), patch_size)
    return Example(
        sample,
        replace(video, name="video_loss", weight=1.0 if sample.has_video else 0.0, mask=mask),
        replace(audio, name="audio_loss", weight=audio_weight if sample.has_audio else 0.0),
        float(base),
        condition_rows(sample.conditions, patch_size, generator),
    )
