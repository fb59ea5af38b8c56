"""Frame-sparse attention, as in Tune-A-Video."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch

from h3core.custom_modules.processors.attention import DenseAttention
from h3core.errors import ConfigError
from h3core.packing import PackedLayout

MOST_FRAMES = 1000  # latent ones; a clip of 15 seconds has about 100


class FrameAttention(DenseAttention):
    """Each latent video frame attends to chosen frames only. Text, condition and audio rows stay global, both ways.

    `frames` are `first`, `mid`, `last`, or offsets from the frame itself. `window` adds the frame and that many on
    each side; null adds none. Offsets past the clip's ends are dropped. A guide that covers the whole clip is not
    global: each of its frames counts as the target's frame of the same time.
    """

    exact = False
    splits = True
    needs_frames = True

    def __init__(
        self,
        frames: Sequence[int | Literal["first", "mid", "last"]] = ("first",),
        window: int | None = 2,
        backend: str | None = None,
    ) -> None:
        super().__init__(backend)
        if window is not None and not 0 <= window <= MOST_FRAMES:
            raise ConfigError("window", f"must be from 0 to {MOST_FRAMES}, or null, got {window}.")
        if len(frames) > MOST_FRAMES:
            raise ConfigError("frames", f"has {len(frames)} entries, but the limit is {MOST_FRAMES}.")
        self.frames = (*frames, *(() if window is None else range(-window, window + 1)))

    def visible(self, frame: int, count: int) -> list[int]:
        """The frames, of `count`, that `frame` attends to."""
        named = {"first": 0, "mid": (count - 1) // 2, "last": count - 1}
        chosen = {named[choice] if isinstance(choice, str) else frame + choice for choice in self.frames}
        return [other for other in range(count) if other in chosen]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        count, sizes, end = layout.latent_frames, [], 0
        for start in layout.aligned_starts:  # each video follows a stretch of global rows, which may be empty
            sizes += [start - end, *[layout.rows_per_frame] * count]
            end = start + layout.video_rows
        queries, keys, values = (tensor.split(sizes, dim=1) for tensor in (query, key, value))
        frame_of, outputs = [place % (count + 1) - 1 for place in range(len(sizes))], []  # -1 for global rows
        for frame, own in zip(frame_of, queries, strict=True):
            if frame >= 0:
                seen = {-1, *self.visible(frame, count)}
                parts = [place for place, other in enumerate(frame_of) if other in seen]
                near_keys, near_values = (torch.cat([pieces[i] for i in parts], dim=1) for pieces in (keys, values))
                outputs.append(super().attend(own, near_keys, near_values, layout))
            elif own.shape[1]:
                outputs.append(super().attend(own, key, value, layout))
        return torch.cat(outputs, dim=1)
