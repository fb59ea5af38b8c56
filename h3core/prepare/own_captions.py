"""Take the user's caption apart into description and speech, so that each clip gets its share word for word."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from h3core.prepare.alignment import ALIKE, BY_CHANCE, agreement, shares_matched, words_of
from h3core.prepare.captions import DESCRIPTION, MUSIC, SOUNDSCAPE, Shot, dialogue
from h3core.prepare.sounds import shortened
from h3core.prepare.subtitles import FIRST, Speakers, Turn

FIELD = re.compile(rf"({DESCRIPTION}|{SOUNDSCAPE}|{MUSIC})\s*:", re.IGNORECASE)
SHOT = re.compile(r"\[Shot \d+\]\s*(?:At (?P<minutes>\d+):(?P<seconds>\d+(?:\.\d+)?),\s*)?")
VERB = r"\b(?:says?|said|saying|asks?|shouts?|whispers?|sings?|replies|answers|adds|tells \w+)\b"
MARKED = re.compile(r"<d>\s*(?:\[(?P<language>[^\]]*)\])?(?P<words>(?:(?!</?d>).)*)</d>", re.IGNORECASE)
QUOTED = re.compile(r"[\"“„«「](?P<words>[^\"”“»」<>]{1,2000})[\"”“»」]")
BEFORE_SPOKEN_QUOTE = re.compile(rf"(?<!that )(?<!which ){VERB}(?: \w+ly)?[:,]?\s*$", re.IGNORECASE)
# The end of a sentence that only introduces speech, as in "and (S1) says softly:".
INTRODUCTION = re.compile(
    rf",?\s*(?:\b(?:she|he|they|and|then|who)\s+)*(?:\(S\d+\)|{VERB})(?:(?!{VERB}).|(?<=\(S\d\) ){VERB})*$",
    re.IGNORECASE,
)
SENTENCE_START = re.compile(r"[.!?][\"”]?\s+|[。！？]")
LONGEST_SPEAKER = 3  # words; "A young woman" says nothing about a clip in which she is silent
USE_MARKS = "If it is said, write it as <d>[English] The words.</d> in your caption file."


class Line(NamedTuple):
    """Something that the user's caption has someone say."""

    words: str
    language: str | None = None
    lead: str = ""  # its sentence up to the words, as the user wrote it
    speaker: str | None = None  # only in a transcript, which has no lead

    def without_speech(self) -> str:
        """Give what the lead says of the picture, for a clip in which the line is not said."""
        rest = INTRODUCTION.sub("", self.lead.rstrip()).strip(" ,:;")
        return f" {rest}. " if len(words_of(rest)) > LONGEST_SPEAKER else " "


@dataclass(frozen=True)
class OwnCaption:
    """The user's caption of a whole file."""

    parts: tuple[str | int, ...] = ()  # its description in order: text, and the places of lines
    lines: tuple[Line, ...] = ()
    soundscape: str | None = None
    music: str | None = None
    has_format: bool = False  # H3's, with its fields
    notes: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, text: str, heard: Sequence[str], words: Sequence[str] = (), may_be_said: bool = False) -> OwnCaption:
        """Take a caption apart. Speech is what it marks with <d>, or what is among the file's `heard` words.

        `words` are the trigger words. With `may_be_said`, a plain text that was not heard gets a note.
        """
        before, *named = FIELD.split(text)
        fields = {name.lower(): " ".join(value.split()) for name, value in zip(named[::2], named[1::2], strict=True)}
        body = " ".join(f"{before} {fields.get(DESCRIPTION, '')}".split())
        own = described(body, heard)
        if not own.lines and not fields and not SHOT.search(body):
            if transcript := transcribed(text, heard, words):
                return transcript
            if body and (may_be_said or agreement(heard, words_of(body)) > BY_CHANCE + 0.1):
                note = f"Your caption is not what was heard, so it is used as the description. {USE_MARKS}"
                own = replace(own, notes=(note,))
        return replace(
            own, soundscape=fields.get(SOUNDSCAPE), music=fields.get(MUSIC), has_format=DESCRIPTION in fields
        )

    @property
    def has_style(self) -> bool:
        """Whether its first shot opens with a style, as in H3's format."""
        return self.has_format or any(SHOT.match(part) for part in self.parts[:1] if isinstance(part, str))

    def text(self, said: Mapping[int, str], language: str) -> str:
        """Write the description for a clip. `said` has the words of each line that is said there, by its place."""
        pieces = []
        for part in self.parts:
            if isinstance(part, str):
                pieces.append(part)
            elif part in said:
                pieces.append(self.lines[part].lead + dialogue(said[part], self.lines[part].language or language))
            else:
                pieces.append(self.lines[part].without_speech() + "\0")
        return " ".join(re.sub(r"\0[.,]?", "", "".join(pieces)).split())

    def shots(self, said: Mapping[int, str], language: str) -> list[Shot]:
        """Divide that description at its `[Shot 2] At 00:03.500,`. The times are the file's."""
        body = self.text(said, language)
        marks = [mark for mark in SHOT.finditer(body) if mark.start() and mark["seconds"]]
        starts = [0.0, *(60 * int(mark["minutes"]) + float(mark["seconds"]) for mark in marks)]
        edges = itertools.pairwise([0, *(mark.start() for mark in marks), len(body)])
        return [Shot(start, SHOT.sub("", body[a:b]).strip(), True) for start, (a, b) in zip(starts, edges, strict=True)]


def described(body: str, heard: Sequence[str]) -> OwnCaption:
    """Find the speech in a description: what is marked, and quotes that someone says and that were heard."""
    spoken, notes = list(MARKED.finditer(body)), []
    for quote in QUOTED.finditer(MARKED.sub(lambda marked: "<" * len(marked[0]), body)):
        if BEFORE_SPOKEN_QUOTE.search(body[max(0, quote.start() - 40) : quote.start()]):
            if shares_matched(heard, words_of(quote["words"]))[1] > ALIKE:
                spoken.append(quote)
            else:
                notes.append(f"{shortened(quote[0])} was not heard, so it stays in the description. {USE_MARKS}")
    parts: list[str | int] = []
    lines, position = list[Line](), 0
    for match in sorted(spoken, key=lambda match: match.start()):
        between = body[position : match.start()]
        lead = max((mark.end() for pattern in (SENTENCE_START, SHOT) for mark in pattern.finditer(between)), default=0)
        parts += [between[:lead], len(lines)]
        lines.append(Line(match["words"].strip(), match.groupdict().get("language"), between[lead:]))
        position = match.end()
    return OwnCaption((*parts, body[position:]), tuple(lines), notes=tuple(notes))


def transcribed(text: str, heard: Sequence[str], words: Sequence[str]) -> OwnCaption | None:
    """Read a plain text as a transcript, if it was heard. Sentences at its ends that were not are description."""
    rows = [" ".join(row.split()) for row in text.split("\n") if row.strip()]
    turns = Speakers(rows, words).turns([Turn(FIRST, row) for row in rows])
    sentences = [Turn(turn.speaker, part) for turn in turns for part in sentences_of(turn.words)]

    def written(some: Sequence[Turn]) -> list[str]:
        return [word for sentence in some for word in words_of(sentence.words)]

    ends: tuple[list[str], list[str]] = ([], [])
    for side in (0, -1):
        while len(sentences) > 1 and sentences[side].speaker == FIRST:
            rest = written(sentences[1:] if side == 0 else sentences[:-1])
            if len(rest) < len(heard) - 1 or agreement(heard, rest) <= agreement(heard, written(sentences)):
                break
            ends[side].append(sentences.pop(side).words)
    was_heard = shares_matched(heard, spoken := written(sentences))[1]
    # A description may repeat what is said, as in: A woman stands by a sign that says "Open all night".
    if was_heard <= ALIKE or (agreement(heard, spoken) < ALIKE and (was_heard < 0.8 or len(spoken) < 5)):
        return None
    if any(agreement(heard, words_of(quote["words"])) > agreement(heard, spoken) for quote in QUOTED.finditer(text)):
        return None
    description = " ".join([*ends[0], *reversed(ends[1])])
    note = f"“{shortened(description)}” was not heard, so it is used as the description. {USE_MARKS}"
    lines = tuple(Line(sentence.words, speaker=sentence.speaker) for sentence in sentences)
    return OwnCaption((description,), lines, notes=(note,) * bool(description))


def sentences_of(text: str) -> list[str]:
    edges = [0, *(mark.end() for mark in SENTENCE_START.finditer(text)), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges) if start < end]
