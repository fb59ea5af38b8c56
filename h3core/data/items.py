"""An item: exactly the frames, sound and conditions that will be trained."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from h3core.data.conditions import Source
from h3core.data.masks import Mask
from h3core.geometry import Geometry
from h3core.media.audio import Sound, inspect_sound
from h3core.media.clip import Clip, Cut
from h3core.media.picture import read_picture
from h3core.media.video import Picture


class Span(NamedTuple):
    """The part of a file that a caption describes, in seconds. An item may cover less of it."""

    start: float
    end: float
    file_seconds: float


@dataclass(frozen=True, slots=True)
class Item:
    file: str
    path: str
    cut: Cut
    video_id: str  # a digest of the content and the cut
    audio_id: str | None  # None without sound
    picture: Picture | None = None  # None for sound alone, and for a row of latents
    audio_path: str | None = None
    row: int | None = None  # of a Parquet file of latents
    text_id: str | None = None  # that row's own embedding of `captions[0]`
    captions: tuple[str, ...] = ()
    group: int = 0
    repeats: int = 1
    conditions: tuple[Source, ...] = ()
    keyframe_shares: tuple[tuple[str, float], ...] = ()  # none: always all conditions
    mask: Mask | None = None
    columns: dict[str, Any] = field(default_factory=dict, hash=False)  # the manifest's further ones
    dataset: str = field(default="", compare=False)  # its full path or hub id
    span: Span | None = None  # None for a still, and for a row of latents
    lacks_sound: bool = False  # it has a track, but too much of that is missing here or, for sound alone, nearby

    @property
    def has_audio(self) -> bool:
        return self.audio_id is not None

    @property
    def has_video(self) -> bool:
        return self.picture is not None or self.row is not None

    def variants(self) -> dict[tuple[Source, ...], float]:
        """Map each set of conditions that the item is trained with to its share. The largest set comes first."""
        shares: dict[tuple[Source, ...], float] = defaultdict(float)
        for name, share in self.keyframe_shares or [("both", 1.0)]:
            chosen = tuple(source for source in self.conditions if name in ("both", source.kind))
            shares[chosen] += share
        return dict(sorted(shares.items(), key=lambda pair: -len(pair[0])))

    def rows(self, geometry: Geometry) -> int:
        """Count the rows of the item with all its conditions, without the text."""
        conditions = sum(source.rows(geometry) for source in next(iter(self.variants())))
        return conditions + geometry.media_rows(self.cut.num_frames, self.cut.height, self.cut.width)

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Item:
        item = cls(**plain)
        return replace(
            item,
            cut=Cut.from_plain(plain["cut"]),
            picture=plain["picture"] and Picture(**plain["picture"]),
            captions=tuple(item.captions),
            conditions=tuple(map(Source.from_plain, plain["conditions"])),
            keyframe_shares=tuple((name, share) for name, share in item.keyframe_shares),
            mask=plain["mask"] and Mask.from_plain(plain["mask"]),
            span=item.span and Span(*item.span),
        )


def decode_frames(item: Item) -> np.ndarray:
    """Decode an item's frames. An item of sound alone gives black frames."""
    if item.picture is None:
        return np.zeros((item.cut.num_frames, item.cut.height, item.cut.width, 3), np.uint8)
    return read_picture(Path(item.path), item.picture, item.cut)


def decode_sound(item: Item, geometry: Geometry) -> np.ndarray | None:
    sound = sound_of(item, geometry) if item.has_audio and item.row is None else None
    return None if sound is None else sound.samples


def sound_of(item: Item, geometry: Geometry) -> Sound | None:
    """Read an item's sound from its sound file, or else from the clip's own track."""
    samples, rate = geometry.audio_samples(item.cut.num_frames), geometry.sample_rate
    if item.audio_path or item.picture is None:
        return inspect_sound(Path(item.audio_path or item.path), item.cut.start, samples, rate, separate=True)
    if Path(item.path).is_dir():
        return None
    return inspect_sound(Path(item.path), item.picture.origin + item.cut.start, samples, rate)


def decode(item: Item, geometry: Geometry) -> Clip:
    """Decode an item into the frames and sound that the encoders get."""
    return Clip(decode_frames(item), decode_sound(item, geometry), geometry.sample_rate)
