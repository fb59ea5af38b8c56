"""Take the user's caption apart into description and speech, so that each clip gets its share word for word."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from h3core.data.scan.captions import DESCRIPTION, MUSIC, SOUNDSCAPE, SPOKEN_LINE
from h3core.data.triggers import H3_OPENING
from h3core.prepare.alignment import ALIKE, BY_CHANCE, agreement, matcher, shares_matched, words_of
from h3core.prepare.captions import Shot, dialogue
from h3core.prepare.sounds import shortened
from h3core.prepare.subtitles import FIRST, Speakers, Turn

FIELD = re.compile(rf"({DESCRIPTION}|{SOUNDSCAPE}|{MUSIC})\s*:", re.IGNORECASE)
SHOT = re.compile(r"\[Shot \d+\]\s*(?:At (?P<minutes>\d+):(?P<seconds>\d+(?:\.\d+)?),\s*)?")
VERB = r"\b(?:says?|said|saying|asks?|shouts?|whispers?|sings?|replies|answers|adds|tells \w+)\b"
MARKED = re.compile(SPOKEN_LINE, re.IGNORECASE)
QUOTED = re.compile(r"[\"“„«「](?P<words>[^\"”“»」<>]{1,2000})[\"”“»」]")
BEFORE_WRITING = re.compile(rf"\b((that|which) {VERB}|reads?|reading|written|labell?ed|titled|words?)[:,]?\s*$", re.I)
# The end of a sentence that only introduces speech, as in "and (S1) says softly:".
INTRODUCTION = re.compile(
    rf",?\s*(?:\b(?:she|he|they|and|then|who)\s+)*"
    rf"(?:\(S\d+\)(?:\s+[\w'-]+,?){{0,6}}|{VERB}(?: \w+ly| to \w+(?: \w+)?)?)\s*[:,]?$",
    re.IGNORECASE,
)
ATTRIBUTION = re.compile(rf",? (?:{VERB}(?: \w+){{1,2}}|(?:\w+ ){{1,2}}{VERB})(?: \w+ly)?\.")  # after the words
# "A young woman" alone says nothing about a clip in which she is silent.
ONLY_A_SPEAKER = re.compile(r"(\w+|(an?|the|another) (\w+|\w+ (man|woman|person|boy|girl|child|voice)))?", re.I)
TIME_STAMP = re.compile(r"^\s*\d+(:\d\d)+(\.\d+)?\s*$|[\[(]\d+(:\d\d)+(\.\d+)?[\])]", re.MULTILINE)
REMARK = re.compile(r"\[[^\]]*\]|\((?!S\d+\))[^)]*\)")
SENTENCE_START = re.compile(r"[.!?][\"”]?\s+|[。！？]")
USE_MARKS = "If it is said, write it as <d>[English] The words.</d> in your caption file."


class Line(NamedTuple):
    """Something that the user's caption has someone say."""

    words: str
    language: str | None = None
    lead: str = ""  # its sentence up to the words, as the user wrote it
    speaker: str | None = None  # only in a transcript, which has no lead
    tail: str = ""  # what names the speaker after the words

    def without_speech(self) -> str:
        """Give what the lead says of the picture, for a clip in which the line is not said."""
        rest = INTRODUCTION.sub("", self.lead.rstrip()).strip(" ,:;")
        return " " if ONLY_A_SPEAKER.fullmatch(rest) else f" {rest}. "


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
    def of(
        cls,
        text: str,
        heard: Sequence[str],
        words: Sequence[str] = (),
        may_be_said: bool = False,
        is_said: bool = False,
    ) -> OwnCaption:
        """Take a caption apart. Speech is what it marks with <d>, or what is among the file's `heard` words.

        `words` are the trigger words. With `may_be_said`, a plain text that was not heard gets a note.
        With `is_said`, it is known to be a transcript.
        """
        before, *named = FIELD.split(text)
        fields = {name.lower(): " ".join(value.split()) for name, value in zip(named[::2], named[1::2], strict=True)}
        body = " ".join(f"{before} {fields.get(DESCRIPTION, '')}".split())
        own = described(body, heard)
        if not own.lines and not fields and not SHOT.search(body) and not re.search("</?d>", body):
            if transcript := transcribed(text, heard, words, is_said):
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

    @property
    def style(self) -> str | None:
        """The style that its first shot opens with."""
        opening = H3_OPENING.match(self.text({}, "")) if self.has_style else None
        return opening[3].rstrip(", ") if opening and opening[3] else None

    def text(self, said: Mapping[int, str], language: str) -> str:
        """Write the description for a clip. `said` has the words of each line that is said there, by its place."""
        pieces = []
        for part in self.parts:
            if isinstance(part, str):
                pieces.append(part)
            elif part in said:
                line = self.lines[part]
                pieces.append(line.lead + dialogue(said[part], line.language or language) + line.tail)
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
    """Find the speech in a description: what is marked, and quotes that are what was heard."""
    marked, unmarked = list(MARKED.finditer(body)), MARKED.sub(lambda line: "<" * len(line[0]), body)
    quotes = [quote for quote in QUOTED.finditer(unmarked) if not BEFORE_WRITING.search(before(quote))]
    spoken = [quote for quote in quotes if shares_matched(heard, words_of(quote["words"]))[1] > ALIKE]
    lines_found = sorted([*marked, *spoken], key=lambda match: match.start())
    # A few words of a sign may be among the speech by chance.
    if shares_matched(heard, [word for line in lines_found for word in words_of(line["words"])])[0] < ALIKE:
        lines_found, spoken = marked, []
    notes = [
        f"{shortened(quote[0])} is not what was heard, so it stays in the description. {USE_MARKS}"
        for quote in quotes
        if quote not in spoken and re.search(VERB, before(quote), re.IGNORECASE)
    ]
    notes += ["In your caption, <d> and </d> do not pair up. Correct that."] * bool(re.search("</?d>", unmarked))
    parts: list[str | int] = []
    lines, position = list[Line](), 0
    for match in lines_found:
        between, after = body[position : match.start()], ATTRIBUTION.match(body, match.end())
        lead = max((mark.end() for pattern in (SENTENCE_START, SHOT) for mark in pattern.finditer(between)), default=0)
        parts += [between[:lead], len(lines)]
        language, tail = match.groupdict().get("language"), after[0] if after else ""
        lines.append(Line(match["words"].strip(), language, between[lead:], tail=tail))
        position = (after or match).end()
    return OwnCaption((*parts, body[position:]), tuple(lines), notes=tuple(notes))


def before(quote: re.Match[str]) -> str:
    return quote.string[max(0, quote.start() - 40) : quote.start()]


def transcribed(text: str, heard: Sequence[str], words: Sequence[str], is_said: bool) -> OwnCaption | None:
    """Read a plain text as a transcript, if it was heard. What was not heard at its ends is description."""
    text = TIME_STAMP.sub(" ", text)
    remarks = [remark for remark in REMARK.findall(text) if shares_matched(heard, words_of(remark))[1] <= ALIKE]
    text = REMARK.sub(lambda remark: " " if remark[0] in remarks else remark[0], text)
    rows = [" ".join(row.split()) for row in text.split("\n") if row.strip()]
    turns = Speakers(rows, words).turns([numbered(row) for row in rows])
    sentences = [Turn(turn.speaker, part) for turn in turns for part in sentences_of(turn.words)]

    def written(some: Sequence[Turn]) -> list[str]:
        return [word for sentence in some for word in words_of(sentence.words)]

    ends: tuple[list[str], list[str]] = ([], [])
    for side in () if is_said else (0, -1):
        while len(sentences) > 1 and sentences[side].speaker == FIRST:
            rest = written(sentences[1:] if side == 0 else sentences[:-1])
            if len(rest) < len(heard) - 1 or agreement(heard, rest) <= agreement(heard, written(sentences)):
                break
            ends[side].append(sentences.pop(side).words.strip())
    was_heard = shares_matched(heard, spoken := written(sentences))[1]
    if not is_said:
        if was_heard <= ALIKE or (agreement(heard, spoken) < ALIKE and (was_heard < 0.8 or len(spoken) < 5)):
            return None
        # A description may repeat what is said, as in: A woman stands by a sign that says "Open all night".
        if any(agreement(heard, words_of(own["words"])) > agreement(heard, spoken) for own in QUOTED.finditer(text)):
            return None
    description = " ".join([*ends[0], *reversed(ends[1])])
    notes = [f"“{shortened(description)}” was not heard, so it is used as the description. {USE_MARKS}"] * bool(
        description
    )
    notes += [f"Your caption remarks {shortened(' '.join(remarks))}, which is left out of the dialogue."] * bool(
        remarks
    )
    if (
        all(sentence.speaker == FIRST for sentence in sentences)
        and not is_said
        and (count := unheard_lead(heard, spoken))
    ):
        lead, said = "".join(spoken[:count]), "".join(spoken[count:]).strip()
        said = re.sub(r"^['‘\"“](.*)['’\"”]([.!?]?)$", r"\1\2", said)
        return OwnCaption((f"{description} ", 0), (Line(said, lead=lead),), notes=tuple(notes))
    lines = tuple(Line(sentence.words, speaker=sentence.speaker) for sentence in sentences)
    return OwnCaption((description,), lines, notes=tuple(notes))


def numbered(row: str) -> Turn:
    """Read a transcript's row, which may start with its speaker's number, as in H3's format."""
    number = re.match(r"\(S(\d+)\):?\s*", row)
    return Turn(f"Speaker {number[1]}", row[number.end() :]) if number else Turn(FIRST, row)


def unheard_lead(heard: Sequence[str], written: Sequence[str]) -> int:
    """Count the first words of a text that were not heard and that introduce the rest, as "A woman says" does."""
    kind, _, stop, _, count = matcher(heard, written).get_opcodes()[0]
    for length in range(count - stop if kind != "equal" else 0, 0, -1):
        lead = "".join(written[:length]).strip()
        if lead.endswith(":") or INTRODUCTION.search(lead) or (kind == "insert" and lead.endswith(",") and length > 1):
            return length if length < len(written) else 0
    return 0


def sentences_of(text: str) -> list[str]:
    edges = [0, *(mark.end() for mark in SENTENCE_START.finditer(text)), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges) if start < end]
