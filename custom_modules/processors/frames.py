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
    each side; null adds none. Offsets past the clip's ends are dropped.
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
        count = layout.latent_frames
        sizes = [layout.video_start, *[layout.rows_per_frame] * count]
        queries, keys, values = (tensor.split(sizes, dim=1) for tensor in (query, key, value))
        outputs = [super().attend(queries[0], key, value, layout)]
        for frame in range(count):
            parts = [0, *(other + 1 for other in self.visible(frame, count))]
            near_keys, near_values = (torch.cat([pieces[part] for part in parts], dim=1) for pieces in (keys, values))
            outputs.append(super().attend(queries[frame + 1], near_keys, near_values, layout))
        return torch.cat(outputs, dim=1)
