"""The `noise:` section of a trainer: which noise levels it trains on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from h3core.config.schema import setting
from h3core.errors import ConfigError


@dataclass(kw_only=True)
class NoiseConfig:
    distribution: Literal["uniform", "logit_normal"] = setting("uniform", "Of the base level, before the shifts.")
    logit_mean: float = setting(0.0, "For logit_normal.", least=-10, most=10)
    logit_std: float = setting(1.0, "For logit_normal.", above=0)
    range: tuple[float, float] = setting((0.0, 1.0), "The lowest and highest base level; 1 is noise.", least=0, most=1)
    video_shift: float | None = setting(None, "Default: the scheduler's, 12 for H3.", above=0)
    audio_shift: float | None = setting(None, "Default: the audio scheduler's, 3 for H3.", above=0)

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
