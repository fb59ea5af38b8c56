"""Read a scene back from pixels and sound. It knows the world's rules, and nothing of any model."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from h3core.media.audio import read_sound
from h3core.media.clip import Clip, Cut
from h3core.media.video import probe_video, read_frames
from h3core.mini import world

PITCH_TOLERANCE = 0.06  # about a semitone
COLOUR_TOLERANCE = 90.0  # in RGB; the nearest two colours are 170 apart
QUIET = 0.05


@dataclass(frozen=True)
class Reading:
    """What the scorer finds in a clip. A field is None where it shows nothing that the world has a name for."""

    colour: str | None
    shape: str | None
    motion: str | None
    pitch: str | None
    offset: float | None  # frames from a hit to its tone, for the worst hit or tone in the clip

    @property
    def in_sync(self) -> bool:
        """Whether every tone is within two frames of its hit."""
        return self.offset is not None and abs(self.offset) <= 2

    def shows(self, **attributes: str) -> bool:
        """Whether it has all of these, as in `shows(colour="red", shape="circle")`."""
        return all(getattr(self, name) == value for name, value in attributes.items())


def read_file(path: str | os.PathLike[str]) -> Reading:
    """Score a video file."""
    return read_clip(load_clip(path))


def load_clip(path: str | os.PathLike[str]) -> Clip:
    """A whole video, at the world's size."""
    picture = probe_video(path := Path(path))
    count = max(1, round(picture.duration * world.FPS))
    frames = read_frames(path, picture, Cut(0.0, count, world.SIZE, world.SIZE))
    sound = read_sound(path, picture.origin, round(count / world.FPS * world.SAMPLE_RATE), world.SAMPLE_RATE)
    return Clip(frames, sound, world.SAMPLE_RATE)


def read_clip(clip: Clip) -> Reading:
    mono = np.zeros(1) if clip.sound is None else clip.sound.mean(axis=0)
    pitch = read_pitch(mono, clip.sample_rate)
    contrast = np.linalg.norm(clip.frames - np.array(world.BACKGROUND, dtype=np.float32), axis=-1)
    masks = contrast > max(60.0, 0.5 * np.percentile(contrast, 98))
    area = masks.sum(axis=(1, 2)) / world.SPRITE**2
    if np.mean((area > 0.25) & (area < 1.5)) < 0.9:  # not one shape throughout
        return Reading(None, None, None, pitch, None)
    corners = np.array([corner_of(mask) for mask in masks])  # (frames, 2): top, left
    travel = np.ptp(corners, axis=0)
    axis = int(travel.argmax())
    moves = travel[axis] > max(2 * world.SPEED, 2 * travel[1 - axis])
    offset = motion = None
    if moves:
        offset = worst_offset(find_hits(corners[:, axis]), find_onsets(mono, clip.sample_rate), len(masks))
        motion = world.MOTIONS[1 - axis]
    return Reading(read_colour(clip.frames[masks]), read_shape(masks, corners), motion, pitch, offset)


def corner_of(mask: np.ndarray) -> tuple[int, int]:
    """The top left of the sprite-sized window that contains most of the mask; the middle one among equals."""
    sums = [np.convolve(mask.sum(axis=other), np.ones(world.SPRITE), "valid") for other in (1, 0)]
    top, left = (round(np.flatnonzero(total == total.max()).mean()) for total in sums)
    return top, left


def read_colour(pixels: np.ndarray) -> str | None:
    distances = {name: np.linalg.norm(np.median(pixels, axis=0) - rgb) for name, rgb in world.COLOURS.items()}
    nearest = min(distances, key=lambda name: distances[name])
    return nearest if distances[nearest] < COLOUR_TOLERANCE else None


def read_shape(masks: np.ndarray, corners: np.ndarray) -> str | None:
    side = world.SPRITE
    mean = np.mean([mask[y : y + side, x : x + side] for mask, (y, x) in zip(masks, corners, strict=True)], axis=0)
    errors = {shape: np.abs(mean - world.sprite(shape)).mean() for shape in world.SHAPES}
    nearest = min(errors, key=lambda shape: errors[shape])
    return nearest if errors[nearest] < 0.25 else None


def read_pitch(mono: np.ndarray, rate: int) -> str | None:
    if np.abs(mono).max() < QUIET:
        return None
    power, frequencies = np.abs(np.fft.rfft(mono)) ** 2, np.fft.rfftfreq(len(mono), 1 / rate)
    for name, hertz in world.PITCHES.items():
        if power[np.abs(frequencies / hertz - 1) < PITCH_TOLERANCE].sum() > 0.6 * power.sum():
            return name
    return None


def find_hits(position: np.ndarray) -> list[float]:
    """The frame nearest the wall, for each visit to one."""
    gap = np.minimum(position, world.SIZE - world.SPRITE - position)
    near = np.flatnonzero(gap <= 2 * world.SPEED)
    visits = np.split(near, np.flatnonzero(np.diff(near) > 2) + 1) if len(near) else []
    return [float(visit[gap[visit] == gap[visit].min()].mean()) for visit in visits]


def find_onsets(mono: np.ndarray, rate: int) -> list[float]:
    """The times, in frames, at which the sound turns loud after a pause."""
    hop = rate // 200
    level = np.abs(mono[: len(mono) // hop * hop]).reshape(-1, hop).max(axis=1, initial=0)
    loud = np.flatnonzero(level > max(QUIET, 0.4 * level.max(initial=0)))
    return [float(start * hop / rate * world.FPS) for start in loud[np.diff(loud, prepend=-100) > 10]]


def worst_offset(hits: list[float], onsets: list[float], num_frames: int) -> float | None:
    """Find the largest gap between a hit and its tone. Skip the clip's ends, where one of them may be cut off."""
    if not hits or not onsets:
        return None
    offsets = np.subtract.outer(onsets, hits)  # (onsets, hits)
    events = [*zip(onsets, offsets, strict=True), *zip(hits, offsets.T, strict=True)]
    nearest = [min(row, key=abs) for time, row in events if 2 < time < num_frames - 3]
    return round(float(max(nearest, key=abs)), 2) if nearest else None
