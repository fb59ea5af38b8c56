"""A validation prompt with its files: keyframes, references, or a clip to edit."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from h3core.config.schema import REQUIRED, build, convert, convert_at, parsed, setting, to_plain, under
from h3core.data import conditions
from h3core.data.cache.store import Cache
from h3core.data.conditions import Prompt, Source
from h3core.data.config import DataConfig
from h3core.data.guides import guide_for_prompt
from h3core.data.items import GuideItem, Item
from h3core.data.scan.captions import BLANK, captions_of
from h3core.data.scan.given_files import GivenFile, read_given
from h3core.data.scan.shaping import Shaping, shape
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import Finder
from h3core.data.triggers import NO_TRIGGER_WORD, PLACEHOLDER, fill_in, for_each_word
from h3core.errors import ConfigError, DataError
from h3core.geometry import Geometry
from h3core.media.container import is_sound

logger = logging.getLogger(__name__)

GIVING_KEYS = ("extend", "inpaint", "audio", "video")
PATH_KEYS = ("first_frame", "last_frame", "edit", "mask", *GIVING_KEYS)
FILE_KEYS = {*PATH_KEYS, "references", "guides"}
LATER_KEYS = {"guides", "mask", "extend_frames", *GIVING_KEYS}  # they count in a cache's key only when they are set
USUAL_EXTEND_FRAMES = 22


@dataclass(kw_only=True)
class GuideFile:
    path: str = setting(REQUIRED, "A video, a picture or a sound.")
    frame: int = setting(0, "The sample's frame at which it starts. Below 0 it counts from the end.")


def read_guide_files(values: Any) -> list[GuideFile]:
    listed = (value if isinstance(parsed(value), dict) else {"path": value} for value in convert(list, values))
    return [convert_at(index, GuideFile, value) for index, value in enumerate(listed)]


@dataclass(kw_only=True)
class ValidationPrompt:
    prompt: str = setting(REQUIRED, "The text of the prompt.")
    first_frame: str | None = setting(None, "The image that the sample starts from.")
    last_frame: str | None = setting(None, "The image that the sample ends on.")
    references: list[str] = setting(list, "For ref2va, the reference images, videos and sounds, in the model's order.")
    edit: str | None = setting(None, "A clip to edit. It is inverted, then sampled again with `prompt`.")
    source_prompt: str | None = setting(None, "What the `edit` clip shows. Default: its .txt file, or blank.")
    strength: float = setting(0.7, "The share of the steps by which the `edit` clip is inverted.", above=0, most=1)
    inversion_passes: int = setting(3, "Forward passes for each inverted step. More give a closer match.", least=1)
    guides: list[GuideFile] = setting(list, "Guides: each a file, or its `path` and `frame`.", parse=read_guide_files)
    extend: str | None = setting(None, "A clip to continue. The sample starts with its last frames and their sound.")
    extend_frames: int | None = setting(
        None, f"How many of those frames are given: 17n + 5. Default: {USUAL_EXTEND_FRAMES}.", least=5
    )
    inpaint: str | None = setting(None, "A clip of which only the white area of `mask` is generated. Its sound stays.")
    mask: str | None = setting(None, "For `inpaint`, a picture or a video that is white where to generate.")
    audio: str | None = setting(None, "A sound that is given, so that only the picture is generated.")
    video: str | None = setting(None, "A video that is given, so that only the sound is generated.")

    def __post_init__(self) -> None:
        if self.references and (self.first_frame or self.last_frame):
            raise ConfigError("references", "cannot be combined with keyframes, which need the other partition.")
        if self.source_prompt is not None and not self.edit:
            raise ConfigError("source_prompt", "has no effect without `edit`.")
        given = [key for key in ("edit", *GIVING_KEYS) if getattr(self, key)]
        if len(given) > 1 or (self.edit and self.guides):
            raise ConfigError(given[0], f"cannot be combined with `{[*given, 'guides'][1]}`. Remove one of them.")
        if bool(self.inpaint) != bool(self.mask):
            raise ConfigError("mask", "and `inpaint` go together. Give both, or neither.")
        if self.extend_frames and not self.extend:
            raise ConfigError("extend_frames", "has no effect without `extend`.")

    def files(self) -> list[str]:
        singles = filter(None, (getattr(self, key) for key in PATH_KEYS))
        return [*singles, *self.references, *(guide.path for guide in self.guides)]


def read_prompts(values: Any) -> list[str | ValidationPrompt]:
    """Read a list of validation prompts. Each is a text or a mapping."""
    prompts: list[str | ValidationPrompt] = []
    for index, value in enumerate(convert(list, values) if not isinstance(values, list) else values):
        with under(index):
            is_mapping = isinstance(parsed(value), dict | ValidationPrompt)
            if is_mapping and "prompt" in to_plain(value):
                prompts.append(build(ValidationPrompt, value))
            elif is_mapping and value is parsed(value) and FILE_KEYS & {*value}:
                raise ConfigError("prompt", "is required.")
            else:
                prompts.append(convert(str, value))
    return prompts


def prompt_texts(prompts: Sequence[str | ValidationPrompt], words: Sequence[str]) -> list[str]:
    """List the texts that are sampled for the prompts, with the trigger words filled in."""
    texts = (prompt if isinstance(prompt, str) else prompt.prompt for prompt in prompts)
    return [filled for text in texts for filled in for_each_word(text, words)]


class Edit(NamedTuple):
    item: Item  # captioned with the source prompt
    strength: float
    passes: int


class Request(NamedTuple):
    """A validation prompt whose files have been read."""

    text: str
    conditions: tuple[Source, ...] = ()
    edit: Edit | None = None
    guides: tuple[GuideItem, ...] = ()
    given: GivenFile | None = None

    @property
    def items(self) -> list[Item]:
        """The clips that must be encoded for it."""
        return [part.item for part in (self.edit, self.given) if part]

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.text or BLANK, self.conditions)

    def filled_in(self, word: str) -> Request:
        """Put a trigger word in place of `[trigger]`."""
        edit = self.edit
        if edit:
            edit = edit._replace(item=replace(edit.item, captions=tuple(fill_in(c, word) for c in edit.item.captions)))
        return self._replace(text=fill_in(self.text, word), edit=edit)


def inspect_prompts(
    prompts: Sequence[str | ValidationPrompt],
    shape: tuple[int, int, int],
    geometry: Geometry,
    cache: Cache,
    guide_sound: bool = True,
    words: Sequence[str] = (),
) -> list[Request]:
    """Read the files of each prompt. `shape` is the samples' frames, height and width.

    A prompt with `[trigger]` gives one request for each of the trigger `words`.
    """
    requests = []
    for index, prompt in enumerate(prompts):
        with under(f"validation_prompts.{index}"):
            request = inspect_prompt(prompt, shape, geometry, cache, guide_sound)
        texts = (request.text, *(request.edit.item.captions if request.edit else ()))
        if not any(map(PLACEHOLDER.search, texts)):
            requests.append(request)
        elif words:
            requests += [request.filled_in(word) for word in words]
        else:
            logger.warning("The prompt %.80r has [trigger], %s.", request.text, NO_TRIGGER_WORD)
            requests.append(request)
    return requests


def inspect_prompt(
    prompt: str | ValidationPrompt, shape: tuple[int, int, int], geometry: Geometry, cache: Cache, guide_sound: bool
) -> Request:
    """Read a prompt's files. If they are gone, use what the cache remembers, so that a full cache works offline."""
    if isinstance(prompt, str):
        return Request(prompt)
    frames, size = shape[0], shape[1:]
    keys = asdict(replace(prompt, prompt="", strength=1, inversion_passes=1))
    keys = {name: value for name, value in keys.items() if value or name not in LATER_KEYS}
    key = (keys | ({} if guide_sound else {"guide_sound": False}), frames, size, asdict(geometry))
    found = None if all(map(os.path.isfile, prompt.files())) and not cache.bundle else cache.recall("prompts", key)
    if found is None:
        try:
            found = read_files(prompt, frames, size, geometry) | read_editing(prompt, shape, geometry, guide_sound)
        except DataError as error:
            raise ConfigError("", f"{error}.") from None
        cache.remember("prompts", key, found := to_plain(found))
    sources = tuple(map(Source.from_plain, found["conditions"]))
    item = found["edit"] and replace(Item.from_plain(found["edit"]), conditions=sources)
    edit = Edit(item, prompt.strength, prompt.inversion_passes) if item else None
    guides = tuple(map(GuideItem.from_plain, found.get("guides", ())))
    return Request(prompt.prompt, sources, edit, guides, GivenFile.from_plain(found.get("given")))


def read_editing(
    prompt: ValidationPrompt, shape: tuple[int, int, int], geometry: Geometry, sound: bool
) -> dict[str, Any]:
    given = None
    for role in (key for key in GIVING_KEYS if getattr(prompt, key)):
        extend_frames, mask = prompt.extend_frames or USUAL_EXTEND_FRAMES, Path(prompt.mask) if prompt.mask else None
        given = read_given(role, Path(getattr(prompt, role)), mask, extend_frames, shape, geometry)
        shape = (given.num_frames, *shape[1:])
    guides = [guide_for_prompt(Path(guide.path), guide.frame, shape, sound, geometry) for guide in prompt.guides]
    return {"guides": guides, "given": given}


def read_files(prompt: ValidationPrompt, frames: int, size: tuple[int, int], geometry: Geometry) -> dict[str, Any]:
    first, last, clip = (Path(name) if name else None for name in (prompt.first_frame, prompt.last_frame, prompt.edit))
    sources = conditions.keyframes_for_prompt(first, last, size)
    sources += conditions.references(list(map(Path, prompt.references)), (frames, *size), geometry)
    item = None
    if clip:
        with conditions.about("clip to edit", clip):
            if is_sound(clip):
                raise DataError("it is sound alone; give a clip or a still")
            entry = Entry(clip.name, clip).with_side_files(Finder())
            captions = captions_of(entry, DataConfig(dataset_name=str(clip), default_caption=""))
            captions = captions[:1] if prompt.source_prompt is None else (prompt.source_prompt or BLANK,)
            item = replace(shape(entry, Shaping(geometry, size, False, frames))[0], file=clip.name, captions=captions)
    return {"conditions": [asdict(source) for source in sources], "edit": item and item.to_plain()}
