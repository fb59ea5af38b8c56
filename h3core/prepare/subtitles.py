"""Read SRT and WebVTT subtitles, and tell who speaks in them or in a transcript."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import webvtt

from h3core.data.sources.folder import Finder, fold
from h3core.data.triggers import trigger_pattern
from h3core.errors import DataError
from h3core.prepare.speech import ANNOTATION, known_language

SUFFIXES = (".srt", ".vtt")
MOST_BYTES = 16 * 2**20
TIME = r"(?:\d{1,3}:)?\d{1,2}:\d{1,2}(?:[.,]\d{1,3})?"
# Whisper's command line writes the times in brackets, with the words on the same line.
TIMING = re.compile(rf"\s*(?P<bracket>\[)?({TIME})\s*(?(bracket)--?>|-->)\s*({TIME})(?(bracket)\]|(?!\S))(?P<words>.*)")
SETTINGS = re.compile(r"(\s+(align|line|position|size|vertical|region|[XY][12]):\S+)*\s*")  # after the times
MARKUP = re.compile(r"\{\\[^}]*\}")  # positions, which SRT borrows from another format
VOICE = re.compile(r"<v(?:\.[\w.-]+)?\s+([^>]+)>")
LABEL = re.compile(r"(?P<name>[^\W\d_][\w.'-]*(?: [\w.'-]+){0,2})(?::\s+|：)(?P<words>.+)")
DASH = re.compile(r"(-|–|>>)\s*(?=\D)")
SHORTEST_CUE = 0.05  # seconds; automatic subtitles put such cues between their real ones
FIRST, SECOND = "", "-"  # speakers without a name


class Turn(NamedTuple):
    """What one speaker says."""

    speaker: str
    words: str


class Cue(NamedTuple):
    start: float
    end: float
    turns: tuple[Turn, ...]
    sounds: tuple[str, ...] = ()  # remarks such as [Music]


def subtitles_beside(path: Path, finder: Finder, language: str | None) -> tuple[Path | None, str | None]:
    """Find a clip's subtitles, as in `a.srt` or `a.de.srt`, and the language in their name, if any.

    Among several languages only the given one is chosen, since the others are translations.
    """
    if plain := finder.beside(path, SUFFIXES):
        return plain, None
    found: dict[str, Path] = {}
    for code in finder.inner_suffixes(path, SUFFIXES):
        name, file = known_language(re.split("[-_]", code)[0]), finder.beside(path, [f".{code}{s}" for s in SUFFIXES])
        if file and (name or re.fullmatch("[a-z]{3}", code)):  # Whisper knows only the codes of two letters
            found.setdefault(name or code, file)
    if language and (wanted := known_language(language) or "") in found:
        return found[wanted], wanted
    if len(found) != 1:
        return None, None
    ((code, file),) = found.items()
    return (None, None) if language and known_language(code) else (file, known_language(code))


def split_off_subtitles(text: str) -> tuple[str, str]:
    """Divide a caption file into what stands before its first subtitle, and the subtitles."""
    lines = text.split("\n")
    first = next((number for number, line in enumerate(lines) if TIMING.fullmatch(line)), None)
    if first is None:
        return text, ""
    if text.lstrip().startswith("WEBVTT"):
        return "", text
    first -= first > 0 and lines[first - 1].strip().isdigit()
    return "\n".join(lines[:first]).strip(), "\n" * first + "\n".join(lines[first:])


def as_webvtt(text: str, name: str) -> str:
    """Rewrite SRT and its loose relatives as WebVTT, so that one parser reads all of them and skips no cue."""
    lines, is_vtt = text.split("\n"), text.lstrip().startswith("WEBVTT")
    result: list[str] = []
    for number, line in enumerate(lines, 1):
        timing = TIMING.fullmatch(line)
        if not timing and re.search(r"\d\s*-->|-->\s*\d", line):
            raise DataError(f"line {number} of {name} has unreadable times; write 00:00:01,500 --> 00:00:03,000")
        if timing:
            earlier, before = ["", "", *lines[max(0, number - 3) : number - 1]][-2:]
            if before.strip().isdigit() and not TIMING.fullmatch(earlier):
                result.pop()  # the cue's number
            start, end = (
                time.replace(",", ".") + ("" if re.search("[.,]", time) else ".000") for time in timing.group(2, 3)
            )
            start, end = (re.sub(r"\.(\d{1,2})$", lambda part: f".{part[1]:0<3}", time) for time in (start, end))
            result += ["", f"{start} --> {end}", *[timing["words"]] * (not SETTINGS.fullmatch(timing["words"]))]
        elif line.strip() or (is_vtt and not line):  # YouTube starts a cue with a line of one space
            result.append(line)
    return "\n".join(result).lstrip() if is_vtt else "\n".join(["WEBVTT", *result])


def read_subtitles(text: str, name: str, words: Sequence[str] = ()) -> list[Cue]:
    """Read the cues in the order of time. `words` are trigger words, which may stand as speakers' names."""
    if text.strip() not in ("", "WEBVTT") and not any(map(TIMING.fullmatch, text.split("\n"))):
        raise DataError(f"{name} has no subtitle with times; save it as SRT or WebVTT, or remove it")
    try:
        captions = webvtt.from_string(as_webvtt(text, name)).captions
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise DataError(f"{name} cannot be read as subtitles ({error}); save it as SRT or WebVTT") from None

    timed: list[tuple[float, float, list[Turn]]] = []
    for caption in captions:
        start, end = (seconds(time) for time in (caption.start_time, caption.end_time))
        if end < start:
            raise DataError(f"in {name}, the subtitle at {caption.start} ends before it starts; correct its times")
        if end - start >= SHORTEST_CUE:
            timed.append((start, end, [line for raw in caption.lines for line in plain_lines(raw)]))
    timed.sort(key=lambda cue: cue[:2])
    is_rolling = bool(re.search(r"<\d\d:[\d:.]+>", text))  # each cue then repeats the last line of the one before
    speakers = Speakers([line.words for _, _, lines in timed for line in lines], words)
    cues, before = [], list[Turn]()
    for start, end, lines in timed:
        new, before = lines[1:] if is_rolling and lines[:1] == before[-1:] else lines, lines
        sounds = tuple(sound for line in new for sound in ANNOTATION.findall(line.words) if len(sound) > 1)
        spoken = [line._replace(words=" ".join(ANNOTATION.sub(" ", line.words).split())) for line in new]
        cues.append(Cue(start, end, tuple(speakers.turns(spoken)), sounds))
    return cues


def seconds(time: webvtt.models.Timestamp) -> float:
    hours, minutes, whole, milliseconds = time.to_tuple()
    return float(3600 * hours + 60 * minutes + whole + milliseconds / 1000)


def plain_lines(raw: str) -> list[Turn]:
    """Remove a subtitle line's markup. WebVTT's `<v Anna>` names a speaker, and may start another turn."""
    before, *named = VOICE.split(MARKUP.sub("", raw))
    pairs = zip([FIRST, *named[::2]], [before, *named[1::2]], strict=True)
    turns = (Turn(name.strip(), html.unescape(re.sub(r"</?\w[^>]*>", "", words)).strip()) for name, words in pairs)
    return [turn for turn in turns if turn.words]


class Speakers:
    """Follows who speaks through a text's `lines`, by labels such as `ANNA:` and by dashes."""

    def __init__(self, lines: Sequence[str], words: Sequence[str]) -> None:
        labels = (LABEL.fullmatch(without_dash(line)) for line in lines)
        counts = Counter(label["name"] for label in labels if label)
        # A lone "Remember: be kind" is no speaker's label.
        is_dialogue = sum(counts.values()) > max(1, len(lines) / 2)
        in_capitals = all(line.isupper() for line in lines)  # as television writes all subtitles
        self.names = {
            name
            for name, count in counts.items()
            if is_dialogue
            or count > 1
            or (name.isupper() and not (in_capitals and " " in name))
            or any(trigger_pattern(w).fullmatch(name) for w in words)
        }
        self.current = FIRST

    def turns(self, lines: Sequence[Turn]) -> list[Turn]:
        """Join the lines of one cue, or of a transcript, into turns."""
        turns: list[Turn] = []
        for speaker, line in lines:
            words = without_dash(line)
            if (label := LABEL.fullmatch(words)) and label["name"] in self.names:
                speaker, words = label["name"], label["words"]
            elif not speaker and words != line and (turns or line.startswith(">>")):
                self.current = FIRST if self.current == SECOND else SECOND
            self.current = speaker or self.current
            if turns and fold(turns[-1].speaker) == fold(self.current):
                turns[-1] = Turn(turns[-1].speaker, f"{turns[-1].words} {words}")
            elif re.search(r"\w", words):
                turns.append(Turn(self.current, words))
        if self.current == SECOND and not any(line.startswith(">>") for _, line in lines):
            self.current = FIRST  # dashes tell speakers apart only within a cue
        return turns


def without_dash(line: str) -> str:
    return line[dash.end() :] if (dash := DASH.match(line)) else line
