"""Shape an entry into items: exactly the frames and sound that will be trained."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from h3core.data.config import DataConfig
from h3core.data.entries import Entry
from h3core.errors import DataError
from h3core.files import digest, file_digest
from h3core.geometry import FPS, Geometry
from h3core.media.audio import read_sound
from h3core.media.clip import Clip, Cut
from h3core.media.container import IMAGE_SUFFIXES
from h3core.media.image import probe_image, read_image
from h3core.media.video import Picture, probe_video, read_frames

DECODING_VERSION = 1  # raise it when the same file and cut would give other pixels or samples
SILENCE = 1e-4  # -80 dB: the empty track that editors add must not teach the model silence


@dataclass(frozen=True, slots=True)
class Item:
    file: str
    path: str
    cut: Cut
    video_id: str  # a digest of the content and the cut
    audio_id: str | None  # None without sound
    picture: Picture | None = None  # None for a row of latents
    audio_path: str | None = None
    row: int | None = None  # of a Parquet file of latents
    text_id: str | None = None  # that row's own embedding of `captions[0]`
    captions: tuple[str, ...] = ()
    group: int = 0
    repeats: int = 1

    @property
    def has_audio(self) -> bool:
        return self.audio_id is not None

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Item:
        cut = Cut(**plain["cut"] | {"crop": plain["cut"]["crop"] and tuple(plain["cut"]["crop"])})
        picture = plain["picture"] and Picture(**plain["picture"])
        return replace(cls(**plain), cut=cut, picture=picture, captions=tuple(plain["captions"]))


@dataclass(frozen=True)
class Shaping:
    """Everything besides the files that decides an entry's items."""

    geometry: Geometry
    resolution: tuple[int, int]
    aspect_buckets: bool
    num_frames: int
    long_clips: str
    max_windows: int | None
    frame_stride: int
    start: float
    end: float | None
    crop: tuple[int, int, int, int] | None

    @classmethod
    def of(cls, entry: Entry, config: DataConfig, geometry: Geometry) -> Shaping:
        from_config = (
            config.resolution,
            config.aspect_buckets,
            config.num_frames,
            config.long_clips,
            config.max_windows,
        )
        return cls(
            geometry, *from_config, entry.frame_stride or config.frame_stride, entry.start, entry.end, entry.crop
        )

    def cuts(self, picture: Picture) -> list[Cut]:
        width, height = self.crop[2:] if self.crop else (picture.width, picture.height)
        size = self.geometry.bucket(self.resolution, width / height) if self.aspect_buckets else self.resolution
        if not picture.duration:
            return [Cut(0.0, 1, *size, crop=self.crop)]
        if self.start >= picture.duration:
            raise DataError(f"its start ({self.start:g} s) is past its end ({picture.duration:.2f} s)")
        seconds = min(self.end or math.inf, picture.duration) - self.start
        available = math.ceil(round(seconds * FPS) / self.frame_stride)
        length = 1 if self.num_frames == 1 else self.geometry.longest_fit(min(available, self.num_frames))
        if not length:
            least = self.geometry.latents_per_chunk
            raise DataError(f"it gives {available} frames at {FPS} fps, and a clip needs {least}; use a longer one")
        spare = max(0, available - length)
        offsets = [spare // 2 if self.long_clips == "middle" else 0]
        if self.long_clips == "windows":
            offsets = list(range(0, spare + 1, length))
            if self.max_windows and self.max_windows < len(offsets):
                offsets = np.linspace(0, spare, self.max_windows).round().astype(int).tolist()
        starts = [self.start + offset * self.frame_stride / FPS for offset in offsets]
        return [Cut(start, length, *size, self.frame_stride, self.crop) for start in starts]


def shape(path: Path, audio_path: Path | None, shaping: Shaping) -> list[Item]:
    """Decodes each cut once at a small size, so that a damaged file is found before any encoder loads."""
    picture = probe_image(path) if is_image(path) else probe_video(path)
    content = file_digest(path)
    sound_content = file_digest(audio_path) if audio_path else None
    items = []
    for cut in shaping.cuts(picture):
        video_id = digest(DECODING_VERSION, content, asdict(cut))
        audio_id = digest(DECODING_VERSION, content, sound_content, cut.start, cut.num_frames)
        item = Item("", str(path), cut, video_id, audio_id, picture, str(audio_path) if audio_path else None)
        decode_frames(replace(item, cut=replace(cut, height=16, width=16)))
        sound = decode_sound(item, shaping.geometry) if cut.num_frames > 1 and cut.frame_stride == 1 else None
        items.append(item if sound is not None and np.abs(sound).max() > SILENCE else replace(item, audio_id=None))
    return items


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def decode_frames(item: Item) -> np.ndarray:
    path = Path(item.path)
    assert item.picture is not None
    return read_image(path, item.cut) if is_image(path) else read_frames(path, item.picture, item.cut)


def decode_sound(item: Item, geometry: Geometry) -> np.ndarray | None:
    if not item.has_audio or item.picture is None:
        return None
    samples, rate = geometry.audio_samples(item.cut.num_frames), geometry.sample_rate
    if item.audio_path:
        return read_sound(Path(item.audio_path), item.cut.start, samples, rate, separate=True)
    return read_sound(Path(item.path), item.picture.origin + item.cut.start, samples, rate)


def decode(item: Item, geometry: Geometry) -> Clip:
    """What the encoders get."""
    return Clip(decode_frames(item), decode_sound(item, geometry), geometry.sample_rate)
