"""Turn latents into the transformer's inputs. `pack` is the only function that knows the order of H3's rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from diffusers.modular_pipelines.minimax_h3.before_denoise import (
    MiniMaxH3PrepareLayoutStep,
    MiniMaxH3Ref2VAPrepareLayoutStep,
    patchify_video_latents,
)
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import (
    MINIMAX_H3_AUDIO_CHANNELS,
    MINIMAX_H3_AUDIO_TAG,
    MINIMAX_H3_VIDEO_TAG,
)

from h3core.layout import PackedLayout, Run, Segment, describing, runs_of

__all__ = ["Condition", "PackedLayout", "Run", "Segment", "Text", "audio_to_rows", "pack", "video_to_rows"]

CONDITION_TIME = 0.999
Modality = Literal["video", "audio"]


class Text(NamedTuple):
    """An encoded prompt."""

    embeds: torch.Tensor  # (tokens, text_dim)
    tags: torch.Tensor  # (tokens,)


Kind = Literal["first", "last", "image", "video", "audio"]  # two keyframes, and three kinds of reference


class Condition(NamedTuple):
    """An encoded keyframe or reference."""

    kind: Kind
    video: torch.Tensor | None = None  # (channels, frames, height, width)
    audio: torch.Tensor | None = None  # (2, channels, latents)

    @property
    def has_audio(self) -> bool:
        """Whether it brings sound rows."""
        return self.audio is not None


def video_to_rows(latents: torch.Tensor, patch_size: tuple[int, int, int]) -> torch.Tensor:
    """(channels, frames, height, width) -> (rows, channels x patch)"""
    rows: torch.Tensor = patchify_video_latents(latents[None], patch_size)
    return rows


def audio_to_rows(latents: torch.Tensor) -> torch.Tensor:
    """(2, channels, latents) -> (2 x latents, channels): the left channel's rows, then the right's."""
    return latents.transpose(1, 2).flatten(0, 1)


def rows_to_video(rows: torch.Tensor, latent_shape: tuple[int, ...], patch_size: tuple[int, int, int]) -> torch.Tensor:
    """The inverse of `video_to_rows`."""
    places = video_to_rows(torch.arange(rows.numel()).view(-1, *latent_shape), patch_size)
    return rows.flatten()[places.flatten().argsort()].view(-1, *latent_shape)


def rows_to_audio(rows: torch.Tensor) -> torch.Tensor:
    return rows.unflatten(0, (MINIMAX_H3_AUDIO_CHANNELS, -1)).transpose(1, 2)


def condition_rows(
    conditions: Sequence[Condition], patch_size: tuple[int, int, int], generator: torch.Generator
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The video rows, noised to t = 0.999, and the clean audio rows, that stand before the target's."""
    time, videos = torch.tensor(CONDITION_TIME), [c.video for c in conditions if c.video is not None]
    noised = (time * video + (1 - time) * torch.randn(video.shape, generator=generator) for video in videos)
    return (
        [video_to_rows(video, patch_size) for video in noised],
        [audio_to_rows(c.audio) for c in conditions if c.audio is not None],
    )


def arrange(
    text_tags: torch.Tensor,
    latent_shape: tuple[int, ...],
    audio_latents: int,
    patch_size: tuple[int, int, int],
    conditions: Sequence[Condition] = (),
) -> dict[str, torch.Tensor]:
    """Build the arguments that say where each row is, with the stock pipeline's own code."""
    target = (*latent_shape, audio_latents, patch_size)
    target += (MINIMAX_H3_AUDIO_CHANNELS, MINIMAX_H3_AUDIO_TAG, MINIMAX_H3_VIDEO_TAG)
    kinds = tuple(condition.kind for condition in conditions)
    if set(kinds) <= {"first", "last"}:
        *tensors, _, _ = MiniMaxH3PrepareLayoutStep.build_packed_sequence(text_tags.cpu(), *target, kinds)
    else:
        *tensors, _, _ = MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence(
            text_tags.cpu(),
            conditions,
            [c.video[None] for c in conditions if c.video is not None],
            [audio_to_rows(c.audio) for c in conditions if c.audio is not None],
            *target,
        )
    names = ("position_ids", "token_tags", "video_indices", "audio_indices", "text_indices")
    return dict(zip(names, tensors, strict=True))


def segments_of(
    modality: Modality, indices: torch.Tensor, conditions: Sequence[Condition], patch_size: tuple[int, int, int]
) -> Iterator[Segment]:
    """List one modality's segments: each condition's, and then the target's. `indices` are its rows' places."""
    start, (frames, height, width) = 0, patch_size
    for kind, video, audio in conditions:
        if modality == "video":
            length = 0 if video is None else video.shape[1:].numel() // (frames * height * width)
        else:
            length = 0 if audio is None else MINIMAX_H3_AUDIO_CHANNELS * audio.shape[-1]
        if length:
            first = int(indices[start])
            yield Segment(kind, modality, range(first, first + length), range(start, start + length))
        start += length
    yield Segment("target", modality, range(int(indices[start]), int(indices[-1]) + 1), range(start, len(indices)))


def times_of(target: Segment, time: float, condition_time: float, row_times: torch.Tensor | None) -> torch.Tensor:
    """Give each row of the target's modality its time."""
    first, count = target.in_modality.start, target.in_modality.stop
    times = torch.full((count,), time, dtype=torch.float32)
    times[:first] = condition_time
    if row_times is not None:
        if row_times.shape not in ((count - first,), (count,)):
            problem = f"The {target.modality}'s row_times have the shape {tuple(row_times.shape)}."
            raise ValueError(f"{problem} Give ({count - first},), or ({count},) with the conditions' rows first.")
        times[count - len(row_times) :] = row_times.detach().cpu()
    return times


def pack(
    text: Text,
    video_rows: torch.Tensor,
    audio_rows: torch.Tensor,
    *,
    latent_shape: tuple[int, ...],
    patch_size: tuple[int, int, int],
    video_time: float,
    audio_time: float,
    device: torch.device,
    conditions: Sequence[Condition] = (),
    video_row_times: torch.Tensor | None = None,
    audio_row_times: torch.Tensor | None = None,
) -> dict[str, Any]:
    """Build the keyword arguments of one forward call: the stock ones, and `layout`, which says where each part lies.

    In `video_rows` and `audio_rows` the conditions come first. `latent_shape` is the target's (frames, height, width).
    Row times give each of the target's rows a time of its own. The text always has `video_time`.
    """
    audio_latents = len(audio_rows) // MINIMAX_H3_AUDIO_CHANNELS
    audio_latents -= sum(c.audio.shape[-1] for c in conditions if c.audio is not None)
    inputs = arrange(text.tags, latent_shape, audio_latents, patch_size, conditions)
    video = list(segments_of("video", inputs["video_indices"], conditions, patch_size))
    audio = list(segments_of("audio", inputs["audio_indices"], conditions, patch_size))

    times = torch.full(inputs["token_tags"].shape, video_time, dtype=torch.float32)
    times[inputs["video_indices"]] = times_of(video[-1], video_time, max(video_time, CONDITION_TIME), video_row_times)
    times[inputs["audio_indices"]] = times_of(audio[-1], audio_time, 1.0, audio_row_times)
    inputs["timestep"], inputs["timestep_indices"] = times.unique(return_inverse=True)

    prompt, frames = range(len(text.tags)), latent_shape[0] // patch_size[0]
    segments = sorted([Segment("prompt", "text", prompt, prompt), *video, *audio], key=lambda s: s.in_sequence.start)
    runs = runs_of(inputs["token_tags"], inputs["timestep_indices"])
    layout = PackedLayout(runs, frames, len(video[-1].in_sequence) // frames, tuple(segments))
    inputs["hidden_states"], inputs["audio_hidden_states"] = video_rows[None], audio_rows[None]
    inputs["encoder_hidden_states"] = text.embeds[None]
    inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in inputs.items()}
    described = inputs["token_tags"], inputs["timestep_indices"], inputs["position_ids"]
    return inputs | {"layout": describing(layout, *described)}
