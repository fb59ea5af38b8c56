"""Give the model a part of its target clean, as ComfyUI does under a mask. In every mask, 1 is generated."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch.nn.functional import interpolate

from h3core.flow import Noised
from h3core.geometry import Geometry
from h3core.packing import CONDITION_TIME, audio_to_rows, video_to_rows
from h3core.sequence import Example

MASK_STEPS = 256  # a row's mask is rounded up to a multiple of one over this


@dataclass(frozen=True)
class Given:
    """A clip's clean latents, and masks that say what is generated (1) and what is given (0).

    Attributes:
        video: (channels, frames, height, width), as large as the target. Generated parts may have any values.
        audio: (2, channels, latents), likewise.
        video_mask: (frames, height, width), of any size. None generates the whole picture.
        audio_mask: (2, latents), of any length. None generates the whole sound.
    """

    video: torch.Tensor
    audio: torch.Tensor
    video_mask: torch.Tensor | None = None
    audio_mask: torch.Tensor | None = None

    def latent_masks(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Resize the masks to the latents: (frames, height, width) and (2, latents)."""
        return resized(self.video_mask, self.video.shape[1:]), resized(self.audio_mask, self.audio.shape[::2])


def resized(mask: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor:
    if mask is None:
        return torch.ones(shape)
    return interpolate(mask.float()[None, None], shape, mode="trilinear" if len(shape) == 3 else "bilinear")[0, 0]


def between_frames(video: torch.Tensor, audio: torch.Tensor, start: int, stop: int, geometry: Geometry) -> Given:
    """Give the picture and the sound from the frame `start`, a multiple of 17, up to `stop`, which is 17n + 5."""
    video_mask, audio_mask = torch.ones(video.shape[1:]), torch.ones(audio.shape[::2])
    video_mask[start // geometry.frames_per_chunk * geometry.latents_per_chunk : geometry.latent_frames(stop)] = 0
    audio_mask[:, geometry.audio_latents(start) : geometry.audio_latents(stop)] = 0
    return Given(video, audio, video_mask, audio_mask)


@dataclass(frozen=True)
class GivenStream:
    """One stream of a `Given`, as rows."""

    clean: torch.Tensor  # (rows, channels)
    cell_mask: torch.Tensor  # (rows, channels)
    time: float  # of rows that are wholly given

    @classmethod
    def both(cls, given: Given, patch_size: tuple[int, int, int], device: torch.device) -> list[GivenStream]:
        """The video's and the audio's."""
        video_mask, audio_mask = given.latent_masks()
        video = (video_to_rows(part, patch_size) for part in (given.video, video_mask.expand_as(given.video)))
        audio = (audio_to_rows(part) for part in (given.audio, audio_mask[:, None].expand_as(given.audio)))
        return [
            cls(clean.to(device), mask.to(device), time)
            for (clean, mask), time in ((video, CONDITION_TIME), (audio, 1))
        ]

    @property
    def mask(self) -> torch.Tensor:
        """(rows, 1). A row is generated as far as any of its cells is."""
        return (self.cell_mask.amax(dim=1, keepdim=True) * MASK_STEPS).ceil() / MASK_STEPS

    def show(self, stream: Noised, noise: torch.Tensor) -> Noised:
        """Mix the given values into a noised stream, give its rows their times, and take them out of its loss."""
        mask = self.mask
        if (mask == 1).all():
            return stream
        given = self.time * self.clean + (1 - self.time) * noise
        times = (1 - mask[:, 0] * (1 - stream.time)).clamp(max=max(stream.time, self.time))
        times = torch.where(mask[:, 0] == 1, stream.time, times)
        weights = mask if stream.mask is None else stream.mask * mask
        shown = replace(stream, rows=mask * stream.rows + (1 - mask) * given, row_times=times, mask=weights)
        return shown if mask.any() else replace(shown, weight=0.0, is_final=True)

    def velocity(self, stream: Noised, shown: Noised, prediction: torch.Tensor) -> torch.Tensor:
        """Turn the prediction for what was `shown` into the velocity of `stream`, which ends at the given values."""
        sigma = 1 - stream.time
        clean = self.clean.lerp(shown.rows + self.mask * sigma * prediction, self.cell_mask)
        return (clean - stream.rows) / sigma


def with_given(example: Example, given: Given, patch_size: tuple[int, int, int]) -> Example:
    """Give a training example the parts that the masks say. Those get no loss."""
    streams, parts = (example.video, example.audio), GivenStream.both(given, patch_size, example.video.rows.device)
    video, audio = (part.show(own, part.clean - own.target) for part, own in zip(parts, streams, strict=True))
    return example._replace(video=video, audio=audio)
