"""Sample as the stock pipeline does, but from cached prompts, at any length and with true guidance."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import torch
from diffusers.modular_pipelines.minimax_h3 import decoders

from h3core.blocks import assemble
from h3core.flow import Noised
from h3core.geometry import Geometry
from h3core.given import Given, GivenStream
from h3core.media.clip import Clip
from h3core.packing import (
    AnyCondition,
    Guide,
    Text,
    audio_to_rows,
    condition_rows,
    in_row_order,
    rows_to_audio,
    rows_to_video,
    video_to_rows,
)
from h3core.schedule import Schedule, StepKind
from h3core.sequence import Example, Prediction, Sample

__all__ = ["Given", "Latents", "Sampler", "SamplingStep", "decode_latents"]

MIN_DECODABLE_FRAMES = 7  # latent frames
CPU = torch.device("cpu")
Phase = Literal["denoising", "inversion"]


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
        count: the steps of the whole schedule, which is `num_inference_steps - 1`, or the number of `levels`.
        blank: True in true guidance's second pass, whose prompt is blank and so has fewer rows.
        iteration: which of an inversion step's `passes` this is, from 0. The last is the nearest to denoising's.
    """

    phase: Phase
    index: int
    count: int
    blank: bool = False
    iteration: int = 0


#: Called after each step with the latents that it reached, on the CPU. Latents that it returns replace those.
StepCallback = Callable[[SamplingStep, Latents], Latents | None]

Predict = Callable[[Example, Text | None], Prediction]
T = TypeVar("T")

CURRENT_STEP: ContextVar[SamplingStep | None] = ContextVar("sampling_step", default=None)
#: Samplers of this transformer predict through this function. So validation sees a trainer's own conditioning.
OWN_PREDICT: ContextVar[tuple[Any, Predict] | None] = ContextVar("own_predict", default=None)


@contextmanager
def set_to(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def steps_for(strength: float, steps: int) -> int:
    """Count how many of a schedule's last steps an edit of this strength takes."""
    return max(1, round(strength * steps))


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
        self.transformer, self.schedulers = transformer, (scheduler, audio_scheduler)
        self.geometry, self.decode = geometry, decode

    @torch.no_grad()
    def denoise(
        self,
        text: Text,
        *,
        seed: int,
        height: int,
        width: int,
        num_frames: int,
        num_inference_steps: int | None = None,
        guidance_scale: float = 1.0,
        blank: Text | None = None,
        conditions: Sequence[AnyCondition] = (),
        start: Latents | None = None,
        strength: float = 1.0,
        callback: StepCallback | None = None,
        guides: Sequence[Guide] = (),
        given: Given | None = None,
        video_shift: float | None = None,
        audio_shift: float | None = None,
        levels: Sequence[float] | None = None,
        step_kind: StepKind | None = None,
    ) -> Latents:
        """Sample latents from noise, or from the `start` that `invert` gave for the same `strength`.

        A `guidance_scale` above 1 needs the `blank` prompt. `callback(step, latents)` runs after each step, and
        any latents that it returns replace those reached. `guides` and `given` work as they do in ComfyUI.

        The last four arguments are for few-step LoRAs. The shifts replace the schedulers' own. `levels` has the base
        noise level of each step, from 1 down and without the final 0, in place of `num_inference_steps`. With the
        `step_kind` "renoise", each step adds fresh noise to the predicted clean latents. The usual kind is "euler".
        """
        if guidance_scale != 1 and blank is None:
            raise ValueError("A guidance_scale above 1 needs the `blank` prompt.")
        geometry, sides = self.geometry, (side // self.geometry.spatial_ratio for side in (height, width))
        shapes = (geometry.latent_frames(num_frames), *sides), geometry.audio_latents(num_frames)
        generator = seeded(seed)
        example = self._first_example(start, text, generator, in_row_order([*conditions, *guides]), shapes)
        if given and (given.video.shape, given.audio.shape) != (example.sample.video.shape, example.sample.audio.shape):
            raise ValueError(f"The given latents are not those of {num_frames} frames at {height}x{width}.")
        if given and strength != 1:
            raise ValueError("Given rows need a strength of 1.")
        parts = GivenStream.both(given, geometry.patch_size, CPU) if given else []
        noise = example.video.rows, example.audio.rows
        schedule = Schedule(num_inference_steps, video_shift, audio_shift, levels, step_kind)
        with self._following(schedule):
            for step in self._steps("denoising", schedule, strength):
                shown = example = self._at(example, step, levels)
                if given:
                    video, audio = map(GivenStream.show, parts, streams_of(example), noise)
                    shown = example._replace(video=video, audio=audio)
                velocities = self._predict(shown, step)
                if guidance_scale != 1:
                    unprompted = self._predict(shown, replace(step, blank=True), blank)
                    velocities = [a.lerp(b, guidance_scale) for a, b in zip(unprompted, velocities, strict=True)]
                if given:
                    streams = streams_of(example), streams_of(shown)
                    velocities = list(map(GivenStream.velocity, parts, *streams, velocities))
                example = self._stepped(example, step, velocities, generator if step_kind == "renoise" else None)
                example = self._after_callback(example, step, callback)
        return self._latents(example)

    def denoise_like(self, sample: Sample, num_inference_steps: int) -> Latents:
        """Sample latents with a sample's caption, conditions, size and seed."""
        *_, last = self.examples(sample, num_inference_steps)
        return self._latents(with_rows(last, *(own.clean(own.target[None]).cpu() for own in streams_of(last))))

    def examples(self, sample: Sample, num_inference_steps: int) -> Iterator[Example]:
        """Sample with a sample's caption, conditions, size and seed, and yield each step as a training example.

        An example has the rows that the step started from, on the transformer's device, and as its targets the
        velocities that were predicted for them. Each step is one pass without gradient, made when you ask for it.
        """
        shapes, device = (sample.video.shape[1:], sample.audio.shape[-1]), self.transformer.proj_in.weight.device
        example = self._first_example(None, sample.text, seeded(sample.seed), sample.conditions, shapes)
        example = with_rows(
            example._replace(sample=sample), *(stream.rows.to(device) for stream in streams_of(example))
        )
        own = Sampler(self.transformer, *copy.deepcopy(self.schedulers), self.geometry, self.decode)  # they have state
        for step in own._steps("denoising", Schedule(num_inference_steps), 1.0):
            example = own._at(example, step)
            with torch.no_grad():
                video, audio = own._predict(example, step)
            yield example._replace(
                video=replace(example.video, target=video, weight=1.0, name="video_loss"),
                audio=replace(example.audio, target=audio, weight=1.0, name="audio_loss"),
            )
            example = own._stepped(example, step, [video, audio])

    @torch.no_grad()
    def invert(
        self,
        clean: Latents,
        text: Text,
        *,
        seed: int,
        num_inference_steps: int | None = None,
        strength: float,
        passes: int,
        conditions: Sequence[AnyCondition] = (),
        callback: StepCallback | None = None,
        video_shift: float | None = None,
        audio_shift: float | None = None,
        levels: Sequence[float] | None = None,
    ) -> Latents:
        """Take clean latents toward noise by retracing the last steps of `denoise`, a share `strength` of them.

        Each step used the velocity at its noisier end, which `passes` iterations find. `callback`, the shifts and
        `levels` are as in `denoise`. Only Euler steps can be retraced.
        """
        example = self._first_example(clean, text, seeded(seed), conditions)
        schedule = Schedule(num_inference_steps, video_shift, audio_shift, levels)
        with self._following(schedule):
            for step in reversed(self._steps("inversion", schedule, strength)):
                example, rows = self._at(example, step, levels), (example.video.rows, example.audio.rows)
                sizes = [own.sigmas[step.index] - own.sigmas[step.index + 1] for own in self.schedulers]
                for iteration in range(passes):
                    velocities = self._predict(example, replace(step, iteration=iteration))
                    example = with_rows(example, *(x - h * v for x, h, v in zip(rows, sizes, velocities, strict=True)))
                example = self._after_callback(example, step, callback)
        return self._latents(example)

    @contextmanager
    def _following(self, schedule: Schedule) -> Iterator[None]:
        usual, self.schedulers = self.schedulers, schedule.schedulers(self.schedulers)
        try:
            yield
        finally:
            self.schedulers = usual

    def _steps(self, phase: Phase, schedule: Schedule, strength: float) -> list[SamplingStep]:
        for scheduler in self.schedulers:
            if schedule.levels is None:
                scheduler.set_timesteps(schedule.num_inference_steps)
            else:
                scheduler.set_timesteps(sigmas=[*schedule.levels, 0.0])
        count = len(self.schedulers[0].timesteps)
        return [SamplingStep(phase, index, count) for index in range(count)[-steps_for(strength, count) :]]

    def _first_example(
        self,
        start: Latents | None,
        text: Text,
        generator: torch.Generator,
        conditions: Sequence[AnyCondition],
        shapes: Any = None,
    ) -> Example:
        """Make an example of `start`, or of noise. Nothing clean is known, so its sample and its targets are zeros.

        `shapes` are the noise's latent (frames, height, width), and its number of audio latents.
        """
        geometry, seed = self.geometry, generator.initial_seed()
        given = condition_rows(conditions, geometry.patch_size, generator)  # the stock pipeline draws these first
        if start is None:
            noise = torch.randn(geometry.video_channels, *shapes[0], generator=generator)
            start = Latents(
                noise, rows_to_audio(torch.randn(2 * shapes[1], geometry.audio_channels, generator=generator))
            )
        unknown = torch.zeros(start.video.shape), torch.zeros(start.audio.shape)
        sample = Sample("", "", *unknown, text, False, seed, has_video=False, conditions=tuple(conditions))
        video, audio = (Noised(rows, torch.zeros_like(rows), 0.0, weight=0.0) for rows in self._rows(start))
        return Example(sample, video, audio, 1.0, given)

    def _at(self, example: Example, step: SamplingStep, levels: Sequence[float] | None = None) -> Example:
        video_time, audio_time = (float(scheduler.timesteps[step.index]) for scheduler in self.schedulers)
        video, audio = replace(example.video, time=video_time), replace(example.audio, time=audio_time)
        level = 1 - step.index / step.count if levels is None else levels[step.index]
        return example._replace(video=video, audio=audio, level=level)

    def _predict(self, example: Example, step: SamplingStep, text: Text | None = None) -> list[torch.Tensor]:
        """Predict the video's and the audio's velocities as (rows, channels), on the device of its rows."""
        own = OWN_PREDICT.get()
        with set_to(CURRENT_STEP, step):
            if own and own[0] is self.transformer:
                velocities = own[1](example, text)
            else:
                velocities = predict_plainly(self.transformer, self.geometry, example, text)
        return [velocity[0].float().to(example.video.rows.device) for velocity in velocities]

    def _stepped(
        self,
        example: Example,
        step: SamplingStep,
        velocities: Sequence[torch.Tensor],
        generator: torch.Generator | None = None,
    ) -> Example:
        """Take one step. A re-noising step draws from `generator`, first for the video and then for the audio."""
        parts = zip(self.schedulers, velocities, streams_of(example), strict=True)
        options = {"generator": generator} if generator else {}
        stepped = (own.step(v, own.timesteps[step.index], x.rows, **options).prev_sample for own, v, x in parts)
        return with_rows(example, *stepped)

    def _after_callback(self, example: Example, step: SamplingStep, callback: StepCallback | None) -> Example:
        changed = callback(step, self._latents(example)) if callback else None
        if changed is None:
            return example
        shapes = (example.sample.video.shape, example.sample.audio.shape)
        if not isinstance(changed, Latents) or (changed.video.shape, changed.audio.shape) != shapes:
            raise ValueError("A sampler's callback must return None, or Latents of the shapes that it was given.")
        return with_rows(example, *self._rows(changed))

    def _rows(self, latents: Latents) -> tuple[torch.Tensor, torch.Tensor]:
        video, audio = latents.video.float().cpu(), latents.audio.float().cpu()
        return video_to_rows(video, self.geometry.patch_size), audio_to_rows(audio)

    def _latents(self, example: Example) -> Latents:
        video = rows_to_video(example.video.rows, example.sample.video.shape[1:], self.geometry.patch_size)
        return Latents(video, rows_to_audio(example.audio.rows).clone(memory_format=torch.contiguous_format))


def predict_plainly(transformer: Any, geometry: Geometry, example: Example, text: Text | None = None) -> Prediction:
    return example.predict(transformer, example.pack(geometry.patch_size, transformer.proj_in.weight.device, text))


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def streams_of(example: Example) -> tuple[Noised, Noised]:
    return example.video, example.audio


def with_rows(example: Example, video: torch.Tensor, audio: torch.Tensor) -> Example:
    return example._replace(video=replace(example.video, rows=video), audio=replace(example.audio, rows=audio))


def decode_latents(latents: Latents, vae: Any, audio_vae: Any, geometry: Geometry) -> Clip:
    """Decode latents into a clip, on the VAEs' device."""
    count = latents.video.shape[1]
    padded = latents.video[:, torch.arange(max(count, MIN_DECODABLE_FRAMES)).clamp(max=count - 1)]
    steps: list[type] = [decoders.MiniMaxH3VideoDecodeStep, decoders.MiniMaxH3AudioDecodeStep]
    pipeline = assemble(geometry, steps, vae=vae, audio_vae=audio_vae)
    state = pipeline(latents=padded[None].to(vae.device), audio_latents=latents.audio.to(vae.device), output_type="pt")
    frames = state.get("videos")[0, : geometry.frames_of(count)].mul_(255).round_().byte()  # (frames, 3, height, width)
    return Clip(frames.permute(0, 2, 3, 1).cpu().numpy(), state.get("audio")[0].cpu().numpy(), geometry.sample_rate)
