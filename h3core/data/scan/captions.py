"""An entry's captions as they will be trained."""

from __future__ import annotations

import re

from h3core.data.config import DataConfig
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import beside
from h3core.errors import DataError
from h3core.files import read_text

BLANK = " "  # the empty string has no tokens
MAX_CAPTION_CHARACTERS = 32_000


def captions_of(entry: Entry, config: DataConfig) -> tuple[str, ...]:
    captions = list(entry.captions)
    if not captions and entry.path and (file := beside(entry.path, [".txt"])):
        text = read_text(file, max_bytes=2**20)
        captions = [part.strip() for part in (text.split("\n") if config.caption_per_line else [text]) if part.strip()]
    if not captions:
        fallback = config.default_caption if config.default_caption is not None else config.trigger_word
        if fallback is None:
            stem = entry.path.stem if entry.path else entry.file
            raise DataError(f"it has no caption; write one in {stem}.txt or the manifest, or set default_caption")
        captions = [fallback.strip()]
    return tuple(checked(with_trigger(caption, config.trigger_word)) or BLANK for caption in captions)


def with_trigger(caption: str, trigger: str | None) -> str:
    if not trigger:
        return caption
    caption = caption.replace("[trigger]", trigger)
    if re.search(rf"(?<![A-Za-z0-9]){re.escape(trigger)}(?![A-Za-z0-9])", caption):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def checked(caption: str) -> str:
    if len(caption) > MAX_CAPTION_CHARACTERS:
        limit = f"over the limit of {MAX_CAPTION_CHARACTERS:,}"
        raise DataError(f"its caption has {len(caption):,} characters, {limit}; shorten it")
    if re.search("[\ud800-\udfff]", caption):
        raise DataError("its caption holds half of a surrogate pair; type that character again")
    return caption
