"""Sample through the stock pipeline's blocks, from cached prompts, at any length and with true guidance."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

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

__all__ = ["Latents", "Sampler", "SamplingStep", "decode_latents"]

MIN_DECODABLE_FRAMES = 7  # latent frames


@dataclass(frozen=True)
class Latents:
    """A clip as the VAEs encode it, normalised."""

    video: torch.Tensor  # (channels, frames, height, width)
    audio: torch.Tensor  # (2, channels, latents)


@dataclass(frozen=True)
class SamplingStep:
    """Where the sampler is. Processors find it in `current_pass.step`, and a callback is given it.

    Attributes:
        phase: `denoising` or `inversion`.
        index: the step's place in the whole schedule, from 0 at pure noise. Inversion counts down, and its step has
            the index and the times of the denoising step that will undo it.
        count: the steps of the whole schedule, which is `num_inference_steps - 1`.
        blank: True in true guidance's second pass, whose prompt is blank and so has fewer rows.
        iteration: which of an inversion step's `passes` this is, from 0. The last is the nearest to denoising's.
    """

    phase: Literal["denoising", "inversion"]
    index: int
    count: int
    blank: bool = False
    iteration: int = 0


#: Called after each step with the latents that it reached, on the CPU. Latents that it returns replace those.
StepCallback = Callable[[SamplingStep, Latents], Latents | None]

CURRENT_STEP: ContextVar[SamplingStep | None] = ContextVar("sampling_step", default=None)


def current_step() -> SamplingStep | None:
    return CURRENT_STEP.get()


@contextmanager
def at_step(step: SamplingStep) -> Iterator[None]:
    token = CURRENT_STEP.set(step)
    try:
        yield
    finally:
        CURRENT_STEP.reset(token)


def call_back(callback: StepCallback, step: SamplingStep, latents: Latents) -> Latents:
    changed = callback(step, latents)
    if changed is None:
        return latents
    shapes = (latents.video.shape, latents.audio.shape)
    if not isinstance(changed, Latents) or (changed.video.shape, changed.audio.shape) != shapes:
        raise ValueError("A sampler's callback must return None, or Latents of the shapes that it was given.")
    return changed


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
        state.set("schedule_length", len(state.get("timesteps")))
        count = steps_for(state.get("strength"), state.get("schedule_length"))
        for name in ("timesteps", "audio_timesteps", "row_timestep_plan"):
            state.set(name, state.get(name)[-count:])
        return components, state


def steps_for(strength: float, steps: int) -> int:
    """How many of a schedule's last steps an edit of this strength takes."""
    return max(1, round(strength * steps))


def denoising_step(state: Any, i: int) -> SamplingStep:
    """The loop's step `i`, which in an edit starts part of the way through the schedule."""
    return SamplingStep("denoising", state.schedule_length - len(state.timesteps) + i, state.schedule_length)


class GuidedDenoiser(denoise.MiniMaxH3LoopDenoiser):
    """Above a scale of 1, a second pass with the blank prompt. It has its own layout: text shifts every position."""

    @property
    def inputs(self) -> list[InputParam]:
        names = ("blank", "guidance_scale", "audio_timesteps", "num_latent_frames", "latent_height", "latent_width")
        return [*super().inputs, *(InputParam(name) for name in (*names, "conditions", "schedule_length"))]

    def __call__(self, components: Any, block_state: Any, i: int, t: torch.Tensor) -> Any:
        step = denoising_step(block_state, i)
        with at_step(step):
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
            with at_step(replace(step, blank=True)):
                video, audio = components.transformer(**inputs, return_dict=False)
            state.noise_pred = video.lerp(state.noise_pred, state.guidance_scale)
            state.audio_noise_pred = audio.lerp(state.audio_noise_pred, state.guidance_scale)
        return components, state


class UpdateStep(denoise.MiniMaxH3LoopSchedulerStep):
    """The stock update of the latents, and then the callback."""

    @property
    def inputs(self) -> list[InputParam]:
        return [*super().inputs, InputParam("callback")]

    def __call__(self, components: Any, block_state: Any, i: int, t: torch.Tensor) -> Any:
        components, state = super().__call__(components, block_state, i, t)
        if state.callback is not None:
            video = state.latents[state.num_condition_video_rows :]
            audio = state.audio_latents[state.num_condition_audio_rows :]
            shape = (state.num_latent_frames, state.latent_height, state.latent_width)
            reached = Latents(
                rows_to_video(video.cpu(), shape, components.patch_size), rows_to_audio(audio.to("cpu", copy=True))
            )
            reached = call_back(state.callback, denoising_step(state, i), reached)
            video.copy_(video_to_rows(reached.video, components.patch_size))
            audio.copy_(audio_to_rows(reached.audio))
        return components, state


class GuidedLoop(denoise.MiniMaxH3DenoiseLoopWrapper):
    block_classes = (GuidedDenoiser, UpdateStep)
    block_names = ("denoiser", "update")


class Sampler:
    """Makes latents with a transformer and the two schedulers. A trainer gets one from `shared_modules.sampler`.

    `decode` turns latents into a clip. It is given, so that the VAEs load only when they are needed.
    """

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
        callback: StepCallback | None = None,
    ) -> Latents:
        """Sample latents from noise, or from the `start` that `invert` gave for the same `strength`.

        A `guidance_scale` above 1 needs the `blank` prompt. `callback(step, latents)` runs after each step, and
        any latents that it returns replace those reached.
        """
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
            callback=callback,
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
        callback: StepCallback | None = None,
    ) -> Latents:
        """Take clean latents toward noise by retracing the last steps of `denoise`, a share `strength` of them.

        Each step used the velocity at its noisier end, which `passes` iterations find. `callback` is as in `denoise`.
        """
        patch, shape = self.geometry.patch_size, tuple(clean.video.shape[1:])
        given = condition_rows(conditions, patch, torch.Generator().manual_seed(seed))
        for scheduler in self.schedulers:
            scheduler.set_timesteps(num_inference_steps)
        sigmas = torch.stack([scheduler.sigmas.cpu() for scheduler in self.schedulers], dim=1)  # (steps + 1, 2)
        count, latents = len(sigmas) - 1, clean
        for index in reversed(range(count)[-steps_for(strength, count) :]):
            step, high, low = SamplingStep("inversion", index, count), sigmas[index], sigmas[index + 1]
            video_time, audio_time = (1 - high).tolist()
            guess = rows = [video_to_rows(latents.video, patch), audio_to_rows(latents.audio)]
            for iteration in range(passes):
                inputs = pack(
                    text,
                    *(torch.cat([*first, rest]) for first, rest in zip(given, guess, strict=True)),
                    latent_shape=shape,
                    patch_size=patch,
                    video_time=video_time,
                    audio_time=audio_time,
                    device=self.plain.device,
                    conditions=conditions,
                )
                with at_step(replace(step, iteration=iteration)):
                    velocities = self.transformer(**inputs, return_dict=False)
                streams = zip(rows, high - low, velocities, strict=True)
                guess = [x - size * velocity[0, -len(x) :].float().cpu() for x, size, velocity in streams]
            video, audio = guess
            latents = Latents(rows_to_video(video, shape, patch), rows_to_audio(audio))
            if callback is not None:
                latents = call_back(callback, step, latents)
        return latents


def decode_latents(latents: Latents, vae: Any, audio_vae: Any, geometry: Geometry) -> Clip:
    """Decode latents into a clip, on the VAEs' device."""
    count = latents.video.shape[1]
    padded = latents.video[:, torch.arange(max(count, MIN_DECODABLE_FRAMES)).clamp(max=count - 1)]
    steps: list[type] = [decoders.MiniMaxH3VideoDecodeStep, decoders.MiniMaxH3AudioDecodeStep]
    pipeline = assemble(geometry, steps, vae=vae, audio_vae=audio_vae)
    state = pipeline(latents=padded[None].to(vae.device), audio_latents=latents.audio.to(vae.device), output_type="pt")
    frames = state.get("videos")[0, : geometry.frames_of(count)].mul_(255).round_().byte()  # (frames, 3, height, width)
    return Clip(frames.permute(0, 2, 3, 1).cpu().numpy(), state.get("audio")[0].cpu().numpy(), geometry.sample_rate)
