"""An item: exactly the frames, sound and conditions that will be trained."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from h3core.config.schema import find_object
from h3core.data.conditions import Source
from h3core.data.masks import Mask
from h3core.errors import DataError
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


class Form(NamedTuple):
    """Marks an item as one of the forms of a clip. The clip has its place in the order, and a draw picks the form."""

    clip: int  # its number, which all of its forms have
    share: float  # of the clip's draws
    late_share: float  # of its draws in the late steps


class GuideItem(NamedTuple):
    """A guide before it is encoded. Its picture and its sound are each an item's, and are encoded as that is."""

    frame: int  # of the target, at which it starts
    video: Item | None = None
    audio: Item | None = None
    audio_latents: int = 0  # the first so many of the sound's are used

    @property
    def num_frames(self) -> int:
        return self.video.cut.num_frames if self.video else 0

    def rows(self, geometry: Geometry) -> int:
        cut = self.video.cut if self.video else None
        picture = geometry.media_rows(cut.num_frames, cut.height, cut.width) if cut else 0
        return picture + 2 * (self.audio_latents - geometry.audio_latents(self.num_frames))

    def __str__(self) -> str:
        item = self.video or self.audio
        assert item
        parts = [f"{self.num_frames} frame(s)"] * bool(self.video) + ["sound"] * bool(self.audio)
        return f"guide {item.transform or Path(item.path).name} ({' and '.join(parts)} at frame {self.frame})"

    @classmethod
    def from_plain(cls, plain: list[Any]) -> GuideItem:
        frame, video, audio, audio_latents = plain
        return cls(frame, video and Item.from_plain(video), audio and Item.from_plain(audio), audio_latents)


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
    guides: tuple[GuideItem, ...] = ()  # all that it may be given
    guide_draws: tuple[tuple[float, tuple[int, ...]], ...] = ()  # shares, with places in `guides`; none: always all
    inpaint_mask: Mask | None = None
    transform: str | None = None  # `package.module:function`, which changes the frames before they are encoded
    origin: float | None = None  # for a video's own sound without its picture: the timestamp of the first frame
    form: Form | None = None  # None for an item that is trained in one form only
    audio_track: int | None = None  # counted from 1; None for the one that a player chooses
    track_note: str | None = None  # what the user should know of the file's sound tracks
    sound_seconds: float | None = None  # for padded sound: silence follows after this many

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

    def largest_guides(self, geometry: Geometry) -> list[GuideItem]:
        """Find the guides of the draw that has the most rows."""
        draws = [[self.guides[place] for place in places] for _, places in self.guide_draws] or [list(self.guides)]
        return max(draws, key=lambda guides: sum(guide.rows(geometry) for guide in guides))

    def rows(self, geometry: Geometry) -> int:
        """Count the rows of the item with all its conditions, without the text."""
        conditions = sum(source.rows(geometry) for source in next(iter(self.variants())))
        conditions += sum(guide.rows(geometry) for guide in self.largest_guides(geometry))
        return conditions + geometry.media_rows(self.cut.num_frames, self.cut.height, self.cut.width)

    def to_plain(self) -> dict[str, Any]:
        plain = asdict(self)
        del plain["origin"], plain["form"]  # only forms have them, and those are never stored
        return plain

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
            guides=tuple(map(GuideItem.from_plain, plain.get("guides", ()))),
            guide_draws=tuple((share, tuple(places)) for share, places in item.guide_draws),
            inpaint_mask=Mask.from_plain(plain["inpaint_mask"]) if item.inpaint_mask else None,
        )


def forms_by_clip(items: Sequence[Item]) -> dict[int, list[int]]:
    """List the places of each clip's forms, under the first of them. An item without forms is its own clip."""
    clips: dict[int, list[int]] = defaultdict(list)
    for place, item in enumerate(items):
        clips[item.form.clip if item.form else -1 - place].append(place)
    return {places[0]: places for places in clips.values()}


def repeats_in_order(items: Sequence[Item]) -> list[int]:
    """Count how often an epoch has each item. A clip's first form stands for all of them."""
    firsts = forms_by_clip(items)
    return [item.repeats if place in firsts else 0 for place, item in enumerate(items)]


def decode_frames(item: Item) -> np.ndarray:
    """Decode an item's frames. An item of sound alone gives black frames."""
    if item.picture is None:
        return np.zeros((item.cut.num_frames, item.cut.height, item.cut.width, 3), np.uint8)
    frames = read_picture(Path(item.path), item.picture, item.cut)
    return transformed(frames, item.transform) if item.transform else frames


def transformed(frames: np.ndarray, name: str) -> np.ndarray:
    try:
        result = find_object(name, {})(frames.copy())
    except Exception as error:  # a user's function may raise anything
        raise DataError(f"{name} raised {error!r}") from error
    if not isinstance(result, np.ndarray) or (result.shape, result.dtype) != (frames.shape, frames.dtype):
        found = f"{result.dtype} {result.shape}" if isinstance(result, np.ndarray) else f"a {type(result).__name__}"
        raise DataError(f"{name} must return a uint8 array of the shape that it gets, {frames.shape}, but gave {found}")
    return np.ascontiguousarray(result)


def decode_sound(item: Item, geometry: Geometry) -> np.ndarray | None:
    sound = sound_of(item, geometry) if item.has_audio and item.row is None else None
    return None if sound is None else sound.samples


def sound_of(item: Item, geometry: Geometry) -> Sound | None:
    """Read an item's sound from its sound file, or else from the clip's own track."""
    samples, rate = geometry.audio_samples(item.cut.num_frames), geometry.sample_rate
    origin = item.picture.origin if item.picture else item.origin
    path, separate = Path(item.audio_path or item.path), bool(item.audio_path) or origin is None
    if path.is_dir():
        return None
    start = item.cut.start + (0.0 if separate or origin is None else origin)
    read = min(samples, round(item.sound_seconds * rate)) if item.sound_seconds else samples
    sound = inspect_sound(path, start, read, rate, separate=separate, track=item.audio_track)
    return sound and sound._replace(samples=np.pad(sound.samples, ((0, 0), (0, samples - read))))


def decode(item: Item, geometry: Geometry) -> Clip:
    """Decode an item into the frames and sound that the encoders get."""
    return Clip(decode_frames(item), decode_sound(item, geometry), geometry.sample_rate)
