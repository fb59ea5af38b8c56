"""Turn a file into a guide: cut it exactly as its clip is cut, or as a prompt asks."""

from __future__ import annotations

import logging
import math
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from h3core.data.conditions import about
from h3core.data.items import GuideItem, Item, decode_frames, sound_of
from h3core.data.masks import framed_like
from h3core.data.sources.entries import Entry
from h3core.errors import DataError
from h3core.files import digest
from h3core.geometry import AUDIO_LATENTS_PER_SECOND, FPS, Geometry
from h3core.media.audio import sound_duration
from h3core.media.clip import DECODING_VERSION, Cut
from h3core.media.container import is_sound
from h3core.media.picture import media_digest, picture_digest, probe_picture
from h3core.media.video import Picture

logger = logging.getLogger(__name__)

SILENCE = 1e-4  # -80 dB: the empty track that editors add must not teach the model silence
VIDEO_SLACK = 1.5 / FPS  # seconds by which a whole guide's length may differ: two frame rates never end together
SOUND_SLACK = 0.1  # encoders pad sound
Length = tuple[Picture | None, float]


def length_of(path: Path) -> Length:
    """Find a file's picture, if it has one, and its seconds. A still has 0."""
    if is_sound(path):
        if not (seconds := sound_duration(path)):
            raise DataError("it has no sound; replace it")
        return None, seconds
    picture = probe_picture(path)
    return picture, picture.duration


def guide_from(
    path: Path, length: Length, cut: Cut, frame: int, target_frames: int, with_sound: bool, geometry: Geometry
) -> GuideItem:
    """Make a guide of `cut` of a file, at the target's `frame`. Its frames and its sound are cut by ComfyUI's rules."""
    (picture, seconds), video = length, None
    if picture:
        kept = replace(cut, num_frames=geometry.longest_fit(cut.num_frames) or 1)
        video = Item(
            path.name, str(path), kept, digest(DECODING_VERSION, picture_digest(path), asdict(kept)), None, picture
        )
        decode_frames(replace(video, cut=replace(kept, height=16, width=16)))  # damage shows before any encoder loads
    room = math.floor(geometry.audio_latents(target_frames) - frame * AUDIO_LATENTS_PER_SECOND / FPS + 1e-6)
    if not seconds or cut.frame_stride > 1 or (picture and (not with_sound or target_frames == 1)):
        return GuideItem(frame, video)
    audio_id = digest(DECODING_VERSION, "guide", media_digest(path), cut.start, cut.num_frames)
    audio = Item(path.name, str(path), cut, "", audio_id, picture)
    sound = sound_of(audio, geometry)
    if picture and (sound is None or np.abs(sound.samples).max() <= SILENCE):
        return GuideItem(frame, video)
    return GuideItem(frame, video, audio, min(room, geometry.audio_latents(cut.num_frames)))


def guide_for_item(path: Path, entry: Entry, item: Item, geometry: Geometry) -> GuideItem | None:
    """Cut a clip's guide as one of its items is cut. None if the guide lies outside that item."""
    with about("guide", path):
        length = length_of(path)
        (picture, seconds), cut, stride = length, item.cut, item.cut.frame_stride
        if picture and not item.picture:
            raise DataError("it has a picture, but the clip is sound alone; give a sound")
        if not picture and (stride > 1 or cut.num_frames == 1):
            raise DataError("it is a sound, which a still, or a clip with a frame_stride, cannot follow")
        if picture and item.picture:
            cut = framed_like(picture, item.picture, cut)
        # The frame of the guide that lies at the item's first frame. It is negative if the guide starts later.
        offset = cut.start - start_in_file(entry, item, seconds, VIDEO_SLACK if picture else SOUND_SLACK)
        frame = max(0, math.ceil(round(-offset * FPS) / stride))
        start = offset + frame * stride / FPS
        count = min(cut.num_frames - frame, math.ceil((max(1, round(seconds * FPS)) - round(start * FPS)) / stride))
        if seconds and entry.guide_frame is None:  # it is whole, although its last frame may be a little short
            count = cut.num_frames
        if count < 1:
            return None
        cut = replace(cut, start=max(0.0, start) if seconds else 0.0, num_frames=count)
        return guide_from(path, length, cut, frame, item.cut.num_frames, entry.guide_sound, geometry)


def start_in_file(entry: Entry, item: Item, seconds: float, slack: float) -> float:
    """Find the time in the clip's file at which its guide starts. A whole guide must be as long as the clip."""
    start, end, whole = item.span or (0.0, 1 / FPS, 1 / FPS)
    if entry.guide_frame is not None or not seconds:
        frame = entry.guide_frame or 0
        return start + (frame if frame >= 0 else round((end - start) * FPS) + frame) / FPS
    if abs(seconds - whole) <= slack:
        return 0.0
    if abs(seconds - (end - start)) <= slack:
        return start
    raise DataError(
        f"it is {seconds:.2f} s long, but the clip is {end - start:.2f} s, so the two may be out of step; "
        "make them equally long, or set guide_frame to the frame at which the guide starts"
    )


def with_guides(items: list[Item], entry: Entry, geometry: Geometry) -> list[Item]:
    """Give an entry's items their guides. Windows that no guide reaches are left out."""
    found = ([guide_for_item(path, entry, item, geometry) for path in entry.guides] for item in items)
    guided = [
        replace(item, guides=tuple(filter(None, own))) for item, own in zip(items, found, strict=True) if any(own)
    ]
    if not guided:
        where = f"at frame {entry.guide_frame or 0}"
        raise DataError(
            f"its guide, {where}, lies outside the frames that are trained; change guide_frame or num_frames"
        )
    return guided


def guide_for_prompt(
    path: Path, frame: int, shape: tuple[int, int, int], with_sound: bool, geometry: Geometry
) -> GuideItem:
    """Read a guide for a sample of `shape`: frames, height and width. Its picture is cropped to that."""
    with about("guide", path):
        length = length_of(path)
        frames, (_, seconds) = shape[0], length
        if not -frames <= frame < frames:
            raise DataError(f"its frame {frame} lies outside the sample's {frames} frames")
        frame %= frames
        offered = max(1, round(seconds * FPS))
        cut = Cut(0.0, min(offered, frames - frame), *shape[1:])
        guide = guide_from(path, length, cut, frame, frames, with_sound, geometry)
        if (used := guide.num_frames or cut.num_frames) < offered:
            message = "Only the first %d of the %d frames of the guide %s are used, in a sample of %d frames. %s"
            rule = "A guide's picture has 17n + 5 frames. To change the sample's length, set validation_num_frames."
            logger.warning(message, used, offered, path, frames, rule)
        return guide
