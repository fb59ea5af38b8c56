"""Say how much of the footage is trained on, and which captions and tracks do not fit their clips."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from h3core.data.config import DataConfig
from h3core.data.items import Item
from h3core.data.sources.unused import some_of
from h3core.data.triggers import DIALOGUE, NO_TRIGGER_WORD, PLACEHOLDER, word_of_file, words_shown

logger = logging.getLogger(__name__)

SLACK = 0.1  # seconds that a clip may lose without losing a word
LOW_USE = 0.5
SPEECH = re.compile(r"<d>|\b(says?|said|asks?|shouts?|whispers?|sings?|replies)\b[:,]?\s*[\"“]", re.IGNORECASE)
WRITING = re.compile(r"\b(that|which) (says?|said)\b", re.IGNORECASE)  # as of a sign or a shirt
LANGUAGE = re.compile(r"\s*\[[A-Z][A-Za-z ]{2,}\]")
FORM = "write <d>[English] The exact words.</d>"


class Use(NamedTuple):
    """How many seconds of one source file are trained on."""

    file: str
    used: float
    offered: float  # by the manifest's rows, or else the whole file
    whole: float

    def __str__(self) -> str:
        return f"{self.file}: {self.used:.1f} s of {self.whole:.1f} s"


def use_by_file(items: Sequence[Item]) -> list[Use]:
    """Measure how much of each clip and sound file is used. Stills and rows of latents are always used whole."""
    by_file = defaultdict(list)
    for item in items:
        if item.span:
            by_file[item.file, item.span.file_seconds].append(item)
    return [
        Use(
            file,
            used=covered([(item.cut.start, item.cut.start + (item.sound_seconds or item.cut.seconds)) for item in own]),
            offered=covered([(item.span.start, item.span.end) for item in own if item.span]),
            whole=seconds,
        )
        for (file, seconds), own in by_file.items()
    ]


def used_in_part(items: Sequence[Item]) -> list[Use]:
    """List the files that are only partly used, those that lose the most first."""
    shortened = (use for use in use_by_file(items) if use.whole - use.used > SLACK)
    return sorted(shortened, key=lambda use: use.used - use.whole)


def covered(intervals: list[tuple[float, float]]) -> float:
    total, reached = 0.0, 0.0
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def report_use(items: Sequence[Item], config: DataConfig) -> None:
    uses = use_by_file(items)
    if not uses:
        return
    used, whole = sum(use.used for use in uses), sum(use.whole for use in uses)
    message = f"Using {used:,.1f} s of {whole:,.1f} s of footage ({min(used / whole, 1):.0%}) in {config.dataset_name}."
    if shortened := used_in_part(items):
        message += f" Used in part: {some_of([str(use) for use in shortened])}."
    if used < LOW_USE * sum(use.offered for use in uses) and config.num_frames > 1:
        logger.warning("%s To use more, cut long footage into captioned clips with `h3core prepare`.", message)
    else:
        logger.info("%s", message)


def report_misfits(items: Sequence[Item], config: DataConfig) -> None:
    files: dict[str, dict[str, None]] = defaultdict(dict)
    for item in items:
        for problem in problems_of(item, config):
            files[problem][item.file] = None
    for problem, names in files.items():
        logger.warning("In %s, %s: %s.", config.dataset_name, some_of(list(names)), problem)
    words = [subject.word for subject in config.subjects]
    shown = {word for item in items for caption in item.captions for word in words_shown(caption, words)}
    if unseen := [word for word in words if word not in shown]:
        fix = "Put each subject's files into a folder named like its word, or write the word into their captions."
        logger.warning("In %s, no file shows %s. %s", config.dataset_name, some_of(unseen), fix)


def problems_of(item: Item, config: DataConfig) -> list[str]:
    """List what does not fit in one item, each with its fix."""
    return [*misfits(item, config.num_frames), *subject_misfits(item, config)]


def subject_misfits(item: Item, config: DataConfig) -> Iterator[str]:
    words = config.trigger_words()
    if not words and any(map(PLACEHOLDER.search, item.captions)):
        yield f"the caption has [trigger], {NO_TRIGGER_WORD}"
    if not config.subjects:
        return
    of_folder = word_of_file(item.file, config.dataset_name, config.subjects)
    for caption in item.captions:
        if not (shown := words_shown(caption, words)):
            yield "neither the caption nor the folder names a subject, so it is trained without a trigger word"
        elif of_folder and of_folder not in shown:
            yield f"the folder is that of {of_folder}, but the caption names only {' and '.join(shown)}; correct one"


def misfits(item: Item, num_frames: int = 0) -> Iterator[str]:
    if item.track_note:
        yield item.track_note
    if item.lacks_sound:
        yield "the sound has a long gap, starts late or ends early, so no sound is trained there; trim or fix the file"
    is_cut = item.span is not None and item.span.end - item.span.start - item.cut.seconds > SLACK
    for caption in item.captions:
        speaks = SPEECH.search(WRITING.sub("", caption))
        if speaks and is_cut and "<cutoff>" not in caption:
            can_pad = not item.has_video and item.cut.num_frames < num_frames
            fix = "set pad_sound: true" if can_pad else "raise num_frames, or cut and caption it with `h3core prepare`"
            yield f"the caption has dialogue, but the clip is cut or windowed, so it has only part of the words; {fix}"
        if speaks and not item.has_audio and not item.lacks_sound:
            yield "the caption has dialogue, but the item has no sound; remove the words, or add the sound"
        if re.search(r"</?d>", DIALOGUE.sub("", caption)):
            yield f"<d> and </d> do not pair up; {FORM}"
        if not all(LANGUAGE.match(match["inside"]) for match in DIALOGUE.finditer(caption)):
            yield f"<d> lacks its language; {FORM}"
