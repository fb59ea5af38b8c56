"""A clip's poster, and a small copy of it where a browser cannot play its file as it will be trained."""

from __future__ import annotations

import math
import threading
from dataclasses import replace
from pathlib import Path

from PIL import Image

from h3core.data.items import Item, decode
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import MEDIA_SUFFIXES
from h3core.files import atomic, digest
from h3core.geometry import FPS, Geometry
from h3core.media.audio import sound_duration
from h3core.media.clip import Cut
from h3core.media.container import best_video, is_sound, open_media
from h3core.media.picture import media_stamp, probe_picture, read_picture
from h3core.media.video import Picture
from h3core.media.write import write_mp4
from h3core.ui.folder import Refused

POSTER_SIDE, PREVIEW_SIDE, PREVIEW_SECONDS = 480, 384, 20
PLAYABLE = {".mp4": ("h264", "av1", "vp9"), ".m4v": ("h264",), ".webm": ("vp8", "vp9", "av1")}
DECODERS = threading.Semaphore(2)


def footage_of(entry: Entry) -> Path:
    """Return a clip's file, if it is footage. A manifest may name any file at all."""
    path = entry.path
    if path is None or not (path.is_dir() or (path.is_file() and path.resolve().suffix.lower() in MEDIA_SUFFIXES)):
        raise Refused(f"{entry.file} is missing, or is no footage.", 404)
    return path


def plays_as_it_is(entry: Entry) -> bool:
    path = footage_of(entry)
    if path.suffix.lower() not in PLAYABLE or path.is_dir() or entry.audio_path or entry.crop or entry.sound_alone:
        return False
    with open_media(path) as container:
        video, sounds = best_video(container).codec_context, container.streams.audio
        is_usual = video.codec.canonical_name in PLAYABLE[path.suffix.lower()] and video.pix_fmt in (
            "yuv420p",
            "yuvj420p",
        )
        names = [own.codec_context.codec.canonical_name if own.codec_context else "" for own in sounds]
        has_one_of_each = len(container.streams.video) == 1 and len(names) < 2
    is_usual = is_usual and set(names) <= {"aac", "mp3", "opus", "vorbis"}
    return is_usual and has_one_of_each and abs(probe_picture(path).origin) < 0.05


def size_within(entry: Entry, picture: Picture, side: int) -> tuple[int, int]:
    width, height = entry.crop[2:] if entry.crop else (picture.width, picture.height)
    scale = min(1.0, side / max(width, height))
    return max(2, round(height * scale / 2) * 2), max(2, round(width * scale / 2) * 2)


def stored_as(folder: Path, entry: Entry, suffix: str) -> Path:
    stamps = [media_stamp(path) for path in (footage_of(entry), entry.audio_path) if path and path.exists()]
    return folder / (digest(stamps, entry.start, entry.end, entry.crop, entry.audio_track) + suffix)


def poster(folder: Path, entry: Entry) -> Path:
    path, target = footage_of(entry), stored_as(folder, replace(entry, end=None), ".jpg")
    if not target.exists():
        with DECODERS, atomic(target) as partial:
            picture = probe_picture(path)
            cut = Cut(min(entry.start, picture.duration), 1, *size_within(entry, picture, POSTER_SIDE), crop=entry.crop)
            Image.fromarray(read_picture(path, picture, cut)[0]).save(partial, "JPEG", quality=85)
    return target


def preview(folder: Path, entry: Entry) -> Path:
    """Write the first `PREVIEW_SECONDS` of a clip as a small MP4, with the sound that training reads."""
    path, target = footage_of(entry), stored_as(folder, entry, ".mp4")
    if not target.exists():
        with DECODERS:
            picture = None if entry.sound_alone or is_sound(path) else probe_picture(path)
            whole = picture.duration if picture else sound_duration(path)
            seconds = min(min(entry.end or math.inf, whole) - entry.start, PREVIEW_SECONDS)
            if seconds <= 0:
                raise Refused(f"There is nothing to play from {entry.start:g} s, since the file lasts {whole:.2f} s.")
            size = size_within(entry, picture, PREVIEW_SIDE) if picture else (36, 64)
            cut = Cut(entry.start, max(1, round(seconds * FPS)), *size, crop=entry.crop)
            sound_file = str(entry.audio_path) if entry.audio_path else None
            item = Item(entry.file, str(path), cut, "", "", picture, sound_file, audio_track=entry.audio_track)
            write_mp4(target, decode(item, Geometry()))
    return target
