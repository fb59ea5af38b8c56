"""What the VAEs cost, by their dimensions. Their tiled code is not traced, so these are estimates."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import diffusers
import torch
from torch.utils.flop_counter import FlopCounterMode

from h3core.engine.planning.costs.fake import RememberedShapes
from h3core.engine.planning.demand import total
from h3core.engine.planning.sizes import SampleSize, Shape
from h3core.weights.pretrained import Pretrained

DECODING_COPIES = 4  # of the float32 video, at once, in the stock decoding step
LEAST_DECODED_FRAMES = 22  # the VAE decodes no fewer
TILE_OVERLAP = 2  # about how often each pixel is computed


@dataclass(frozen=True)
class VaeCosts:
    weight_bytes: int  # of both VAEs; only the video decoder leaves float32
    encoding_flops_a_pixel: float
    decoding_flops_a_pixel: float


def vae_costs(model: Pretrained, dtype: torch.dtype) -> VaeCosts:
    geometry = model.geometry
    with torch.device("meta"), RememberedShapes(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        video = diffusers.AutoencoderKLMiniMaxH3.from_config(model.config("vae") or {})
        audio = diffusers.AutoencoderKLMiniMaxH3Audio.from_config(model.config("audio_vae") or {})
        pixels = torch.empty(1, 3, geometry.frames_per_chunk, 4 * geometry.spatial_ratio, 4 * geometry.spatial_ratio)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        video.encoder(pixels)
    video.decoder.to(dtype)
    # The decoder is a transformer over the latents.
    pixels_a_latent = geometry.spatial_ratio**2 * geometry.frames_per_chunk / geometry.latents_per_chunk
    return VaeCosts(
        total(video.parameters()) + total(audio.parameters()),
        counter.get_total_flops() / pixels[0, 0].numel(),
        2 * sum(weight.numel() for weight in video.decoder.parameters()) / pixels_a_latent,
    )


def decoded_pixels(size: SampleSize) -> int:
    frames, height, width = size.shape
    return max(frames, LEAST_DECODED_FRAMES) * height * width


def decoding_bytes(costs: VaeCosts, size: SampleSize) -> int:
    return costs.weight_bytes + DECODING_COPIES * 3 * 4 * decoded_pixels(size)


def decoding_flops(costs: VaeCosts, size: SampleSize) -> float:
    return TILE_OVERLAP * costs.decoding_flops_a_pixel * decoded_pixels(size)


def encoding_flops(costs: VaeCosts, shape: Shape) -> float:
    frames, height, width = shape
    return TILE_OVERLAP * costs.encoding_flops_a_pixel * frames * height * width
