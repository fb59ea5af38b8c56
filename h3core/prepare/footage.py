"""A source file, and the pictures and sound that the models get of it."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from h3core.data.config import DataConfig
from h3core.data.scan.captions import own_captions
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import Finder, walk
from h3core.data.sources.layouts import read_layout
from h3core.data.sources.listing import files_of
from h3core.data.sources.manifest import MANIFEST_SUFFIXES
from h3core.data.sources.unused import describe_unused, unused_files
from h3core.errors import DataError
from h3core.files import digest
from h3core.geometry import FPS
from h3core.media.audio import read_sound, sound_duration
from h3core.media.clip import Cut
from h3core.media.container import is_sound
from h3core.media.frames import frame_files
from h3core.media.picture import probe_picture, read_picture
from h3core.media.video import Picture

logger = logging.getLogger(__name__)

RATE = 16_000  # Whisper's and the voice detector's


def list_source(source: Path) -> list[Entry]:
    """List the folder's samples by the rules of `train`, and warn about the other files."""
    config, finder, hidden = DataConfig(dataset_name=str(source), folder_repeats=False), Finder(), list[Path]()
    files = list(walk(source, None, hidden=hidden))
    layout = read_layout(source, files, config, finder)
    entries = [entry.with_side_files(finder) for entry in layout.entries]
    used = [*layout.read, *(file for entry in entries for file in files_of(entry, config, finder))]
    tables = (file for file in files if file.suffix.lower() in MANIFEST_SUFFIXES)
    reasons = layout.reasons | dict.fromkeys(tables, "tables, which `train` reads and `prepare` does not")
    for note in layout.notes:
        logger.warning("%s", note)
    if unused := unused_files(source, files + hidden, used, reasons):
        logger.warning("%s", describe_unused(str(source), unused, most_names=8))
    return entries


def version_of(entry: Entry) -> str:
    """Make a digest that changes when the entry's media do, but not when their folder is moved."""
    files = [file for path in entry.media_files() for file in (frame_files(path) if path.is_dir() else [path])]
    return digest(entry.file, [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])


@dataclass(frozen=True)
class Footage:
    name: str
    path: Path
    version: str
    seconds: float  # 0 for a still
    picture: Picture | None  # None for sound alone
    audio_path: Path | None = None
    captions: tuple[str, ...] = ()  # the user's own

    @classmethod
    def of(cls, entry: Entry) -> Footage:
        assert entry.path
        picture = None if is_sound(entry.path) else probe_picture(entry.path)
        seconds = picture.duration if picture else sound_duration(entry.path)
        if not picture and not seconds:
            raise DataError("it has no sound; replace or remove it")
        return cls(entry.file, entry.path, version_of(entry), seconds, picture, entry.audio_path, own_captions(entry))

    @property
    def frames(self) -> int:
        """Its length in frames at 24 fps. It rounds up only from 0.55 frames, so that `train` never finds fewer."""
        return math.floor(self.seconds * FPS + 0.45)

    def sound(self, start: float, end: float) -> np.ndarray | None:
        """Read mono sound at `RATE`, as float32 (samples,). Return None without a track."""
        count = max(1, round((end - start) * RATE))
        if self.audio_path or self.picture is None:
            sound = read_sound(self.audio_path or self.path, start, count, RATE, separate=True)
        elif self.seconds and not self.path.is_dir():
            sound = read_sound(self.path, self.picture.origin + start, count, RATE)
        else:
            sound = None
        return None if sound is None else sound.mean(axis=0)

    def images(self, start: float, end: float, count: int, longest_side: int) -> list[Image.Image]:
        """Read one frame from the middle of each of `count` equal parts of that time. A still gives one."""
        assert self.picture
        scale = min(1.0, longest_side / max(self.picture.width, self.picture.height))
        height, width = (max(1, round(side * scale)) for side in (self.picture.height, self.picture.width))
        stride = max(1, int((end - start) * FPS / count))
        cut = Cut(start + stride // 2 / FPS, count, height, width, stride) if self.seconds else Cut(0, 1, height, width)
        return [Image.fromarray(frame) for frame in read_picture(self.path, self.picture, cut)]
