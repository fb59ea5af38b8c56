"""An entry's captions as they will be trained."""

from __future__ import annotations

import re

from h3core.data.config import DataConfig
from h3core.data.sources.entries import EMBEDDED_SUFFIX, Entry
from h3core.data.triggers import with_trigger, word_of_file
from h3core.errors import DataError
from h3core.files import read_text

BLANK = " "  # the empty string has no tokens
MAX_CAPTION_CHARACTERS = 32_000
DESCRIPTION, SOUNDSCAPE, MUSIC = "integrated_multimodal_description", "overall_soundscape", "non_diegetic_music"
SPOKEN_LINE = r"<d>\s*(?:\[(?P<language>[^\]]*)\])?(?P<words>(?:(?!</?d>).)*)</d>"


def in_h3_format(description: str, soundscape: str, music: str) -> str:
    return f"{DESCRIPTION}: {description}\n\n{SOUNDSCAPE}: {soundscape}\n\n{MUSIC}: {music}"


def own_captions(entry: Entry, per_line: bool = False) -> tuple[str, ...]:
    """Read the captions as the user wrote them, in the manifest or beside the file."""
    if entry.captions or not entry.caption_file:
        return entry.captions
    text = read_text(entry.caption_file, max_bytes=2**20)
    return tuple(part.strip() for part in (text.split("\n") if per_line else [text]) if part.strip())


def captions_of(entry: Entry, config: DataConfig) -> tuple[str, ...]:
    captions = own_captions(entry, config.caption_per_line)
    word = word_of_file(entry.file, config.dataset_name, config.all_subjects())
    if not captions:
        fallback = config.default_caption if config.default_caption is not None else word or config.trigger_word
        if fallback is None:
            stem = entry.path.stem if entry.path else entry.file
            place = "its row" if entry.path and entry.path.suffix == EMBEDDED_SUFFIX else f"{stem}.txt or the manifest"
            raise DataError(f"it has no caption; write one in {place}, or set default_caption")
        captions = (fallback.strip(),)
    words = config.trigger_words()
    return tuple(checked(with_trigger(checked(caption), word, words)) or BLANK for caption in captions)


def checked(caption: str) -> str:
    if len(caption) > MAX_CAPTION_CHARACTERS:
        limit = f"over the limit of {MAX_CAPTION_CHARACTERS:,}"
        raise DataError(f"its caption has {len(caption):,} characters, {limit}; shorten it")
    if re.search("[\ud800-\udfff]", caption):
        raise DataError("its caption has a broken character (half of a surrogate pair); type it again")
    return caption
