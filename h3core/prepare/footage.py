"""A source file, and the pictures and sound that the models get of it."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from h3core.data.config import DataConfig
from h3core.data.scan.captions import checked, own_captions
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import Finder, walk
from h3core.data.sources.layouts import read_layout
from h3core.data.sources.listing import files_of
from h3core.data.sources.manifest import MANIFEST_SUFFIXES
from h3core.data.sources.unused import describe_unused, unused_files
from h3core.data.triggers import Subject, word_of_file
from h3core.errors import DataError
from h3core.files import digest, read_text
from h3core.geometry import FPS
from h3core.media.audio import read_sound, sound_duration
from h3core.media.clip import Box, Cut
from h3core.media.container import is_image, is_sound, sound_tracks
from h3core.media.picture import media_digest, media_stamp, probe_picture, read_picture
from h3core.media.video import Picture
from h3core.prepare import subtitles
from h3core.prepare.options import Options
from h3core.prepare.rows import Memory
from h3core.prepare.speech import RATE
from h3core.prepare.subtitles import Cue

logger = logging.getLogger(__name__)

OTHER_SUBTITLES = (
    "subtitles that belong to no clip, or to one that has others; name them like the clip, or choose among languages "
    "with --language"
)


def list_source(source: Path, language: str | None) -> list[tuple[Entry, Path | None, str | None]]:
    """List the folder's samples by the rules of `train`, each with its subtitles and their language, if any.

    The other files get a warning.
    """
    config, finder, hidden = DataConfig(dataset_name=str(source), folder_repeats=False), Finder(), list[Path]()
    files = list(walk(source, None, hidden=hidden))
    layout = read_layout(source, files, config, finder)
    entries = [entry.with_side_files(finder) for entry in layout.entries]
    listed = [
        (entry, *subtitles.subtitles_beside(entry.path, finder, language))
        if entry.path and not is_image(entry.path)
        else (entry, None, None)
        for entry in entries
    ]
    used = [*layout.read, *(file for entry in entries for file in files_of(entry, config, finder))]
    used += [file for _, file, _ in listed if file]
    why = dict.fromkeys(MANIFEST_SUFFIXES, "tables, which `train` reads and `prepare` does not")
    why |= dict.fromkeys(subtitles.SUFFIXES, OTHER_SUBTITLES)
    reasons = layout.reasons | {file: why[file.suffix.lower()] for file in files if file.suffix.lower() in why}
    for note in layout.notes:
        logger.warning("%s", note)
    if unused := unused_files(source, files + hidden, used, reasons):
        logger.warning("%s", describe_unused(str(source), unused, most_names=8))
    return listed


@dataclass(frozen=True)
class Footage:
    entry: Entry
    path: Path
    seconds: float  # 0 for a still
    picture: Picture | None  # None for sound alone
    subject: str | None = None  # the trigger word that its folder gives it
    captions: tuple[str, ...] = ()  # the user's own
    cues: tuple[Cue, ...] = ()
    subtitle_file: Path | None = None
    language: str | None = None  # in that file's name
    has_sound: bool = False
    track: int | None = None  # the chosen one, if there are several
    track_note: str | None = None
    content: str = ""  # a digest of the file
    version: str = ""  # of that, its sound file and its track
    crop: Box | None = None

    @classmethod
    def of(
        cls, entry: Entry, subtitle_file: Path | None, language: str | None, source: Path, options: Options
    ) -> Footage:
        assert entry.path
        picture = None if is_sound(entry.path) else probe_picture(entry.path)
        tracks = sound_tracks(entry.audio_path or entry.path)
        track = options.audio_track if len(tracks.names) > 1 else None
        seconds = picture.duration if picture else sound_duration(entry.path, math.inf, track)
        if not picture and not seconds:
            raise DataError("it has no sound; replace or remove it")
        subject = word_of_file(entry.file, str(source), [Subject(word=word) for word in options.words])
        captions, cues = texts_of(entry, subtitle_file, options.words)
        if late := [cue for cue in cues if cue.start >= seconds]:
            logger.warning("%s ends at %.1f s, so %d of its subtitles are not used.", entry.file, seconds, len(late))
        texts = (captions, tuple(cue for cue in cues if cue.start < seconds), subtitle_file, language)
        sound = (bool(tracks.names), track, tracks.note(options.audio_track, "--audio-track"))
        return cls(entry, entry.path, seconds, picture, subject, *texts, *sound)

    def identified(self, memory: Memory) -> Footage:
        """Add the digests. A file is read for them only if it has changed or moved."""
        own, *others = (
            memory.once(("content", media_stamp(path)), partial(media_digest, path))
            for path in self.entry.media_files()
        )
        return replace(self, content=own, version=digest(own, others, self.track))

    @property
    def name(self) -> str:
        return self.entry.file

    @property
    def audio_path(self) -> Path | None:
        return self.entry.audio_path

    @property
    def frames(self) -> int:
        """Its length in frames at 24 fps. It rounds up only from 0.55 frames, so that `train` never finds fewer."""
        if self.picture is None:  # sound is padded, so all of it counts
            return max(1, math.ceil(self.seconds * FPS - 0.02))
        return math.floor(self.seconds * FPS + 0.45)

    def sound(self, start: float, end: float) -> np.ndarray | None:
        """Read mono sound at `RATE`, as float32 (samples,). Return None without a track."""
        count = max(1, round((end - start) * RATE))
        if self.audio_path or self.picture is None:
            sound = read_sound(self.audio_path or self.path, start, count, RATE, separate=True, track=self.track)
        elif self.seconds and not self.path.is_dir():
            sound = read_sound(self.path, self.picture.origin + start, count, RATE, track=self.track)
        else:
            sound = None
        return None if sound is None else to_mono(sound)

    def images(self, start: float, end: float, count: int, longest_side: int) -> list[Image.Image]:
        """Read one frame from the middle of each of `count` equal parts of that time. A still gives one."""
        assert self.picture
        sides = self.crop[2:] if self.crop else (self.picture.width, self.picture.height)
        width, height = (max(1, round(side * min(1.0, longest_side / max(sides)))) for side in sides)
        stride = max(1, int((end - start) * FPS / count))
        cut = Cut(start + stride // 2 / FPS, count, height, width, stride) if self.seconds else Cut(0, 1, height, width)
        return [Image.fromarray(frame) for frame in read_picture(self.path, self.picture, replace(cut, crop=self.crop))]


def to_mono(sound: np.ndarray) -> np.ndarray:
    """Mix two channels. A plain sum would cancel a voice that is out of phase, as from a miswired cable."""
    left, right = sound
    middle, side = (left + right) / 2, (left - right) / 2
    if np.dot(side, side) <= 1e-3 * np.dot(middle, middle):
        return np.asarray(middle)
    # With one part turned by a quarter of each period, their energies add up.
    size = 1 << len(side).bit_length()
    return np.asarray(middle + np.fft.irfft(1j * np.fft.rfft(side, size), size)[: len(side)], np.float32)


def texts_of(entry: Entry, subtitle_file: Path | None, words: Sequence[str]) -> tuple[tuple[str, ...], list[Cue]]:
    """Read the user's captions and subtitles. A caption file may have subtitles in it."""
    captions, cues = [], []
    for text in own_captions(entry):
        caption, timed = subtitles.split_off_subtitles(text)
        captions += [checked(caption)] * bool(caption)
        if timed and not subtitle_file:
            cues = subtitles.read_subtitles(
                timed, entry.caption_file.name if entry.caption_file else "its caption", words
            )
        elif timed:
            logger.warning("%s has subtitles in its caption too. Only those in %s are used.", entry.file, subtitle_file)
    if subtitle_file:
        cues = subtitles.read_subtitles(read_text(subtitle_file, subtitles.MOST_BYTES), subtitle_file.name, words)
    return tuple(captions), cues
