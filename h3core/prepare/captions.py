"""Write a clip's caption in H3's format."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from h3core.data.scan.captions import in_h3_format
from h3core.data.triggers import with_trigger, words_in
from h3core.prepare.subtitles import FIRST, SECOND, Turn

BLACK_SCREEN = "a black screen"  # which is also what sound alone is trained with


class Shot(NamedTuple):
    start: float  # seconds into the clip
    description: str
    is_own: bool = False  # the user's words, which stay as they are


def dialogue(words: str, language: str) -> str:
    return f"<d>[{language}] {words}</d>"


def speech_of(
    turns: Sequence[Turn], language: str, subject: str | None, words: Sequence[str], named: Sequence[str] = ()
) -> str:
    """Write who says what. `subject` is the trigger word for a speaker without a name, and `words` are all of them.

    The speakers that are `named` in the file keep their numbers from clip to clip.
    """
    speakers = list(dict.fromkeys(name.casefold() for name in (*named, *(turn.speaker for turn in turns))))
    sentences = []
    for turn in turns:
        unnamed = {FIRST: subject or "The speaker", SECOND: "Another speaker"}
        name = unnamed.get(turn.speaker) or next(iter(words_in(turn.speaker, words)), turn.speaker)
        number = speakers.index(turn.speaker.casefold()) + 1
        sentences.append(f"{name} (S{number}) says: {dialogue(turn.words, language)}")
    return " ".join(sentences)


def sentence(text: str) -> str:
    text = text.strip()
    return text if re.search(r"([.!?。！？।…,;:][\"”’')」]*|</d>)$", text) else f"{text}."


def compose(
    shots: Sequence[Shot],
    speech: Shot | None,
    soundscape: str,
    music: str,
    style: str | None,
    trigger: str | None,
    words: Sequence[str] = (),
) -> str:
    """Write a caption. `speech` says who says what, and from when. `style` opens the first shot."""
    parts = []
    for number, shot in enumerate(shots, 1):
        description = sentence(shot.description)
        if (number > 1 or style) and not shot.is_own:
            description = re.sub(r"^(A|An|The|Two|Some)\b", lambda word: word[0].lower(), description)
        if number > 1:
            parts.append(f"[Shot {number}] At {shot.start // 60:02.0f}:{shot.start % 60:06.3f}, {description}")
        else:
            parts.append(f"[Shot 1] {style}, {description}" if style else f"[Shot 1] {description}")
    if not (speech and all(shot.description == BLACK_SCREEN for shot in shots)):  # there, the subject is only heard
        parts = with_trigger("\n".join(parts), trigger, words if trigger else ()).split("\n")
    if speech:
        parts[sum(shot.start <= speech.start for shot in shots[1:])] += f" {speech.description}"
    return in_h3_format(" ".join(parts), soundscape, music)
