"""H3's rectified flow. Time is `1 - sigma` and the target is `clean - noise`: both the reverse of diffusers' habit."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

__all__ = ["Noised", "add_noise", "shift_sigma"]


def shift_sigma(level: torch.Tensor, shift: float) -> torch.Tensor:
    """The inference schedule's sigma at a base noise level in [0, 1]."""
    return shift * level / (1 + (shift - 1) * level)


@dataclass(frozen=True)
class Noised:
    """The noised picture or sound of a training example, as float32 rows, with what they are trained toward."""

    rows: torch.Tensor
    target: torch.Tensor
    time: float
    name: str = "loss"  # of its error in the logs
    weight: float = 1.0  # of its error in the loss
    mask: torch.Tensor | None = None  # of each element in its error: (rows, channels), or what broadcasts to it
    guidance: float = 1.0  # the scale that the prediction is taken to have built in
    blank: torch.Tensor | None = None  # the blank prompt's prediction; None takes it to equal the prompted one
    blank_weight: float = 1.0  # of its difference from the prompted one: 1 / p where only a share p of samples has it
    row_times: torch.Tensor | None = None  # (rows,): a time for each row, in place of `time`
    is_final: bool = False  # `toward` then leaves the target as it is

    def toward(self, prediction: torch.Tensor) -> Noised:
        """Make a model's (1, rows, channels) prediction the target. That has the guidance built in already."""
        return self if self.is_final else replace(self, target=prediction[0].float(), guidance=1.0, blank=None)

    def clean(self, prediction: torch.Tensor) -> torch.Tensor:
        """Follow a (1, rows, channels) velocity to the clean rows that it points at: (rows, channels)."""
        time = self.time if self.row_times is None else self.row_times[-len(self.rows) :, None].to(self.rows.device)
        return self.rows + (1 - time) * prediction[0].to(self.rows.device)

    def residual(self, prediction: torch.Tensor) -> torch.Tensor:
        """Take the guidance out of a (1, rows, channels) prediction, and subtract the target: (rows, channels)."""
        prediction = prediction[0].float()
        if self.guidance != 1:
            blank = prediction.detach() if self.blank is None else self.blank[0].float()
            if self.blank_weight != 1:
                blank = prediction.detach().lerp(blank, self.blank_weight)
            prediction = (prediction + (self.guidance - 1) * blank) / self.guidance
        return prediction - self.target.to(prediction.device, non_blocking=True)

    def error(self, prediction: torch.Tensor) -> torch.Tensor:
        """The mean squared residual, under the mask."""
        squares = self.residual(prediction).square()
        if self.mask is None:
            return squares.mean()
        mask = self.mask.reshape(self.mask.shape[-2:]) if self.mask.shape[:-2].numel() == 1 else self.mask
        if mask.ndim != 2 or any(size not in (1, full) for size, full in zip(mask.shape, squares.shape, strict=True)):
            shapes = f"{tuple(self.mask.shape)}, but the stream is {tuple(squares.shape)}"
            raise ValueError(f"The mask of {self.name} has the shape {shapes}. Give that, or (rows, 1).")
        total = mask.sum() * (squares.numel() // mask.numel())
        total = total + (total == 0)  # a mask of zeros gives no loss
        return (squares * (mask / total).to(squares.device, non_blocking=True)).sum()


def add_noise(clean: torch.Tensor, sigma: torch.Tensor, generator: torch.Generator) -> Noised:
    """Noise clean rows. The noise is drawn on the host, so that a seed gives the same run on any device."""
    noise = torch.randn(clean.shape, generator=generator).to(clean.device)
    return Noised(rows=(1 - sigma) * clean + sigma * noise, target=clean - noise, time=float(1 - sigma))
