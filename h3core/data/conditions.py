"""Keyframes and references as files: what is read of each, and at which size it reaches the encoders."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size
from PIL import Image

from h3core.errors import DataError
from h3core.files import digest
from h3core.geometry import FPS, MAX_ASPECT, Geometry
from h3core.media.audio import Sound, inspect_sound, sound_duration
from h3core.media.clip import DECODING_VERSION, Cut
from h3core.media.container import is_sound
from h3core.media.picture import media_digest, picture_digest, probe_picture, read_picture
from h3core.media.video import Picture
from h3core.packing import Kind

logger = logging.getLogger(__name__)

LIMITS = {"image": 9, "video": 3, "audio": 3}
MOST_REFERENCES = 12
# The stock pipeline cuts a reference to the target's length, and its shortest target has 124 frames. A shorter
# target must not shorten its references further.
SHORTEST_TARGET = 124
LABEL_ROWS = 8
FRAMES_AT_ONCE = 32  # at the file's own size


@dataclass(frozen=True, slots=True)
class Source:
    """One keyframe or reference. Its frames are read as `cut`, scaled to `scaled`, and cropped to `size`."""

    kind: Kind
    path: str
    id: str = ""  # a digest of all that decides its pixels and samples
    picture: Picture | None = None
    cut: Cut | None = None
    scaled: tuple[int, int] = (0, 0)  # height, width
    size: tuple[int, int] = (0, 0)
    samples: int = 0  # of sound
    audio_path: str | None = None  # a file that replaces a video's track

    def rows(self, geometry: Geometry) -> int:
        frames = geometry.latent_frames(self.encoded_frames(geometry)) if self.cut else 0
        per_frame = self.size[0] * self.size[1] // geometry.multiple**2
        return frames * per_frame + 2 * -(-self.samples // geometry.samples_per_latent)

    def text_rows(self, geometry: Geometry) -> int:
        """Estimate the rows it adds to the text: one for each patch (of a video, once a second), and the labels."""
        pictures = -(-self.cut.num_frames // FPS) if self.cut else 0
        return LABEL_ROWS + pictures * (self.size[0] * self.size[1] // geometry.multiple**2 + LABEL_ROWS)

    def encoded_frames(self, geometry: Geometry) -> int:
        """Count the frames that the VAE gets: the longest 17n + 5 that fits. The text encoder sees all frames."""
        return (geometry.longest_fit(self.cut.num_frames) or 1) if self.cut else 0

    def __str__(self) -> str:
        shape = f" {self.size[0]}x{self.size[1]}x{self.cut.num_frames}" if self.cut else ""
        sound = " with sound" if self.cut and self.samples else ""
        return f"{self.kind} {Path(self.path).name}{shape}{sound}"

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Source:
        picture, cut = plain["picture"] and Picture(**plain["picture"]), plain["cut"] and Cut.from_plain(plain["cut"])
        return replace(cls(**plain), picture=picture, cut=cut, scaled=tuple(plain["scaled"]), size=tuple(plain["size"]))


class Prompt(NamedTuple):
    """The text encoder's input: a text, and the keyframes or references that it is shown."""

    text: str
    conditions: tuple[Source, ...] = ()

    def rough_rows(self, geometry: Geometry, picture_weight: int = 1) -> int:
        """Estimate its rows without a tokenizer, from the fact that a token is at least one byte long."""
        return len(self.text.encode()) + picture_weight * sum(s.text_rows(geometry) for s in self.conditions)


@contextmanager
def about(role: str, path: Path) -> Iterator[None]:
    """Say which of a sample's files an error is about."""
    try:
        if not path.is_file():
            raise DataError("it does not exist")
        yield
    except DataError as error:
        raise DataError(f"its {role} {path}: {error}") from None


def identified(source: Source, content: str) -> Source:
    settings = asdict(replace(source, path=""))
    del settings["audio_path"]  # `content` covers that file
    return replace(source, id=digest(DECODING_VERSION, content, settings))


def keyframe_of_clip(kind: Kind, path: Path, picture: Picture, cut: Cut, content: str) -> Source:
    start = cut.start + ((cut.num_frames - 1) * cut.frame_stride / FPS if kind == "last" else 0.0)
    size = (cut.height, cut.width)
    frame = replace(cut, start=start, num_frames=1)
    return identified(Source(kind, str(path), "", picture, frame, size, size), content)


def keyframe_for_clip(kind: Kind, path: Path, cut: Cut) -> Source:
    """Read a keyframe, framed like its clip. The pipeline's stretching would teach the model to move things."""
    with about(f"{kind} frame", path):
        size = (cut.height, cut.width)
        return checked(Source(kind, str(path), "", probe_picture(path), Cut(0.0, 1, *size), size, size))


def keyframes_for_prompt(first: Path | None, last: Path | None, size: tuple[int, int]) -> tuple[Source, ...]:
    """Read a prompt's keyframes as the stock pipeline does: stretch the first to `size`, and crop a second one."""
    sources: list[Source] = []
    files: dict[Kind, Path | None] = {"first": first, "last": last}
    for kind, path in files.items():
        if path is None:
            continue
        with about(f"{kind} frame", path):
            cut = whole(picture := probe_picture(path), 1)
            cover = max(size[0] / cut.height, size[1] / cut.width)
            scaled = (round(cut.height * cover), round(cut.width * cover)) if sources else size
            sources.append(checked(Source(kind, str(path), "", picture, cut, scaled, size)))
    return tuple(sources)


def references(
    paths: Sequence[Path], target: tuple[int, int, int], geometry: Geometry, sounds: Sequence[Path | None] = ()
) -> tuple[Source, ...]:
    """Read references, in the order that the model sees them. `target` is the clip's frames, height and width.

    `sounds` are files that replace the videos' sound tracks.
    """
    if len(paths) > MOST_REFERENCES:
        raise DataError(f"it has {len(paths)} references, and H3 takes at most {MOST_REFERENCES}; remove some")
    sources = []
    for path, sound in itertools.zip_longest(paths, sounds):
        with about("reference", path):
            sources.append(checked(reference(path, sound, target, geometry), geometry))
    kinds = Counter(source.kind for source in sources)
    for kind, count in kinds.items():
        if count > LIMITS[kind]:
            raise DataError(f"it has {count} {kind} references, and H3 takes at most {LIMITS[kind]}; remove some")
    if set(kinds) == {"audio"}:
        raise DataError("its only references are sound, but H3 also needs an image or a video; add one")
    return tuple(sources)


def reference(path: Path, sound: Path | None, target: tuple[int, int, int], geometry: Geometry) -> Source:
    most_frames = max(target[0], SHORTEST_TARGET)

    def samples() -> int:
        most = int(most_frames / FPS * geometry.sample_rate)
        return min(most, round(sound_duration(sound or path, most_frames / FPS) * geometry.sample_rate))

    if is_sound(path):
        if not (count := samples()):
            raise DataError("it has no sound; replace it")
        return Source("audio", str(path), samples=count)

    picture = probe_picture(path)
    frames = round(picture.duration * FPS)
    cut = whole(picture, min(frames, most_frames) or 1)
    if not 1 / MAX_ASPECT <= cut.width / cut.height <= MAX_ASPECT:
        raise DataError(f"it is {cut.width}x{cut.height} pixels, an aspect ratio beyond 4:1; crop it")
    if not picture.duration:
        size = geometry.reference_image_size((cut.height, cut.width), target[1:])
        return Source("image", str(path), "", picture, cut, size, size)

    if frames < (least := geometry.frames_per_chunk + geometry.latents_per_chunk):
        raise DataError(f"it has {frames} frames at {FPS} fps, but a video reference needs {least}; use a longer one")
    if frames > most_frames:
        logger.warning("H3 uses only the first %d of the %d frames of the reference %s.", most_frames, frames, path)
    canvas = (geometry.multiple, geometry.canvas_short_edge, geometry.canvas_max_pixels)
    size = geometry.reference_video_size((cut.height, cut.width), resolve_canvas_size(cut.width, cut.height, *canvas))
    return Source("video", str(path), "", picture, cut, size, size, samples(), str(sound) if sound else None)


def whole(picture: Picture, num_frames: int) -> Cut:
    return Cut(0.0, num_frames, round(picture.height), round(picture.width))


def checked(source: Source, geometry: Geometry | None = None) -> Source:
    """Give a source its id. It is first decoded at a small size, to find damage before any encoder loads."""
    if source.picture and source.cut:
        read_picture(Path(source.path), source.picture, replace(source.cut, height=16, width=16))
    content = picture_digest(Path(source.path))
    if source.audio_path:
        content = digest(content, media_digest(Path(source.audio_path)))
    if geometry and (sound := sound_of(source, geometry)) and sound.steadied:
        content = digest(content, "steadied")
    return identified(source, content)


def condition_frames(source: Source) -> np.ndarray:
    """Decode a source's frames as uint8 (frames, height, width, 3)."""
    assert source.picture
    assert source.cut
    cut, (height, width) = source.cut, source.size
    top, left = (source.scaled[0] - height) // 2, (source.scaled[1] - width) // 2
    frames = np.empty((cut.num_frames, height, width, 3), np.uint8)
    for first in range(0, cut.num_frames, FRAMES_AT_ONCE):
        piece = replace(cut, start=cut.start + first / FPS, num_frames=min(FRAMES_AT_ONCE, cut.num_frames - first))
        for index, frame in enumerate(read_picture(Path(source.path), source.picture, piece), first):
            scaled = Image.fromarray(frame).resize(source.scaled[::-1], Image.Resampling.LANCZOS)
            frames[index] = np.asarray(scaled)[top : top + height, left : left + width]
    return frames


def condition_sound(source: Source, geometry: Geometry) -> np.ndarray | None:
    """Decode a source's sound as float32 (2, samples)."""
    sound = sound_of(source, geometry)
    return None if sound is None else sound.samples


def sound_of(source: Source, geometry: Geometry) -> Sound | None:
    if not source.samples:
        return None
    if source.picture and not source.audio_path:
        return inspect_sound(Path(source.path), source.picture.origin, source.samples, geometry.sample_rate)
    path = Path(source.audio_path or source.path)
    return inspect_sound(path, 0.0, source.samples, geometry.sample_rate, separate=True)
