"""H3's rectified flow. Time is `1 - sigma` and the target is `clean - noise`: both the reverse of diffusers' habit."""

from __future__ import annotations

from dataclasses import dataclass

import torch

__all__ = ["Noised", "add_noise", "shift_sigma"]


def shift_sigma(level: torch.Tensor, shift: float) -> torch.Tensor:
    """The inference schedule's sigma at a base noise level in [0, 1]."""
    return shift * level / (1 + (shift - 1) * level)


@dataclass(frozen=True)
class Noised:
    """One stream of a training sample, as float32 rows."""

    rows: torch.Tensor
    target: torch.Tensor
    time: float

    def error(self, prediction: torch.Tensor) -> torch.Tensor:
        """The mean squared error of a (1, rows, channels) prediction."""
        target = self.target.to(prediction.device, non_blocking=True)
        return torch.nn.functional.mse_loss(prediction[0].float(), target)


def add_noise(clean: torch.Tensor, sigma: torch.Tensor, generator: torch.Generator) -> Noised:
    """Noise is drawn on the host, so that a seed gives the same run on any device."""
    noise = torch.randn(clean.shape, generator=generator).to(clean.device)
    return Noised(rows=(1 - sigma) * clean + sigma * noise, target=clean - noise, time=float(1 - sigma))
