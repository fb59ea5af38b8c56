"""Latents to the transformer's packed rows, through the stock pipeline's own builders."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from diffusers.modular_pipelines.minimax_h3.before_denoise import (
    MiniMaxH3PrepareLayoutStep,
    MiniMaxH3Ref2VAPrepareLayoutStep,
    MiniMaxH3SetTimestepsStep,
    patchify_video_latents,
)
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import (
    MINIMAX_H3_AUDIO_CHANNELS,
    MINIMAX_H3_AUDIO_TAG,
    MINIMAX_H3_VIDEO_TAG,
)

from h3core import stock
from h3core.errors import ProcessorError

__all__ = ["Condition", "PackedLayout", "Run", "Text", "audio_to_rows", "pack", "video_to_rows"]

CONDITION_TIME = 0.999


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


class Run(NamedTuple):
    """Neighbouring rows of one modality (0 video, 1 text, 2 audio) at one time."""

    length: int
    tag: int
    time_index: int


@dataclass(frozen=True)
class PackedLayout:
    """A packed sequence in plain integers. It ends with the target video: `latent_frames` x `rows_per_frame` rows."""

    runs: tuple[Run, ...]
    latent_frames: int
    rows_per_frame: int

    @property
    def video_rows(self) -> int:
        """The number of the target video's rows."""
        return self.latent_frames * self.rows_per_frame

    @property
    def num_rows(self) -> int:
        """The number of all rows."""
        return sum(run.length for run in self.runs)

    @property
    def video_start(self) -> int:
        """The first row of the target video. Text, conditions and audio come before it."""
        return self.num_rows - self.video_rows

    @classmethod
    def from_tensors(
        cls, token_tags: torch.Tensor, timestep_indices: torch.Tensor, position_ids: torch.Tensor
    ) -> PackedLayout:
        """Read the layout off the stock arguments. This waits for the device they are on."""
        pairs, lengths = torch.unique_consecutive(timestep_indices * 3 + token_tags, return_counts=True)
        runs = tuple(Run(n, pair % 3, pair // 3) for n, pair in zip(lengths.tolist(), pairs.tolist(), strict=True))
        # The target video is all that follows the target's sound, whatever times its rows have.
        last = list(itertools.takewhile(lambda run: run.tag == MINIMAX_H3_VIDEO_TAG, reversed(runs)))
        follows_sound = len(last) < len(runs) and runs[-len(last) - 1].tag == MINIMAX_H3_AUDIO_TAG
        video_rows = sum(run.length for run in (last if follows_sound else last[:1]))
        frames = len(torch.unique_consecutive(position_ids[len(position_ids) - video_rows :, 0]))
        return cls(runs, frames, video_rows // max(frames, 1))


def remember_sources(layout: PackedLayout, *tensors: torch.Tensor) -> None:
    """Note the tensors that a layout describes, so that a change to them shows without reading their values."""
    vars(layout)["sources"] = [(tensor, stock.changes_in_place(tensor)) for tensor in tensors]


def may_be_stale(layout: PackedLayout, *tensors: torch.Tensor) -> bool:
    """Whether these tensors were replaced or changed since `remember_sources`. A layout made by hand is trusted."""
    return any(
        tensor is not source or changes is None or stock.changes_in_place(tensor) != changes
        for tensor, (source, changes) in zip(tensors, vars(layout).get("sources", ()), strict=False)
    )


class RoutedLayout(PackedLayout):
    """The layout within routed blocks, where only some of the target video's rows are left, and so no whole frames."""

    def __init__(self, whole: PackedLayout, passing: torch.Tensor) -> None:
        runs, start = [], -whole.video_start  # counted within the target video, as `passing` is
        for run in whole.runs:
            if start < 0:
                runs.append(run)
            elif run.length == whole.video_rows:  # as usual, and then no value need be read
                runs.append(run._replace(length=len(passing)))
            elif count := int(((passing >= start) & (passing < start + run.length)).sum()):
                runs.append(run._replace(length=count))
            start += run.length
        vars(self).update(runs=tuple(runs), passing=len(passing))

    @property
    def video_rows(self) -> int:
        rows: int = self.passing
        return rows

    def __getattr__(self, name: str) -> Any:
        if name in ("latent_frames", "rows_per_frame"):
            raise ProcessorError(
                f"A processor read layout.{name} in a block that rows are routed past, where no frame is whole. "
                "Use it outside attn_config.routing.blocks only, or remove the routing."
            )
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"RoutedLayout(runs={self.runs})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RoutedLayout) and self.runs == other.runs

    def __hash__(self) -> int:
        return hash(self.runs)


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
) -> tuple[dict[str, torch.Tensor], int, int]:
    """The transformer's arguments that say where each row is, and how many video and audio rows are conditions.

    `latent_shape` is the target's (frames, height, width).
    """
    target = (*latent_shape, audio_latents, patch_size)
    target += (MINIMAX_H3_AUDIO_CHANNELS, MINIMAX_H3_AUDIO_TAG, MINIMAX_H3_VIDEO_TAG)
    kinds = tuple(condition.kind for condition in conditions)
    if set(kinds) <= {"first", "last"}:
        *tensors, video, audio = MiniMaxH3PrepareLayoutStep.build_packed_sequence(text_tags.cpu(), *target, kinds)
    else:
        *tensors, video, audio = MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence(
            text_tags.cpu(),
            conditions,
            [c.video[None] for c in conditions if c.video is not None],
            [audio_to_rows(c.audio) for c in conditions if c.audio is not None],
            *target,
        )
    names = ("position_ids", "token_tags", "video_indices", "audio_indices", "text_indices")
    return dict(zip(names, tensors, strict=True)), video, audio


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
) -> dict[str, Any]:
    """The keyword arguments of one forward call: the stock ones, and `layout`. The conditions' rows come first."""
    audio_latents = len(audio_rows) // MINIMAX_H3_AUDIO_CHANNELS
    audio_latents -= sum(c.audio.shape[-1] for c in conditions if c.audio is not None)
    inputs, given_video, given_audio = arrange(text.tags, latent_shape, audio_latents, patch_size, conditions)
    inputs["timestep"], inputs["timestep_indices"] = MiniMaxH3SetTimestepsStep.build_row_timesteps(
        inputs["video_indices"],
        inputs["audio_indices"],
        num_condition_video_rows=given_video,
        num_condition_audio_rows=given_audio,
        num_text_tokens=len(text.tags),
        video_timestep=video_time,
        audio_timestep=audio_time,
        condition_video_timestep=max(video_time, CONDITION_TIME),
        condition_audio_timestep=1.0,
    )
    layout = PackedLayout.from_tensors(inputs["token_tags"], inputs["timestep_indices"], inputs["position_ids"])
    inputs["hidden_states"], inputs["audio_hidden_states"] = video_rows[None], audio_rows[None]
    inputs["encoder_hidden_states"] = text.embeds[None]
    inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in inputs.items()}
    remember_sources(layout, inputs["token_tags"], inputs["timestep_indices"], inputs["position_ids"])
    return inputs | {"layout": layout}
