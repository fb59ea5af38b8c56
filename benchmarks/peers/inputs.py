"""What every trainer is given: the same weights, LoRA, sample, noise and noise level."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu.weights import RandomSource
from benchmarks.step import Job
from h3core.files import derive_seed
from h3core.flow import shift_sigma
from h3core.geometry import Geometry
from h3core.packing import Text, audio_to_rows, video_to_rows

GEOMETRY = Geometry()
LEVEL = 0.4  # the base noise level
VIDEO_SHIFT, AUDIO_SHIFT = 12.0, 3.0
VIDEO_SIGMA, AUDIO_SIGMA = (float(shift_sigma(torch.tensor(LEVEL), shift)) for shift in (VIDEO_SHIFT, AUDIO_SHIFT))


def drawn(name: str, *shape: int) -> torch.Tensor:
    """Draw normal values that depend only on the name, so that each process gets the same."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(name)))


class Inputs:
    """One job's base weights, and its sample as float32 latents on the host."""

    def __init__(self, job: Job) -> None:
        self.job, self.source = job, RandomSource(job.model, job.device)
        (frames, height, width), ratio = job.clip, GEOMETRY.spatial_ratio
        video_shape = (GEOMETRY.video_channels, GEOMETRY.latent_frames(frames), height // ratio, width // ratio)
        self.video = drawn("video", *video_shape)
        self.audio = drawn("audio", 2, GEOMETRY.audio_channels, GEOMETRY.audio_latents(frames))
        self.text, self.blank = (
            Text(drawn(name, rows, self.source.text_dim), torch.ones(rows, dtype=torch.long))
            for name, rows in (("text", job.text_rows), ("blank", 1))
        )

    @property
    def rows(self) -> int:
        return len(self.text.tags) + sum(map(len, as_rows(self.video, self.audio)))

    @contextmanager
    def same_noise(self) -> Iterator[None]:
        """Open a scope in which a draw of the video's or the audio's shape, as latents or as rows, gives our noise."""
        latents = drawn("video noise", *self.video.shape), drawn("audio noise", *self.audio.shape)
        by_shape = {noise.squeeze().shape: noise for noise in (*latents, *as_rows(*latents))}

        def draw(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
            values = original(*args, **kwargs)
            noise = by_shape.get(values.squeeze().shape)
            return values if noise is None else values.copy_(noise.view_as(values))

        with mock.patch.multiple(torch, randn=partial(draw, torch.randn), randn_like=partial(draw, torch.randn_like)):
            yield


def as_rows(video: torch.Tensor, audio: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return video_to_rows(video, GEOMETRY.patch_size), audio_to_rows(audio)
