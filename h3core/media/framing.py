"""Turn, crop and scale a picture to a cut's size, without distorting it."""

from __future__ import annotations

from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from h3core.errors import DataError
from h3core.media.clip import Cut


class Orientation(NamedTuple):
    """Any quarter turn or mirror: transpose first, then flip."""

    transposed: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def of(cls, frame: av.VideoFrame) -> Orientation:
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), dtype=np.int32)[:5].tolist()  # x' = ax + cy, y' = bx + dy
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.swapaxes(0, 1) if self.transposed else pixels
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


class Framing:
    """How a picture shown at `width` x `height` fills a cut: shrink it to `size`, then `finish` it."""

    def __init__(self, width: float, height: float, cut: Cut) -> None:
        left, top, box_width, box_height = cut.crop or (0, 0, width, height)
        if left + box_width > width + 0.5 or top + box_height > height + 0.5:
            shown = f"{round(width)}x{round(height)}"
            raise DataError(f"its crop (left, top, width, height) = {cut.crop} reaches outside the {shown} picture")
        cover = max(cut.width / box_width, cut.height / box_height)
        shrink = min(cover, 1.0)  # enlarging waits until after the crop
        self.size = (max(1, round(width * shrink)), max(1, round(height * shrink)))
        self.target = (cut.width, cut.height)
        self.columns = centred((left + box_width / 2) * shrink, cut.width * shrink / cover, self.size[0])
        self.rows = centred((top + box_height / 2) * shrink, cut.height * shrink / cover, self.size[1])

    def finish(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels[self.rows, self.columns]
        if pixels.shape[1::-1] == self.target:
            return pixels
        return np.asarray(Image.fromarray(pixels).resize(self.target, Image.Resampling.BICUBIC))


def centred(centre: float, length: float, limit: int) -> slice:
    size = min(max(1, round(length)), limit)
    start = min(max(0, round(centre - size / 2)), limit - size)
    return slice(start, start + size)
