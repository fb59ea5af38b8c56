"""Where each part of a packed sequence lies, in plain integers that can be read without waiting for the device."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MINIMAX_H3_AUDIO_TAG, MINIMAX_H3_VIDEO_TAG

from h3core import stock
from h3core.errors import ProcessorError


class Run(NamedTuple):
    """Neighbouring rows of one modality (0 video, 1 text, 2 audio) at one time."""

    length: int
    tag: int
    time_index: int


class Segment(NamedTuple):
    """One part of a sequence: the text, or the picture or sound of one condition or of the target.

    Attributes:
        role: `prompt`, `target`, or the `kind` of a condition.
        modality: `text`, `video` or `audio`.
        in_sequence: its rows among all rows, as a processor gets them.
        in_modality: its rows among those of its modality, as the transformer takes and returns them.
    """

    role: str
    modality: Literal["text", "video", "audio"]
    in_sequence: range
    in_modality: range


@dataclass(frozen=True)
class PackedLayout:
    """A packed sequence in plain integers. It ends with the target video: `latent_frames` x `rows_per_frame` rows.

    `segments` says where each part lies. It is empty for inputs that `pack` did not make, such as the stock pipeline's.
    """

    runs: tuple[Run, ...]
    latent_frames: int
    rows_per_frame: int
    segments: tuple[Segment, ...] = field(default=(), compare=False)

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

    @property
    def aligned_starts(self) -> list[int]:
        """The first rows of the target video and of each guide that covers all of it, in the sequence's order."""
        guides = (part.in_sequence for part in self.segments if (part.role, part.modality) == ("guide", "video"))
        return [*(rows.start for rows in guides if len(rows) == self.video_rows), self.video_start]

    @classmethod
    def from_tensors(
        cls, token_tags: torch.Tensor, timestep_indices: torch.Tensor, position_ids: torch.Tensor
    ) -> PackedLayout:
        """Work out the layout of inputs that come without one. This waits for the device that they are on."""
        runs = runs_of(token_tags, timestep_indices)
        # In H3's order, the target video is all that follows the target's sound, whatever times its rows have.
        last = list(itertools.takewhile(lambda run: run.tag == MINIMAX_H3_VIDEO_TAG, reversed(runs)))
        follows_sound = len(last) < len(runs) and runs[-len(last) - 1].tag == MINIMAX_H3_AUDIO_TAG
        video_rows = sum(run.length for run in (last if follows_sound else last[:1]))
        frames = len(torch.unique_consecutive(position_ids[len(position_ids) - video_rows :, 0]))
        return cls(runs, frames, video_rows // max(frames, 1))


def runs_of(token_tags: torch.Tensor, timestep_indices: torch.Tensor) -> tuple[Run, ...]:
    pairs, lengths = torch.unique_consecutive(timestep_indices * 3 + token_tags, return_counts=True)
    return tuple(Run(n, pair % 3, pair // 3) for n, pair in zip(lengths.tolist(), pairs.tolist(), strict=True))


def describing(layout: PackedLayout, *tensors: torch.Tensor) -> PackedLayout:
    """Note the tensors that a layout describes, so that a change to them shows without reading their values."""
    vars(layout)["sources"] = [(tensor, stock.changes_in_place(tensor)) for tensor in tensors]
    return layout


def current_layout(
    layout: PackedLayout | None, token_tags: torch.Tensor, timestep_indices: torch.Tensor, position_ids: torch.Tensor
) -> PackedLayout:
    """Bring a layout up to date with tensors that may have changed since `pack`. One made by hand is trusted."""
    tensors = token_tags, timestep_indices, position_ids
    if layout is None:
        return describing(PackedLayout.from_tensors(*tensors), *tensors)
    has_changed = any(
        tensor is not source or changes is None or stock.changes_in_place(tensor) != changes
        for tensor, (source, changes) in zip(tensors, vars(layout).get("sources", ()), strict=False)
    )
    if position_ids.is_meta or not has_changed:
        return layout
    if layout.num_rows != len(position_ids):
        return current_layout(None, *tensors)
    return describing(replace(layout, runs=runs_of(token_tags, timestep_indices)), *tensors)


class RoutedLayout(PackedLayout):
    """The layout within routed blocks, where only some of the target video's rows are left, and so no whole frames."""

    def __init__(self, whole: PackedLayout, passing: torch.Tensor) -> None:
        in_order = cache(lambda: sorted(passing.tolist()))
        starts, size = whole.aligned_starts, whole.video_rows

        def place_of(row: int) -> int:
            """Count the rows before this one that pass. Usually no value of `passing` need be read for that."""
            counts = (min(row - start, size) for start in starts if row > start)
            return row - sum(n - (len(passing) if n == size else bisect_left(in_order(), n)) for n in counts)

        ends = [0, *map(place_of, itertools.accumulate(run.length for run in whole.runs))]
        runs = (run._replace(length=b - a) for run, (a, b) in zip(whole.runs, itertools.pairwise(ends), strict=True))
        vars(self).update(runs=tuple(run for run in runs if run.length), passing=len(passing))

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
