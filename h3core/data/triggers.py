"""Trigger words: how they are found in a text, put into it and replaced, and which subject a file shows."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from h3core.config.schema import REQUIRED, convert, convert_at, parsed, setting, under
from h3core.errors import ConfigError, DataError

PLACEHOLDER = re.compile(r"\[trigger\]", re.IGNORECASE)
H3_OPENING = re.compile(
    r"(integrated_multimodal_description:\s*|^\s*(?=\[Shot 1\]))"
    r"(\[Shot 1\]\s*((?!(?:An?|The) )[^,.<\n\"“]{1,40}, )?)?"  # the style, unless a sentence starts here
)
DIALOGUE = re.compile(r"<d>(?P<inside>(?:(?!</?d>).)*)</d>", re.DOTALL)
MOST_SUBJECTS = 100
NO_TRIGGER_WORD = "but no trigger word is set, so it stays as it is; set trigger_word, or write the word itself"

KATAKANA = "\u30a1-\u30fa\u30fc-\u30ff\uff66-\uff9f"
HANGUL = "\u1100-\u11ff\u3130-\u318f\uac00-\ud7af"
# Thai, Lao, Tibetan, Burmese, Khmer, kana and Chinese characters: no space shows where their words end.
UNSPACED = f"\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff{KATAKANA}\U00020000-\U0003ffff"


@dataclass(frozen=True, kw_only=True)
class Subject:
    word: str = setting(REQUIRED, "The subject's trigger word.")
    class_word: str | None = setting(
        None, "Replaces the word in preserved captions, such as `a woman`. Default: preservation's `class_word`."
    )
    folder: str | None = setting(
        None, "The dataset's subfolder with this subject's files. Default: one that is named like the word."
    )


def read_subjects(values: Any) -> list[Subject]:
    """Read a list of subjects. Each is a word or a mapping."""
    listed = (v if isinstance(parsed(v), dict | Subject) else {"word": v} for v in convert(list, values))
    return [convert_at(index, Subject, value) for index, value in enumerate(listed)]


def check_words(words: Sequence[str]) -> None:
    if len(words) > MOST_SUBJECTS:
        raise ConfigError("", f"has {len(words)} words, over the limit of {MOST_SUBJECTS}. Remove some.")
    for index, word in enumerate(words):
        if not word.strip() or len(word.splitlines()) > 1 or PLACEHOLDER.search(word):
            raise ConfigError("", f"{word!r} must be one or a few words, on one line.")
        if any(trigger_pattern(other).fullmatch(word.strip()) for other in words[:index]):
            raise ConfigError("", f"names {word!r} twice. Upper and lower case count as the same, so remove one.")


def words_given(given: Sequence[str] | str | None) -> list[str]:
    """Check the words of `--trigger`, which is given once for each subject."""
    words = [word.strip() for word in ([given] if isinstance(given, str) else given or ())]
    with under("--trigger"):
        check_words(words)
        for word in words:
            if not word.isprintable():
                raise ConfigError("", f"{word!r} must be one or a few words, on one line.")
            if looks_like_list(word):
                raise ConfigError("", "takes one word. Repeat the flag for each subject.")
    return words


def looks_like_list(word: str) -> bool:
    return bool(re.fullmatch(r"\s*\[.+,.+\]\s*", word))


@cache
def marks() -> str:
    """List the accents and vowel signs, which are part of a word although `\\w` does not match them."""
    signs = (chr(code) for code in range(0x300, 0x1F000) if not 0xFE00 <= code <= 0xFE0F)  # those choose emoji forms
    joiners = "\N{SOFT HYPHEN}\N{ZERO WIDTH NON-JOINER}"
    return joiners + "".join(sign for sign in signs if unicodedata.category(sign).startswith("M"))


@cache
def trigger_pattern(trigger: str) -> re.Pattern[str]:
    """Make a pattern that finds the trigger word in any case, where it is not part of a longer word."""
    word = trigger.strip() or trigger
    cases = (word, word.upper(), word.casefold())  # one letter may become two, as in German
    spellings = dict.fromkeys(unicodedata.normalize(form, case) for case in cases for form in ("NFC", "NFD"))
    either = "|".join(r"\s+".join(map(re.escape, spelling.split() or [spelling])) for spelling in spellings)
    # `don` is not in `don't`. Korean joins its particles to the end of a name.
    before, after = continuing(word[:1], UNSPACED), continuing(word[-1:], UNSPACED + HANGUL)
    return re.compile(rf"(?<!{before})(?:{either})(?![{marks()}]|['\u2019]t\b|{after})", re.IGNORECASE)


def continuing(edge: str, unspaced: str) -> str:
    """Make a pattern for one character that would continue a word which has the character `edge` at its end."""
    if re.match(f"[{KATAKANA}]", edge):  # Japanese writes a foreign name as one run of these
        return f"[{KATAKANA}]"
    if re.match(f"[{unspaced}]", edge):
        return r"[^\s\S]"  # nothing
    others = "" if re.match(f"[{HANGUL}]", edge) else HANGUL
    return rf"(?![{unspaced}{others}])[\w{marks()}]"


def replace_words(text: str, words: Sequence[str], replacement: Callable[[str, str], str]) -> str:
    """Replace each trigger word by `replacement(word, as it is written)`. `anna maria` wins over `anna`."""
    matches = [(match, word) for word in words for match in trigger_pattern(word).finditer(text)]
    pieces, position = [], 0
    for match, word in sorted(matches, key=lambda pair: (pair[0].start(), -pair[0].end())):
        if match.start() >= position:
            pieces += [text[position : match.start()], replacement(word, match[0])]
            position = match.end()
    return "".join(pieces) + text[position:]


def words_in(text: str, words: Sequence[str]) -> list[str]:
    """List the trigger words that a text has."""
    found: dict[str, str] = {}
    replace_words(text, words, found.setdefault)
    return list(found)


def words_shown(text: str, words: Sequence[str]) -> list[str]:
    """List the subjects that a caption shows. Among several, one whose name is only spoken does not count."""
    return words_in(DIALOGUE.sub(" ", text) if len(words) > 1 else text, words)


def with_class_words(text: str, subjects: Sequence[Subject], default: str | None = None) -> str:
    """Replace each subject's word by its class word, or else by `default`."""
    classes = {subject.word: subject.class_word or default for subject in subjects}
    return replace_words(text, list(classes), lambda word, written: classes[word] or written)


def fill_in(text: str, word: str) -> str:
    return PLACEHOLDER.sub(lambda _: word, text)


def for_each_word(prompt: str, words: Sequence[str]) -> list[str]:
    """Make one prompt for each trigger word, if the prompt has `[trigger]`."""
    return [fill_in(prompt, word) for word in words] if words and PLACEHOLDER.search(prompt) else [prompt]


def with_trigger(caption: str, trigger: str | None, words: Sequence[str] = ()) -> str:
    """Make a caption name its file's subject, `trigger`, unless it names one of all the subjects' `words`."""
    if not trigger:
        if words and PLACEHOLDER.search(caption):
            fix = "write the subject's word instead, or move the file into that subject's folder"
            raise DataError(f"its caption has [trigger], but it is in no subject's folder; {fix}")
        return caption
    caption = fill_in(caption, trigger)
    if words_shown(caption, words or [trigger]):
        return caption
    return insert_trigger(caption, trigger) if caption else trigger


def insert_trigger(caption: str, trigger: str) -> str:
    """Put the trigger word first. In H3's format the field's name, `[Shot 1]` and the style stay in front of it."""
    opening = H3_OPENING.search(caption)
    position = opening.end() if opening else len(caption) - len(caption.lstrip())
    return f"{caption[:position]}{trigger}, {caption[position:]}"


def word_of_file(file: str, dataset: str, subjects: Sequence[Subject]) -> str | None:
    """Find the subject whose folder has a file, given its name in the dataset. A lone subject has all files."""
    if len(subjects) < 2 and not any(subject.folder for subject in subjects):
        return subjects[0].word if subjects else None
    root = Path(os.path.abspath(dataset))
    root = root.parent if root.is_file() else root
    folder = Path(os.path.abspath(root / file)).parent
    # Folders above the dataset do not count, since a home folder may have a subject's name too.
    top = Path(os.path.commonpath([root, folder])) if folder.anchor == root.anchor else folder.parent
    top = top.parent if top == root else top
    for place in (folder, *folder.parents):
        for subject in subjects:
            if place != top and is_folder_of(subject, place):
                return subject.word
        if place == top:
            break
    return None


def is_folder_of(subject: Subject, folder: Path) -> bool:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()

    if subject.folder is None:  # kohya's scripts put the number of repeats in front
        return plain(subject.word) in (plain(folder.name), re.sub(r"^\d+ ", "", plain(folder.name)))
    wanted = PurePosixPath(subject.folder.replace("\\", "/")).parts
    return bool(wanted) and list(map(plain, folder.parts[-len(wanted) :])) == list(map(plain, wanted))
