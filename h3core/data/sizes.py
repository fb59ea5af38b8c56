"""Mixed sizes: turn each clip into the forms in which it may be trained, such as a smaller copy or one frame."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

import numpy as np

from h3core.data.cache.store import Cache
from h3core.data.conditions import Source
from h3core.data.config import DataConfig, SizeChoice
from h3core.data.items import Form, Item, decode_frames
from h3core.data.masks import Mask
from h3core.data.order import spread
from h3core.data.scan.review import SPEECH
from h3core.data.scan.shaping import black_canvas, frame_size
from h3core.data.sources.unused import some_of
from h3core.errors import ConfigError
from h3core.files import digest
from h3core.geometry import FPS, Geometry
from h3core.media.clip import Cut
from h3core.reporting.console import progress

logger = logging.getLogger(__name__)

LATER_SHOT = re.compile(r"\[Shot (?!1\])\d+\]")
# A line of dialogue with the words that announce it: `(S1) says: <d>...</d>`, or `says: <d>...</d>`.
SPOKEN_LINE = re.compile(r"(?:\(S\d+[^()]*\)[^.<]*|\b\w+:\s*|(?P<bare>))<d>.*?</d>\.?", re.DOTALL)
SOUND_FIELD = re.compile(r"\b(overall_soundscape|non_diegetic_music):.*?(?=\s*non_diegetic_music:|\Z)", re.DOTALL)
KEYFRAMES = ("first", "last")
NEEDS = {
    "sharpest_frame": "a picture of one shot, and no guide",
    "sound": "sound, and no guide",
}


@dataclass(frozen=True)
class Former:
    """Makes the forms of one trainer's items. It needs the footage only once, to find the sharpest frames."""

    config: DataConfig
    geometry: Geometry
    cache: Cache
    choices: Sequence[SizeChoice]  # their shares add up to 1
    late_choices: Sequence[SizeChoice]  # so do these, if there are late steps
    late_clips: int | None

    def expand(self, items: Sequence[Item]) -> list[Item]:
        """Replace each item with its forms."""
        if bare := next((item for item in items if item.row is not None or not item.path), None):
            raise ConfigError("", f"needs footage, and {bare.file} is a prompt or a row of latents. Remove this key.")
        late = set(spread(range(len(items)), self.late_clips or len(items)))
        with ThreadPoolExecutor(2) as pool, progress("Choosing sizes", len(items), transient=True) as bar:
            bar.iterable = pool.map(
                self.forms_of, items, range(len(items)), (place in late for place in range(len(items)))
            )
            forms = [form for own in bar for form in own]
        for choice in dict.fromkeys([*self.choices, *self.late_choices]):
            self.report_on(choice, items)
        return forms

    def forms_of(self, item: Item, place: int, is_trained_late: bool) -> list[Item]:
        shares: dict[Item, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for phase, listed in enumerate((self.choices, self.late_choices if is_trained_late else ())):
            possible = [choice for choice in listed if can_give(item, choice)] or [SizeChoice(share=1)] * bool(listed)
            for choice in possible:
                shares[self.form(item, choice)][phase] += choice.share / sum(other.share for other in possible)
        return [replace(form, form=Form(place, *own)) for form, own in shares.items()]

    def form(self, item: Item, choice: SizeChoice) -> Item:
        if item.picture is None:
            return item
        if choice.take == "sharpest_frame" and item.cut.num_frames > 1:
            item = as_still(item, self.cache.memoised("items", ["sharpest", item.video_id], lambda: sharpest(item)))
        if choice.num_frames and choice.num_frames < item.cut.num_frames and not must_stay_whole(item):
            item = recut(item, num_frames=choice.num_frames)
        if choice.take == "sound":
            return sound_alone(item, black_canvas(self.config.resolution, self.geometry))
        if choice.resolution and item.picture:
            buckets = self.config.aspect_buckets
            return resized(item, *frame_size(item.picture, item.cut.crop, choice.resolution, buckets, self.geometry))
        return item

    def report_on(self, choice: SizeChoice, items: Sequence[Item]) -> None:
        """Name the files that a choice does not apply to, and refuse one that applies to none."""
        unable = [item.file for item in items if not can_give(item, choice)]
        if len(unable) == len(items):
            raise ConfigError("", f"`{choice.take}` needs a clip with {NEEDS[choice.take]}. There is none. Remove it.")
        if unable:
            message = "No `%s` is taken from %s: that needs %s. Their other sizes are drawn instead."
            logger.info(message, choice.take, some_of(list(dict.fromkeys(unable))), NEEDS[choice.take])
        longer = (item for item in items if choice.num_frames and item.cut.num_frames > choice.num_frames)
        if whole := list(dict.fromkeys(item.file for item in longer if must_stay_whole(item))):
            message = "%s: not shortened to %d frames, since the speech, shots, keyframes or guides would not fit."
            logger.info(message, some_of(whole), choice.num_frames)


def can_give(item: Item, choice: SizeChoice) -> bool:
    if choice.take == "sharpest_frame":
        return item.has_video and not item.guides and not any(map(LATER_SHOT.search, item.captions))
    return choice.take == "clip" or (item.has_audio and not item.guides)


def must_stay_whole(item: Item) -> bool:
    """Whether a shorter clip would lack something that its captions or its conditions have."""
    is_timed = any(SPEECH.search(caption) or LATER_SHOT.search(caption) for caption in item.captions)
    return is_timed or bool(item.guides) or any(source.kind in KEYFRAMES for source in item.conditions)


def recut(item: Item, skipped: int = 0, **changes: int) -> Item:
    """Change an item's cut and those of its masks. `skipped` frames are left out at the start."""

    def changed(cut: Cut) -> Cut:
        if cut.num_frames == 1:  # also a mask that is one picture for the whole clip
            return replace(cut, **changes | {"num_frames": 1})  # type: ignore[arg-type]
        return replace(cut, start=cut.start + skipped * cut.frame_stride / FPS, **changes)  # type: ignore[arg-type]

    def of_mask(mask: Mask | None) -> Mask | None:
        return mask and replace(mask, cut=changed(mask.cut), id=digest(mask.id, asdict(changed(mask.cut))))

    cut = changed(item.cut)
    if cut == item.cut:
        return item
    audio_id = item.audio_id
    if audio_id and cut.num_frames != item.cut.num_frames:
        audio_id = digest(audio_id, cut.num_frames) if cut.num_frames > 1 else None
    item = replace(item, cut=cut, video_id=digest(item.video_id, asdict(cut)), audio_id=audio_id)
    return replace(item, mask=of_mask(item.mask), inpaint_mask=of_mask(item.inpaint_mask))


def resized(item: Item, height: int, width: int) -> Item:
    """Give an item another size, along with its masks, keyframes and guides. References keep theirs."""

    def of_source(source: Source) -> Source:
        if source.kind not in KEYFRAMES or source.cut is None or source.size == (height, width):
            return source
        size, cut = (height, width), replace(source.cut, height=height, width=width)
        return replace(source, cut=cut, scaled=size, size=size, id=digest(source.id, size))

    guides = (guide._replace(video=guide.video and resized(guide.video, height, width)) for guide in item.guides)
    item = recut(item, height=height, width=width)
    return replace(item, conditions=tuple(map(of_source, item.conditions)), guides=tuple(guides))


def only_references(item: Item) -> tuple[Source, ...]:
    return tuple(source for source in item.conditions if source.kind not in KEYFRAMES)


def as_still(item: Item, frame: int) -> Item:
    still = recut(item, skipped=frame, num_frames=1)
    return replace(still, captions=tuple(map(without_sound, item.captions)), conditions=only_references(item))


def sound_alone(item: Item, canvas: tuple[int, int]) -> Item:
    """Put an item's sound beside a small black picture, as for a sound file."""
    assert item.picture
    origin = item.picture.origin
    cut, video_id = Cut(item.cut.start, item.cut.num_frames, *canvas), digest("black", item.cut.num_frames, canvas)
    item = replace(item, conditions=only_references(item), mask=None, inpaint_mask=None)
    return replace(item, cut=cut, video_id=video_id, picture=None, origin=origin)


def sharpest(item: Item) -> int:
    """Find the frame with the most fine detail: that whose Laplacian varies the most."""

    def detail(frame: np.ndarray) -> float:
        grey = frame.mean(axis=-1, dtype=np.float32)
        neighbours = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:]
        return float((neighbours - 4 * grey[1:-1, 1:-1]).var())

    return int(np.argmax([detail(frame) for frame in decode_frames(item)]))


def without_sound(caption: str) -> str:
    """Make a clip's caption true of one frame. Only what H3's format marks as speech or sound is changed."""
    caption = SPOKEN_LINE.sub(lambda line: "speaks." if line["bare"] is None else "", caption)
    return SOUND_FIELD.sub(r"\1: N/A", caption).strip() or " "
