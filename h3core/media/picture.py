"""A still or a video, whichever the file is."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from h3core.media.clip import Cut
from h3core.media.container import is_image
from h3core.media.image import probe_image, read_image
from h3core.media.video import Picture, probe_video, read_frames


def probe_picture(path: Path) -> Picture:
    return probe_image(path) if is_image(path) else probe_video(path)


def read_picture(path: Path, picture: Picture, cut: Cut) -> np.ndarray:
    """uint8 (frames, height, width, 3)"""
    return read_image(path, cut) if is_image(path) else read_frames(path, picture, cut)
