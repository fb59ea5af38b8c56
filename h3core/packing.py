"""Turn latents into the transformer's inputs. `pack` is the only function that knows the order of H3's rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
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

from h3core.geometry import AUDIO_LATENTS_PER_SECOND, FPS
from h3core.layout import PackedLayout, Run, Segment, describing, runs_of

__all__ = [
    "Condition",
    "Guide",
    "PackedLayout",
    "Run",
    "Segment",
    "Text",
    "audio_to_rows",
    "pack",
    "rows_to_audio",
    "rows_to_video",
    "video_to_rows",
]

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


class Guide(NamedTuple):
    """An encoded picture, video or sound that lies at the target's own positions, from its `frame` on.

    It stands among a sample's conditions, after keyframes and before references. The text encoder never sees it.
    """

    video: torch.Tensor | None = None  # (channels, frames, height, width), of the target's height and width
    audio: torch.Tensor | None = None  # (2, channels, latents)
    frame: int = 0  # counted in the target's pixel frames

    @property
    def kind(self) -> str:
        """Always `guide`."""
        return "guide"


AnyCondition = Condition | Guide


def in_row_order(conditions: Iterable[AnyCondition]) -> tuple[AnyCondition, ...]:
    """Sort conditions as their rows lie: keyframes, guides, references."""
    return tuple(sorted(conditions, key=lambda condition: {"first": 0, "last": 0, "guide": 1}.get(condition.kind, 2)))


def video_to_rows(latents: torch.Tensor, patch_size: tuple[int, int, int]) -> torch.Tensor:
    """(channels, frames, height, width) -> (rows, channels x patch)"""
    rows: torch.Tensor = patchify_video_latents(latents[None], patch_size)
    return rows


def audio_to_rows(latents: torch.Tensor) -> torch.Tensor:
    """(2, channels, latents) -> (2 x latents, channels): the left channel's rows, then the right's."""
    return latents.transpose(1, 2).flatten(0, 1)


def rows_to_video(rows: torch.Tensor, latent_shape: tuple[int, ...], patch_size: tuple[int, int, int]) -> torch.Tensor:
    """Undo `video_to_rows`. `latent_shape` is (frames, height, width)."""
    places = video_to_rows(torch.arange(rows.numel(), device=rows.device).view(-1, *latent_shape), patch_size)
    return rows.flatten()[places.flatten().argsort()].view(-1, *latent_shape)


def rows_to_audio(rows: torch.Tensor) -> torch.Tensor:
    """Undo `audio_to_rows`."""
    return rows.unflatten(0, (MINIMAX_H3_AUDIO_CHANNELS, -1)).transpose(1, 2)


def condition_rows(
    conditions: Sequence[AnyCondition], patch_size: tuple[int, int, int], generator: torch.Generator
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Make the conditions' rows, which stand before the target's: video noised to t = 0.999, and clean audio."""
    time, videos = torch.tensor(CONDITION_TIME), []
    for condition in conditions:
        if condition.video is None:
            continue
        rows = video_to_rows(condition.video, patch_size)
        if isinstance(condition, Guide):  # as ComfyUI draws it, which leaves the target's noise as it is
            noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(generator.initial_seed()))
        else:
            noise = video_to_rows(torch.randn(condition.video.shape, generator=generator), patch_size)
        videos.append(time * rows + (1 - time) * noise)
    return videos, [audio_to_rows(c.audio) for c in conditions if c.audio is not None]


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


def guide_positions(
    guide: Guide, video: torch.Tensor, audio: torch.Tensor, shape: tuple[int, ...]
) -> list[torch.Tensor]:
    """Place a guide's video rows and its audio rows: they are the target's first positions, later by its frame.

    `video` and `audio` are the target's positions, and `shape` is its latent (frames, height, width).
    """
    frames, latents = (0 if part is None else part.shape[at] for part, at in ((guide.video, 1), (guide.audio, 2)))
    if guide.video is not None and guide.video.shape[2:] != tuple(shape[1:]):
        raise ValueError(f"A guide is {tuple(guide.video.shape[2:])} latents large, but its target is {shape[1:]}.")
    channels = audio.unflatten(0, (MINIMAX_H3_AUDIO_CHANNELS, -1))
    delay = video.new_tensor([guide.frame * AUDIO_LATENTS_PER_SECOND / FPS, 0, 0])
    picture = video[: frames * len(video) // shape[0]] + delay
    ends_late = frames > shape[0] or (frames > 1 and picture[-1, 0] > video[-1, 0] + 1e-6)
    if guide.frame < 0 or ends_late or max(latents, 1) + delay[0] > channels.shape[1] + 1e-6:
        raise ValueError(f"The guide at frame {guide.frame} reaches outside its target. Cut it, or move it.")
    return [picture, channels[:, :latents].flatten(0, 1) + delay]


def with_guides(
    inputs: dict[str, torch.Tensor], conditions: Sequence[AnyCondition], shape: tuple[int, ...], counts: tuple[int, int]
) -> dict[str, torch.Tensor]:
    """Insert the guides' rows into what `arrange` made. `counts` are the target's video rows and its audio rows."""
    if [condition.kind for condition in conditions] != [condition.kind for condition in in_row_order(conditions)]:
        raise ValueError("List the conditions in the order of their rows: keyframes, guides, references.")
    positions, tags, text_rows = inputs["position_ids"], inputs["token_tags"], len(inputs["text_indices"])
    video, audio = positions[inputs["video_indices"][-counts[0] :]], positions[inputs["audio_indices"][-counts[1] :]]
    added = [part for c in conditions if isinstance(c, Guide) for part in guide_positions(c, video, audio, shape)]
    tag_of = itertools.cycle([MINIMAX_H3_VIDEO_TAG, MINIMAX_H3_AUDIO_TAG])
    place = text_rows + sum(c.kind in ("first", "last") for c in conditions) * counts[0] // shape[0]
    tags = torch.cat([tags[:place], *(tags.new_full((len(part),), next(tag_of)) for part in added), tags[place:]])
    return inputs | {
        "position_ids": torch.cat([positions[:place], *added, positions[place:]]),
        "token_tags": tags,
        "video_indices": text_rows + (tags[text_rows:] == MINIMAX_H3_VIDEO_TAG).nonzero()[:, 0],
        "audio_indices": text_rows + (tags[text_rows:] == MINIMAX_H3_AUDIO_TAG).nonzero()[:, 0],
    }


def segments_of(
    modality: Modality, indices: torch.Tensor, conditions: Sequence[AnyCondition], patch_size: tuple[int, int, int]
) -> Iterator[Segment]:
    """List one modality's segments: each condition's, and then the target's. `indices` are its rows' places."""
    start, (frames, height, width) = 0, patch_size
    for kind, video, audio in ((c.kind, c.video, c.audio) for c in conditions):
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
    conditions: Sequence[AnyCondition] = (),
    video_row_times: torch.Tensor | None = None,
    audio_row_times: torch.Tensor | None = None,
) -> dict[str, Any]:
    """Build the keyword arguments of one forward call: the stock ones, and `layout`, which says where each part lies.

    In `video_rows` and `audio_rows` the conditions come first. `latent_shape` is the target's (frames, height, width).
    Row times give each of the target's rows a time of its own. The text always has `video_time`.
    """
    audio_latents = len(audio_rows) // MINIMAX_H3_AUDIO_CHANNELS
    audio_latents -= sum(c.audio.shape[-1] for c in conditions if c.audio is not None)
    known_to_stock = [condition for condition in conditions if not isinstance(condition, Guide)]
    inputs = arrange(text.tags, latent_shape, audio_latents, patch_size, known_to_stock)
    if len(known_to_stock) < len(conditions):
        counts = math.prod(latent_shape) // math.prod(patch_size), MINIMAX_H3_AUDIO_CHANNELS * audio_latents
        inputs = with_guides(inputs, conditions, latent_shape, counts)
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
