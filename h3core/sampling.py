"""Sample through the stock pipeline's blocks, from cached prompts, at any length and with true guidance."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.modular_pipelines import InputParam
from diffusers.modular_pipelines.minimax_h3 import before_denoise, decoders, denoise

from h3core.blocks import assemble
from h3core.geometry import Geometry
from h3core.media.clip import Clip
from h3core.packing import (
    Condition,
    Text,
    arrange,
    audio_to_rows,
    condition_rows,
    pack,
    rows_to_audio,
    rows_to_video,
    video_to_rows,
)

__all__ = ["Latents", "Sampler", "decode_latents"]

MIN_DECODABLE_FRAMES = 7  # latent frames


@dataclass(frozen=True)
class Latents:
    video: torch.Tensor  # (channels, frames, height, width)
    audio: torch.Tensor  # (2, channels, latents)


class LayoutStep(before_denoise.MiniMaxH3PrepareLayoutStep):
    """Lays out any task, and also a still, which the stock step would round up to five frames."""

    @property
    def inputs(self) -> list[InputParam]:
        return [*super().inputs, InputParam("conditions")]

    def __call__(self, components: Any, state: Any) -> Any:
        geometry, frames = components.geometry, state.get("num_frames")
        shape = (geometry.latent_frames(frames), *(state.get(s) // geometry.spatial_ratio for s in ("height", "width")))
        audio = geometry.audio_latents(frames)
        tags, conditions = state.get("text_token_tags"), state.get("conditions")
        tensors, *given = arrange(tags, shape, audio, geometry.patch_size, conditions)
        for name, tensor in tensors.items():
            state.set(name, tensor.to(components.device), "denoiser_input_fields")
        names = ["num_latent_frames", "latent_height", "latent_width", "num_audio_latents"]
        names += ["num_condition_video_rows", "num_condition_audio_rows"]
        for name, value in zip(names, (*shape, audio, *given), strict=True):
            state.set(name, value)
        return components, state


class TimestepsStep(before_denoise.MiniMaxH3SetTimestepsStep):
    """Keeps the last steps only, for latents that an inversion has taken part of the way to noise."""

    @property
    def inputs(self) -> list[InputParam]:
        return [*super().inputs, InputParam("strength")]

    def __call__(self, components: Any, state: Any) -> Any:
        components, state = super().__call__(components, state)
        count = steps_for(state.get("strength"), len(state.get("timesteps")))
        for name in ("timesteps", "audio_timesteps", "row_timestep_plan"):
            state.set(name, state.get(name)[-count:])
        return components, state


def steps_for(strength: float, steps: int) -> int:
    return max(1, round(strength * steps))


class GuidedDenoiser(denoise.MiniMaxH3LoopDenoiser):
    """Above a scale of 1, a second pass with the blank prompt. It has its own layout: text shifts every position."""

    @property
    def inputs(self) -> list[InputParam]:
        names = ("blank", "guidance_scale", "audio_timesteps", "num_latent_frames", "latent_height", "latent_width")
        return [*super().inputs, *(InputParam(name) for name in (*names, "conditions"))]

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
                conditions=state.conditions,
            )
            video, audio = components.transformer(**inputs, return_dict=False)
            state.noise_pred = video.lerp(state.noise_pred, state.guidance_scale)
            state.audio_noise_pred = audio.lerp(state.audio_noise_pred, state.guidance_scale)
        return components, state


class GuidedLoop(denoise.MiniMaxH3DenoiseLoopWrapper):
    block_classes = (GuidedDenoiser, denoise.MiniMaxH3LoopSchedulerStep)
    block_names = ("denoiser", "update")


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
        draw, finish = before_denoise.MiniMaxH3PrepareLatentsStep, [GuidedLoop, decoders.MiniMaxH3AfterDenoiseStep]
        # The stock step for references also serves keyframes, which are references without sound to it.
        given = [before_denoise.MiniMaxH3PrepareConditionLatentsStep, draw]
        given += [before_denoise.MiniMaxH3Ref2VAPrepareLatentsStep]
        parts = {"transformer": transformer, "scheduler": scheduler, "audio_scheduler": audio_scheduler}
        self.plain, self.conditioned = (
            assemble(geometry, [LayoutStep, *start, TimestepsStep, *finish], **parts) for start in ([draw], given)
        )
        self.transformer, self.schedulers = transformer, (scheduler, audio_scheduler)
        self.geometry, self.decode = geometry, decode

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
        conditions: Sequence[Condition] = (),
        start: Latents | None = None,
        strength: float = 1.0,
    ) -> Latents:
        """From noise, or from the `start` that `invert` gave for the same `strength`."""
        given = {
            "condition_latents": [c.video[None] for c in conditions if c.video is not None],
            "audio_condition_latents": [audio_to_rows(c.audio) for c in conditions if c.audio is not None],
        }
        state = (self.conditioned if conditions else self.plain)(
            prompt_embeds=text.embeds[None].to(self.plain.device),
            text_token_tags=text.tags,
            generator=torch.Generator().manual_seed(seed),
            height=height,
            width=width,
            num_frames=num_frames,
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            blank=blank,
            conditions=conditions,
            strength=strength,
            latents=start and start.video[None].clone(),
            audio_latents=start and start.audio.clone(),
            **(given if conditions else {}),
        )
        return Latents(state.get("latents")[0].cpu(), state.get("audio_latents").cpu())

    @torch.no_grad()
    def invert(
        self,
        clean: Latents,
        text: Text,
        *,
        seed: int,
        num_inference_steps: int,
        strength: float,
        passes: int,
        conditions: Sequence[Condition] = (),
    ) -> Latents:
        """Retrace the last steps of `denoise`. Each used the velocity at its noisier end, found by iteration."""
        patch, shape = self.geometry.patch_size, tuple(clean.video.shape[1:])
        given = condition_rows(conditions, patch, torch.Generator().manual_seed(seed))
        for scheduler in self.schedulers:
            scheduler.set_timesteps(num_inference_steps)
        sigmas = torch.stack([scheduler.sigmas.cpu() for scheduler in self.schedulers], dim=1).flip(0)  # from zero up
        rows = [video_to_rows(clean.video, patch), audio_to_rows(clean.audio)]
        for low, high in itertools.pairwise(sigmas[: 1 + steps_for(strength, len(sigmas) - 1)]):
            guess = rows
            for _ in range(passes):
                inputs = pack(
                    text,
                    *(torch.cat([*first, rest]) for first, rest in zip(given, guess, strict=True)),
                    latent_shape=shape,
                    patch_size=patch,
                    video_time=float(1 - high[0]),
                    audio_time=float(1 - high[1]),
                    device=self.plain.device,
                    conditions=conditions,
                )
                velocities = self.transformer(**inputs, return_dict=False)
                steps = zip(rows, high - low, velocities, strict=True)
                guess = [x - size * velocity[0, -len(x) :].float().cpu() for x, size, velocity in steps]
            rows = guess
        return Latents(rows_to_video(rows[0], shape, patch), rows_to_audio(rows[1]))


def decode_latents(latents: Latents, vae: Any, audio_vae: Any, geometry: Geometry) -> Clip:
    """On the VAEs' device."""
    count = latents.video.shape[1]
    padded = latents.video[:, torch.arange(max(count, MIN_DECODABLE_FRAMES)).clamp(max=count - 1)]
    steps: list[type] = [decoders.MiniMaxH3VideoDecodeStep, decoders.MiniMaxH3AudioDecodeStep]
    pipeline = assemble(geometry, steps, vae=vae, audio_vae=audio_vae)
    state = pipeline(latents=padded[None].to(vae.device), audio_latents=latents.audio.to(vae.device), output_type="pt")
    frames = state.get("videos")[0, : geometry.frames_of(count)].mul_(255).round_().byte()  # (frames, 3, height, width)
    return Clip(frames.permute(0, 2, 3, 1).cpu().numpy(), state.get("audio")[0].cpu().numpy(), geometry.sample_rate)
