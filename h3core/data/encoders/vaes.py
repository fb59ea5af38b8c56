"""The two VAEs as encoders. Each gives what the stock pipeline gives for the same input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.modular_pipelines.minimax_h3.encoders import encode_vae_condition

from h3core.reporting.console import progress
from h3core.weights import components
from h3core.weights.pretrained import Pretrained

PIXEL_MEAN = (0.485, 0.456, 0.406)  # ImageNet's
PIXEL_STD = (0.229, 0.224, 0.225)

Tensors = dict[str, torch.Tensor]


def load_vae(
    model: Pretrained, dtype: torch.dtype = torch.float32, *, decoder: bool = True, device: torch.device | None = None
) -> Any:
    """The video VAE, loaded under a progress bar."""
    return components.load_vae(model, dtype, partial(tracked, "Loading the video VAE"), decoder=decoder, device=device)


def load_audio_vae(model: Pretrained, *, device: torch.device | None = None) -> Any:
    """The audio VAE, loaded under a progress bar."""
    return components.load_audio_vae(model, partial(tracked, "Loading the audio VAE"), device=device)


def tracked(title: str, names: Sequence[str]) -> Iterator[str]:
    with progress(title, len(names), transient=True) as bar:
        for name in names:
            yield name
            bar.update()


class VideoEncoder:
    def __init__(self, model: Pretrained, device: torch.device) -> None:
        self.vae, self.device = load_vae(model, decoder=False), device  # the decoder is most of the weights
        self.vae.to(device)

    def __call__(self, frames: np.ndarray, seed: int) -> list[Tensors]:
        """uint8 (frames, height, width, 3) -> a normalised posterior sample (channels, frames, height, width)"""
        pixels = torch.from_numpy(frames).to(self.device).permute(3, 0, 1, 2)[None]
        return [{"latents": encode_vae_condition(self.vae, pixels, PIXEL_MEAN, PIXEL_STD, seed)[0]}]


class AudioEncoder:
    def __init__(self, model: Pretrained, device: torch.device) -> None:
        self.vae, self.device = load_audio_vae(model).to(device), device

    def __call__(self, sound: np.ndarray) -> list[Tensors]:
        """(2, samples) -> the normalised posterior mode (2, channels, latents). The VAE is mono."""
        mode = self.vae.encode(torch.from_numpy(sound).to(self.device)[:, None]).latent_dist.mode().float().cpu()
        mean, std = (torch.tensor(self.vae.config[name])[:, None] for name in ("latents_mean", "latents_std"))
        return [{"latents": (mode - mean) / std}]
