"""The two VAEs as encoders. Each gives what the stock pipeline gives for the same input."""

from __future__ import annotations

import numpy as np
import torch
from diffusers.modular_pipelines.minimax_h3.encoders import encode_vae_condition

from h3core.weights.components import load_audio_vae, load_vae
from h3core.weights.pretrained import Pretrained

PIXEL_MEAN = (0.485, 0.456, 0.406)  # ImageNet's
PIXEL_STD = (0.229, 0.224, 0.225)

Tensors = dict[str, torch.Tensor]


class VideoEncoder:
    def __init__(self, model: Pretrained, device: torch.device) -> None:
        self.vae, self.device = load_vae(model), device
        self.vae.decoder = None  # most of the weights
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
