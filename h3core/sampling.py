"""Sample through the stock pipeline's blocks, from cached prompts, at any length and with true guidance."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import MiniMaxH3ModularPipeline
from diffusers.modular_pipelines import InputParam, SequentialPipelineBlocks
from diffusers.modular_pipelines.minimax_h3 import before_denoise, decoders, denoise

from h3core.geometry import Geometry
from h3core.media.clip import Clip
from h3core.packing import Text, arrange, pack

__all__ = ["Latents", "Sampler", "decode_latents"]

MIN_DECODABLE_FRAMES = 7  # latent frames


@dataclass(frozen=True)
class Latents:
    video: torch.Tensor  # (channels, frames, height, width)
    audio: torch.Tensor  # (2, channels, latents)


class AnyLengthPipeline(MiniMaxH3ModularPipeline):
    """The stock pipeline takes 5 to 15 seconds only, and asks the VAEs for dimensions that a config already gives."""

    geometry = Geometry()
    min_duration = 0.0
    max_duration = math.inf
    vae_spatial_compression_ratio = property(lambda self: self.geometry.spatial_ratio)
    vae_latent_channels = property(lambda self: self.geometry.video_channels)
    vae_frames_per_chunk = property(lambda self: self.geometry.frames_per_chunk)
    vae_latents_per_chunk = property(lambda self: self.geometry.latents_per_chunk)
    audio_latent_channels = property(lambda self: self.geometry.audio_channels)


class LayoutStep(before_denoise.MiniMaxH3PrepareLayoutStep):
    """Also lays out a still, which the stock step would round up to five frames."""

    def __call__(self, components: Any, state: Any) -> Any:
        is_still = state.get("num_frames") == 1
        if is_still:
            state.set("num_frames", components.vae_latents_per_chunk)
        components, state = super().__call__(components, state)
        if is_still:
            shape, audio = (
                (1, state.get("latent_height"), state.get("latent_width")),
                components.geometry.audio_latents(1),
            )
            for name, value in (("num_frames", 1), ("num_latent_frames", 1), ("num_audio_latents", audio)):
                state.set(name, value)
            for name, tensor in arrange(state.get("text_token_tags"), shape, audio, components.patch_size).items():
                state.set(name, tensor.to(components.device), "denoiser_input_fields")
        return components, state


class GuidedDenoiser(denoise.MiniMaxH3LoopDenoiser):
    """Above a scale of 1, a second pass with the blank prompt. It has its own layout: text shifts every position."""

    @property
    def inputs(self) -> list[InputParam]:
        names = ("blank", "guidance_scale", "audio_timesteps", "num_latent_frames", "latent_height", "latent_width")
        return [*super().inputs, *(InputParam(name) for name in names)]

    def __call__(self, components: Any, block_state: Any, i: int, t: torch.Tensor) -> Any:
        components, state = super().__call__(components, block_state, i, t)
        if state.guidance_scale != 1:
            inputs = pack(
                state.blank,
                state.latents,
                state.audio_latents,
                latent_shape=(state.num_latent_frames, state.latent_height, state.latent_width),
                patch_size=components.patch_size,
                video_time=float(t),
                audio_time=float(state.audio_timesteps[i]),
                device=state.latents.device,
            )
            video, audio = components.transformer(**inputs, return_dict=False)
            state.noise_pred = video.lerp(state.noise_pred, state.guidance_scale)
            state.audio_noise_pred = audio.lerp(state.audio_noise_pred, state.guidance_scale)
        return components, state


class GuidedLoop(denoise.MiniMaxH3DenoiseLoopWrapper):
    block_classes = (GuidedDenoiser, denoise.MiniMaxH3LoopSchedulerStep)
    block_names = ("denoiser", "update")


def assemble(geometry: Geometry, steps: list[type], **components: Any) -> Any:
    pipeline = AnyLengthPipeline(
        blocks=SequentialPipelineBlocks.from_blocks_dict({step.__name__: step() for step in steps})
    )
    pipeline.geometry = geometry
    pipeline.update_components(**components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class Sampler:
    """`denoise` needs only the transformer; `decode` is given, so that the VAEs load when they are first needed."""

    def __init__(
        self,
        transformer: Any,
        scheduler: Any,
        audio_scheduler: Any,
        geometry: Geometry,
        decode: Callable[[Latents], Clip],
    ) -> None:
        steps = [LayoutStep, before_denoise.MiniMaxH3PrepareLatentsStep, before_denoise.MiniMaxH3SetTimestepsStep]
        steps += [GuidedLoop, decoders.MiniMaxH3AfterDenoiseStep]
        self.pipeline = assemble(
            geometry, steps, transformer=transformer, scheduler=scheduler, audio_scheduler=audio_scheduler
        )
        self.decode = decode

    def denoise(
        self,
        text: Text,
        *,
        seed: int,
        height: int,
        width: int,
        num_frames: int,
        num_inference_steps: int,
        guidance_scale: float = 1.0,
        blank: Text | None = None,
    ) -> Latents:
        state = self.pipeline(
            prompt_embeds=text.embeds[None].to(self.pipeline.device),
            text_token_tags=text.tags,
            generator=torch.Generator().manual_seed(seed),
            height=height,
            width=width,
            num_frames=num_frames,
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            blank=blank,
        )
        return Latents(state.get("latents")[0].cpu(), state.get("audio_latents").cpu())


def decode_latents(latents: Latents, vae: Any, audio_vae: Any, geometry: Geometry) -> Clip:
    """On the VAEs' device."""
    count = latents.video.shape[1]
    padded = latents.video[:, torch.arange(max(count, MIN_DECODABLE_FRAMES)).clamp(max=count - 1)]
    steps: list[type] = [decoders.MiniMaxH3VideoDecodeStep, decoders.MiniMaxH3AudioDecodeStep]
    pipeline = assemble(geometry, steps, vae=vae, audio_vae=audio_vae)
    state = pipeline(latents=padded[None].to(vae.device), audio_latents=latents.audio.to(vae.device), output_type="pt")
    frames = state.get("videos")[0, : geometry.frames_of(count)].mul_(255).round_().byte()  # (frames, 3, height, width)
    return Clip(frames.permute(0, 2, 3, 1).cpu().numpy(), state.get("audio")[0].cpu().numpy(), geometry.sample_rate)
