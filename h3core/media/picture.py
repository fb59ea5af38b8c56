"""A still, a video or a folder of frames, whichever the path is."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from h3core.files import digest, file_digest, file_stamp, once_per_file
from h3core.media.clip import Cut
from h3core.media.container import is_image, is_sound
from h3core.media.frames import frame_files, probe_frames, read_frame_folder
from h3core.media.image import has_16_bit_colour_key, probe_image, read_image
from h3core.media.video import Picture, has_side_alpha, probe_video, read_frames


def probe_picture(path: Path) -> Picture:
    if path.is_dir():
        return probe_frames(path)
    return probe_image(path) if is_image(path) else probe_video(path)


def read_picture(path: Path, picture: Picture, cut: Cut) -> np.ndarray:
    """Read a cut as uint8 (frames, height, width, 3)."""
    if path.is_dir():
        return read_frame_folder(path, cut)
    return read_image(path, cut) if is_image(path) else read_frames(path, picture, cut)


def media_stamp(path: Path) -> list[object]:
    """Return a stamp that changes whenever the file, or a frame in the folder, may have changed."""
    return [*map(file_stamp, frame_files(path))] if path.is_dir() else file_stamp(path)


def media_digest(path: Path) -> str:
    return digest([*map(digest_once, frame_files(path))]) if path.is_dir() else digest_once(path)


@once_per_file()
def digest_once(path: Path) -> str:
    """Hash a file only once. A manifest may cut one long file into hundreds of rows."""
    return file_digest(path)


def picture_digest(path: Path) -> str:
    """Hash a picture for cache keys. Two kinds get a mark, since old entries may show their hidden colour."""
    if path.is_dir() or is_sound(path):
        return media_digest(path)
    over_white = has_16_bit_colour_key(path) if is_image(path) else has_side_alpha(path)
    return digest(media_digest(path), "over white") if over_white else media_digest(path)
