"""Decoded media, and the part of a file that it comes from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from h3core.geometry import FPS

__all__ = ["Clip"]

DECODING_VERSION = 1  # raise it when the same file and cut would give other pixels or samples
Box = tuple[int, int, int, int]  # left, top, width, height


@dataclass(frozen=True)
class Clip:
    """Frames at 24 fps, with their sound."""

    frames: np.ndarray  # uint8 (frames, height, width, 3)
    sound: np.ndarray | None = None  # float32 (2, samples)
    sample_rate: int = 32_000


@dataclass(frozen=True)
class Cut:
    """What to take from a file, and at which size."""

    start: float  # seconds after the first frame
    num_frames: int
    height: int
    width: int
    frame_stride: int = 1
    crop: Box | None = None  # in the picture as a player shows it

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.num_frames, self.height, self.width

    @property
    def seconds(self) -> float:
        """How much of the file it covers."""
        return self.num_frames * self.frame_stride / FPS

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Cut:
        return replace(cls(**plain), crop=plain["crop"] and tuple(plain["crop"]))
