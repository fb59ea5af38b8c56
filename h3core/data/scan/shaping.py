"""Shape an entry into items."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from h3core.data import conditions
from h3core.data.config import DataConfig
from h3core.data.guides import SILENCE, with_guides
from h3core.data.items import Item, Span, decode_frames, sound_of
from h3core.data.masks import inpaint_mask_for, mask_for
from h3core.data.sources.entries import Entry
from h3core.errors import DataError
from h3core.files import digest
from h3core.geometry import FPS, Geometry
from h3core.media.audio import sound_duration
from h3core.media.clip import DECODING_VERSION, Box, Cut
from h3core.media.container import is_sound, sound_tracks
from h3core.media.picture import media_digest, picture_digest, probe_picture
from h3core.media.video import Picture
from h3core.packing import Kind

SHAPING_VERSION = 3  # raise it when the same files would give other items. They are then inspected, not encoded, again
MAX_MISSING = 0.25  # seconds of an item that its track may lack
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
    audio_track: int | None = None
    pad_sound: bool = False

    @classmethod
    def of(cls, entry: Entry, config: DataConfig, geometry: Geometry) -> Shaping:
        sizes = (config.reference_geometry(geometry), config.resolution, config.aspect_buckets, config.num_frames)
        choices = (config.long_clips, config.max_windows, config.keyframe_shares())
        stride, track = entry.frame_stride or config.frame_stride, entry.audio_track or config.audio_track
        pad_sound = config.pad_sound if entry.pad_sound is None else entry.pad_sound
        return cls(*sizes, *choices, stride, entry.start, entry.end, entry.crop, track, pad_sound)

    def span(self, duration: float) -> Span | None:
        return Span(self.start, min(self.end or math.inf, duration), duration) if duration else None

    def cuts(self, picture: Picture) -> list[Cut]:
        size = frame_size(picture, self.crop, self.resolution, self.aspect_buckets, self.geometry)
        if not picture.duration:
            return [Cut(0.0, 1, *size, crop=self.crop)]
        if self.start >= picture.duration:
            raise DataError(f"its start ({self.start:g} s) is past its end ({picture.duration:.2f} s)")
        seconds = min(self.end or math.inf, picture.duration) - self.start
        available = math.ceil(round(seconds * FPS) / self.frame_stride)
        length = 1 if self.num_frames == 1 else self.geometry.longest_fit(min(available, self.num_frames))
        if not length:
            least = self.geometry.latents_per_chunk
            raise DataError(f"it has {available} frames at {FPS} fps, but a clip needs {least}; use a longer one")
        spare = max(0, available - length)
        offsets = [spare // 2 if self.long_clips == "middle" else 0]
        if self.long_clips == "windows":
            offsets = list(range(0, spare + 1, length))
            if self.max_windows and self.max_windows < len(offsets):
                offsets = np.linspace(0, spare, self.max_windows).round().astype(int).tolist()
        starts = [self.start + offset * self.frame_stride / FPS for offset in offsets]
        return [Cut(start, length, *size, self.frame_stride, self.crop) for start in starts]

    def track_of(self, path: Path) -> dict[str, Any]:
        """Give an item's fields for the sound track that is chosen in a file."""
        tracks = sound_tracks(path)
        is_usual = self.audio_track == tracks.usual or len(tracks.names) < 2
        note = tracks.note(self.audio_track, "audio_track")
        return {"audio_track": None if is_usual else self.audio_track, "track_note": note}


def frame_size(
    picture: Picture, crop: Box | None, resolution: tuple[int, int], aspect_buckets: bool, geometry: Geometry
) -> tuple[int, int]:
    width, height = crop[2:] if crop else (picture.width, picture.height)
    return geometry.bucket(resolution, width / height) if aspect_buckets else resolution


def black_canvas(resolution: tuple[int, int], geometry: Geometry) -> tuple[int, int]:
    """Choose the size of the black picture that stands beside sound alone."""
    return min(resolution, geometry.bucket((BLACK_CANVAS, BLACK_CANVAS), resolution[1] / resolution[0]), key=math.prod)


def shape(entry: Entry, shaping: Shaping) -> list[Item]:
    """Decodes each cut once at a small size, so that a damaged file is found before any encoder loads."""
    assert entry.path
    if entry.sound_alone or is_sound(entry.path):
        items = sound_items(entry.path, shaping)
    else:
        items = picture_items(entry, entry.path, shaping)
    if entry.guides:
        items = with_guides(items, entry, shaping.geometry)
    cut = items[0].cut
    target = (cut.num_frames, *((cut.height, cut.width) if items[0].has_video else shaping.resolution))
    references = conditions.references(entry.references, target, shaping.geometry, entry.reference_sounds)
    return [replace(item, conditions=item.conditions + references) for item in items]


def picture_items(entry: Entry, path: Path, shaping: Shaping) -> list[Item]:
    picture, geometry, content = probe_picture(path), shaping.geometry, picture_digest(path)
    sound_contents = (media_digest(path), media_digest(entry.audio_path) if entry.audio_path else None)
    items, audio_path, inpaint = [], str(entry.audio_path) if entry.audio_path else None, entry.inpaint_mask
    track = shaping.track_of(entry.audio_path or path) if shaping.num_frames > 1 else {}
    for cut in shaping.cuts(picture):
        video_id = digest(DECODING_VERSION, content, asdict(cut))
        item = Item("", str(path), cut, video_id, None, picture, audio_path, span=shaping.span(picture.duration))
        decode_frames(replace(item, cut=replace(cut, height=16, width=16)))
        if cut.num_frames > 1 and cut.frame_stride == 1:
            item = with_sound(replace(item, **track), sound_contents, geometry)
        items.append(
            replace(
                item,
                conditions=keyframes(entry, item, content) if shaping.keyframe_shares else (),
                keyframe_shares=shaping.keyframe_shares,
                mask=mask_for(entry.mask, picture, cut, geometry) if entry.mask else None,
                inpaint_mask=inpaint_mask_for(inpaint, picture, cut, geometry) if inpaint else None,
            )
        )
    return items


def with_sound(item: Item, contents: tuple[str, str | None], geometry: Geometry) -> Item:
    """The item with its `audio_id`, unless it is silent or too much of its sound is missing."""
    sound = sound_of(item, geometry)
    if sound is None:
        return item
    if sound.missing > min(MAX_MISSING, item.cut.seconds / 2):
        return replace(item, lacks_sound=True)
    if np.abs(sound.samples).max() <= SILENCE:
        return item
    audio_id = digest(DECODING_VERSION, *contents, item.cut.start, item.cut.num_frames)
    if item.audio_track or item.sound_seconds:
        audio_id = digest(audio_id, item.audio_track, item.sound_seconds)
    return replace(item, audio_id=digest(audio_id, "steadied") if sound.steadied else audio_id)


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


def sound_items(path: Path, shaping: Shaping) -> list[Item]:
    """Inference always has video rows, so sound alone gets a small black picture that is context only."""
    geometry, (height, width) = shaping.geometry, shaping.resolution
    if shaping.num_frames == 1:
        raise DataError("it is sound alone, and num_frames is 1; give it to a trainer of clips")
    if not (duration := sound_duration(path, math.inf, shaping.audio_track)):
        raise DataError("it has no sound; replace or remove it")
    canvas = black_canvas(shaping.resolution, geometry)
    shaping = replace(shaping, resolution=canvas, aspect_buckets=False, frame_stride=1, crop=None)
    content, items = media_digest(path), []
    seconds, track = min(shaping.end or math.inf, duration) - shaping.start, shaping.track_of(path)
    padded = geometry.padded_length(seconds) if shaping.pad_sound and seconds > 0 else math.inf
    if padded <= shaping.num_frames:
        cuts = [Cut(shaping.start, int(padded), *canvas)]
    else:
        cuts = shaping.cuts(Picture(width, height, duration))
    for cut in cuts:
        item = Item("", str(path), cut, digest("black", cut.num_frames, canvas), None, span=shaping.span(duration))
        is_padded = cut.num_frames == padded and cut.seconds - seconds > 0.002  # manifests round their times
        item = replace(item, sound_seconds=seconds if is_padded else None, **track)
        items.append(with_sound(item, (content, content), geometry))
    audible, has_gaps = [item for item in items if item.has_audio], any(item.lacks_sound for item in items)
    if not audible:
        raise DataError(
            f"it {'has a long gap' if has_gaps else 'is silent'} where it would be trained; trim or remove it"
        )
    return [replace(item, lacks_sound=has_gaps) for item in audible]  # so that the lost windows are named
