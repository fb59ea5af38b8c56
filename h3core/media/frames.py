"""A folder of numbered stills as one clip, at 24 fps."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from h3core.errors import DataError
from h3core.files import in_number_order
from h3core.geometry import FPS
from h3core.media.clip import Cut
from h3core.media.container import is_image
from h3core.media.image import probe_image, read_image
from h3core.media.video import Picture


def frame_files(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if is_image(file) and not file.name.startswith("."))
    return sorted(files, key=lambda file: in_number_order(file.name))


def are_numbered(files: list[Path]) -> bool:
    """Whether the names differ in nothing but a number at their end."""
    matches = [re.fullmatch(r"(.*?)\d+", file.stem) for file in files]
    return all(matches) and len({match[1] for match in matches if match}) == 1


def probe_frames(folder: Path) -> Picture:
    files = frame_files(folder)
    if len(files) < 2 or not are_numbered(files):
        raise DataError("it is a folder, but its files are not numbered frames; list its files one by one")
    first = probe_image(files[0])
    for file in files:
        if probe_image(file) != first:
            raise DataError(f"its frames {files[0].name} and {file.name} differ in size; make them equal")
    return replace(first, duration=len(files) / FPS, interval=1 / FPS)


def read_frame_folder(folder: Path, cut: Cut) -> np.ndarray:
    """Read a cut from a folder of frames, as uint8 (frames, height, width, 3)."""
    files, first = frame_files(folder), round(cut.start * FPS)
    numbers = (min(first + index * cut.frame_stride, len(files) - 1) for index in range(cut.num_frames))
    return np.concatenate([read_image(files[number], cut) for number in numbers])
