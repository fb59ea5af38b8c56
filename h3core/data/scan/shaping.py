"""Shape an entry into items."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from h3core.data import conditions
from h3core.data.config import DataConfig
from h3core.data.items import Item, decode_frames, decode_sound
from h3core.data.masks import mask_for
from h3core.data.sources.entries import Entry
from h3core.errors import DataError
from h3core.files import digest, file_digest
from h3core.geometry import FPS, Geometry
from h3core.media.audio import sound_duration
from h3core.media.clip import DECODING_VERSION, Cut
from h3core.media.picture import probe_picture
from h3core.media.video import Picture
from h3core.packing import Kind

SILENCE = 1e-4  # -80 dB: the empty track that editors add must not teach the model silence
BLACK_CANVAS = 128  # the side of a square with the area of the black picture that stands beside sound alone


@dataclass(frozen=True)
class Shaping:
    """Everything besides the files that decides an entry's items."""

    geometry: Geometry
    resolution: tuple[int, int]
    aspect_buckets: bool
    num_frames: int
    long_clips: str = "start"
    max_windows: int | None = None
    keyframe_shares: tuple[tuple[str, float], ...] = ()
    frame_stride: int = 1
    start: float = 0.0
    end: float | None = None
    crop: tuple[int, int, int, int] | None = None

    @classmethod
    def of(cls, entry: Entry, config: DataConfig, geometry: Geometry) -> Shaping:
        sizes = (config.reference_geometry(geometry), config.resolution, config.aspect_buckets, config.num_frames)
        choices = (config.long_clips, config.max_windows, config.keyframe_shares())
        return cls(*sizes, *choices, entry.frame_stride or config.frame_stride, entry.start, entry.end, entry.crop)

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


def shape(entry: Entry, shaping: Shaping) -> list[Item]:
    """Decodes each cut once at a small size, so that a damaged file is found before any encoder loads."""
    assert entry.path
    content = file_digest(entry.path)
    if entry.path == entry.audio_path:
        items = sound_items(entry.path, content, shaping)
    else:
        items = picture_items(entry, entry.path, content, shaping)
    references = conditions.references(entry.references, items[0].cut.num_frames, shaping.geometry)
    return [replace(item, conditions=item.conditions + references) for item in items]


def picture_items(entry: Entry, path: Path, content: str, shaping: Shaping) -> list[Item]:
    picture, geometry = probe_picture(path), shaping.geometry
    sound_content = entry.audio_path and file_digest(entry.audio_path)
    items, audio_path = [], str(entry.audio_path) if entry.audio_path else None
    for cut in shaping.cuts(picture):
        video_id = digest(DECODING_VERSION, content, asdict(cut))
        audio_id = digest(DECODING_VERSION, content, sound_content, cut.start, cut.num_frames)
        item = Item("", str(path), cut, video_id, audio_id, picture, audio_path)
        decode_frames(replace(item, cut=replace(cut, height=16, width=16)))
        sounds = cut.num_frames > 1 and cut.frame_stride == 1 and is_audible(item, geometry)
        items.append(
            replace(
                item,
                audio_id=audio_id if sounds else None,
                conditions=keyframes(entry, item, content) if shaping.keyframe_shares else (),
                keyframe_shares=shaping.keyframe_shares,
                mask=mask_for(entry.mask, picture, cut, geometry) if entry.mask else None,
            )
        )
    return items


def keyframes(entry: Entry, item: Item, content: str) -> tuple[conditions.Source, ...]:
    """A still is not its own keyframe: there would be nothing to learn."""
    assert item.picture
    files: dict[Kind, Path | None] = {"first": entry.first_frame, "last": entry.last_frame}
    return tuple(
        conditions.keyframe_for_clip(kind, file, item.cut)
        if file
        else conditions.keyframe_of_clip(kind, Path(item.path), item.picture, item.cut, content)
        for kind, file in files.items()
        if file or item.cut.num_frames > 1
    )


def sound_items(path: Path, content: str, shaping: Shaping) -> list[Item]:
    """Inference always has video rows, so sound alone gets a small black picture that is context only."""
    geometry, (height, width) = shaping.geometry, shaping.resolution
    if shaping.num_frames == 1:
        raise DataError("it is sound alone, and num_frames is 1; give it to a trainer of clips")
    if not (duration := sound_duration(path)):
        raise DataError("it has no sound; replace or remove it")
    canvas = min(shaping.resolution, geometry.bucket((BLACK_CANVAS, BLACK_CANVAS), width / height), key=math.prod)
    shaping = replace(shaping, resolution=canvas, aspect_buckets=False, frame_stride=1, crop=None)
    items = [
        Item(
            "",
            str(path),
            cut,
            digest("black", cut.num_frames, canvas),
            digest(DECODING_VERSION, content, content, cut.start, cut.num_frames),
        )
        for cut in shaping.cuts(Picture(width, height, duration))
    ]
    if not (items := [item for item in items if is_audible(item, geometry)]):
        raise DataError("it is silent where it would be trained; trim or remove it")
    return items


def is_audible(item: Item, geometry: Geometry) -> bool:
    sound = decode_sound(item, geometry)
    return sound is not None and bool(np.abs(sound).max() > SILENCE)
