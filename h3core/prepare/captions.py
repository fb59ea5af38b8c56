"""Write a clip's caption in H3's format, from what was seen and heard and from the user's own caption."""

from __future__ import annotations

import bisect
import difflib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from h3core.data.scan.captions import with_trigger

DESCRIPTION, SOUNDSCAPE, MUSIC = "integrated_multimodal_description", "overall_soundscape", "non_diegetic_music"
FIELD = re.compile(rf"({DESCRIPTION}|{SOUNDSCAPE}|{MUSIC}):")
SHOT = re.compile(r"\[Shot \d+\]\s*(?:At (?P<minutes>\d+):(?P<seconds>\d+(?:\.\d+)?),\s*)?")
SPEAKER = r"(?:\b(?:she|he|they|and|then)\s+)*(?:\(S\d+\)\s*)?"
VERB = r"(?:says?|said|asks?|shouts?|whispers?|sings?|replies|adds)[:,]?\s*"
SAID = re.compile(
    rf"{SPEAKER}(?:(?:{VERB})?<d>\s*(?:\[[^\]]*\])?(?P<marked>.*?)</d>|{VERB}[\"“](?P<quoted>[^\"”]*)[\"”])",
    re.IGNORECASE,
)
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Chinese characters
WORD = re.compile(rf"[{UNSPACED}]\W*|[^\s{UNSPACED}]+\s*")
ALIKE = 0.5  # the share of a text's words that must have been heard, for it to be a transcript


class Shot(NamedTuple):
    start: float  # seconds into the clip
    description: str


@dataclass(frozen=True)
class OwnCaption:
    """The user's caption of a whole file, taken apart."""

    shots: tuple[Shot, ...] = ()
    words: str = ""
    soundscape: str | None = None
    music: str | None = None
    has_format: bool = False  # H3's, so its first shot opens with the style

    @classmethod
    def of(cls, text: str, heard: Sequence[str]) -> OwnCaption:
        """Take a caption apart. `heard` are the clips' words; a plain text that matches them is a transcript."""
        before, *named = FIELD.split(" ".join(text.split()))
        fields = {name: value.strip() for name, value in zip(named[::2], named[1::2], strict=True)}
        body = f"{before} {fields.get(DESCRIPTION, '')}".strip()
        words = " ".join((said["marked"] or said["quoted"] or "").strip() for said in SAID.finditer(body))
        if not words and not fields and share_heard(body, heard) >= ALIKE:
            return cls(words=body)
        body = " ".join(SAID.sub("", body).split())
        marks = [mark for mark in SHOT.finditer(body) if mark.start()]
        starts = [0.0, *(60 * int(mark["minutes"] or 0) + float(mark["seconds"] or 0) for mark in marks)]
        edges = itertools.pairwise([0, *(mark.start() for mark in marks), len(body)])
        shots = [Shot(start, SHOT.sub("", body[a:b]).strip()) for start, (a, b) in zip(starts, edges, strict=True)]
        described = tuple(shot for shot in shots if re.search(r"\w", shot.description))
        return cls(described, words, fields.get(SOUNDSCAPE), fields.get(MUSIC), DESCRIPTION in fields)

    def shot_at(self, seconds: float) -> Shot:
        return next((shot for shot in reversed(self.shots) if shot.start <= seconds), self.shots[0])


def words_of(text: str) -> list[str]:
    """Split a text into words, each with the space after it. In Chinese and Japanese each character is a word."""
    return WORD.findall(" ".join(text.split()) + " ")


def matcher(text: str, heard: Sequence[str]) -> difflib.SequenceMatcher[str]:
    said = [word for words in heard for word in words_of(words)]
    plain_said, plain_text = (
        [re.sub(r"\W", "", word).casefold() for word in words] for words in (said, words_of(text))
    )
    return difflib.SequenceMatcher(None, plain_said, plain_text, autojunk=False)


def share_heard(text: str, heard: Sequence[str]) -> float:
    return matcher(text, heard).ratio() if text else 0.0


def corrected(heard: Sequence[str], transcript: str) -> list[str]:
    """Correct each clip's words by the transcript. At a clip's ends, keep those heard, since clips may overlap."""
    if len(heard) == 1 and transcript:
        return [transcript]
    if share_heard(transcript, heard) < ALIKE:
        return list(heard)
    said, written = [word for words in heard for word in words_of(words)], words_of(transcript)
    ends = list(itertools.accumulate(len(words_of(words)) for words in heard))
    clips = [""] * len(heard)
    for _, first, stop, first_written, stop_written in matcher(transcript, heard).get_opcodes():
        own, theirs = said[first:stop], written[first_written:stop_written]
        is_inside = first > 0 and bisect.bisect_left(ends, first) == bisect.bisect_right(ends, stop)
        if is_inside:
            clips[bisect.bisect_right(ends, first)] += "".join(theirs)
            continue
        if len(own) != len(theirs):
            theirs = [next(iter(difflib.get_close_matches(word, theirs, 1, 0.75)), word) for word in own]
        for position, word in enumerate(theirs, first):
            clips[bisect.bisect_right(ends, position)] += word
    return [words.strip() for words in clips]


def sentence(text: str) -> str:
    text = text.strip().rstrip(",;:")
    return text if text.endswith((".", "!", "?", "。")) else f"{text}."


def compose(
    shots: Sequence[Shot], dialogue: Shot | None, soundscape: str, music: str, style: str | None, trigger: str | None
) -> str:
    """Write a caption. `dialogue` has the <d> element and its start time. `style` opens the first shot."""
    parts = []
    for number, shot in enumerate(shots, 1):
        description = sentence(shot.description)
        if number > 1 or style:
            description = re.sub(r"^(A|An|The|Two|Some)\b", lambda word: word[0].lower(), description)
        if number > 1:
            parts.append(f"[Shot {number}] At {shot.start // 60:02.0f}:{shot.start % 60:06.3f}, {description}")
        else:
            parts.append(f"[Shot 1] {style}, {description}" if style else f"[Shot 1] {description}")
    picture = with_trigger("\n".join(parts), trigger).split("\n")
    if dialogue:
        index = sum(shot.start <= dialogue.start for shot in shots[1:])
        picture[index] += f" {trigger or 'The speaker'} (S1) says: {dialogue.description}"
    return f"{DESCRIPTION}: {' '.join(picture)}\n\n{SOUNDSCAPE}: {soundscape}\n\n{MUSIC}: {music}"
