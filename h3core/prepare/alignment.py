"""Find which of the words that the user wrote are said in which clip."""

from __future__ import annotations

import bisect
import difflib
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from h3core.data.triggers import UNSPACED, marks

WORD = re.compile(rf"[^\w\s]*(?:[{UNSPACED}][{marks()}]*[^\w\s]*|[^\s{UNSPACED}]+)\s*")
SENTENCE_END = re.compile(r"[.!?。！？।…][\"”’')」]*\s*$")
ALIKE = 0.5  # the share of a text that must have been heard, for it to be speech
BY_CHANCE = 0.25  # any two texts may have this much in common
NUMBER_WORDS = 8  # the most that one number is written out as
LETTERS_PER_SECOND = 12


class Share(NamedTuple):
    """The written words that one clip gets."""

    start: int = 0
    end: int = 0
    is_guess: bool = False


def words_of(text: str) -> list[str]:
    """Split a text into words, each with the space after it. In a script without spaces each letter is a word."""
    return WORD.findall(" ".join(text.split()) + " ")


def plain(word: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFKC", word).casefold() if unicodedata.category(c)[0] in "LNM")


def matcher(heard: Sequence[str], written: Sequence[str]) -> difflib.SequenceMatcher[str]:
    return difflib.SequenceMatcher(None, [*map(plain, heard)], [*map(plain, written)], autojunk=False)


def spelt_alike(one: str, other: str) -> bool:
    return difflib.SequenceMatcher(None, plain(one), plain(other), autojunk=False).ratio() >= 0.7


def is_number(word: str) -> bool:
    return any(map(str.isdigit, word))


def shares_matched(heard: Sequence[str], written: Sequence[str]) -> tuple[float, float]:
    """Measure the share of the heard words that are written, and of the written words that are heard.

    Whisper spells in its own way and writes numbers in digits, so such differences count as matches.
    """
    exact, loose_heard, loose_written = 0, 0, 0
    for kind, first, stop, first_written, stop_written in matcher(heard, written).get_opcodes():
        own, theirs = heard[first:stop], written[first_written:stop_written]
        if kind == "equal":
            exact += len(own)
        elif kind == "replace" and max(len(own), len(theirs)) < 100:
            pairs = ((own, theirs), (theirs, own))
            is_spelt_out = any(
                2 * (numbers := sum(map(is_number, digits))) >= len(digits) and len(words) <= NUMBER_WORDS * numbers
                for digits, words in pairs
            )
            is_alike = spelt_alike("".join(own), "".join(theirs))
            if is_alike or (is_spelt_out and (len(own), len(theirs)) != (len(heard), len(written))):
                loose_heard, loose_written = loose_heard + len(own), loose_written + len(theirs)
    return (exact + loose_heard) / max(1, len(heard)), (exact + loose_written) / max(1, len(written))


def unheard(heard: Sequence[str], written: Sequence[str]) -> list[str]:
    """List the stretches of two or more written words at whose place nothing was heard."""
    codes = matcher(heard, written).get_opcodes()
    return ["".join(written[a:b]).strip() for kind, _, _, a, b in codes if kind == "insert" and b - a > 1]


def agreement(heard: Sequence[str], written: Sequence[str]) -> float:
    one, other = shares_matched(heard, written)
    return 2 * one * other / (one + other) if one else 0.0


def spoken_length(words: Sequence[str]) -> int:
    """Estimate how long words take to say, in letters. A digit is a whole word."""
    return sum(5 if letter.isdigit() else 1 for word in words for letter in plain(word))


def share_out(
    written: Sequence[str], heard: Sequence[Sequence[str]], voiced: Sequence[float], overlaps: Sequence[bool]
) -> list[Share]:
    """Give each clip its stretch of the `written` words.

    Each clip has its `heard` words, its seconds of `voiced` sound, and whether it `overlaps` the speech of the one
    before. Words that match fix the stretches. The others go to the clips that have unmatched speech at that place.
    """
    said, starts = [word for words in heard for word in words], [0, *itertools.accumulate(map(len, heard))]
    matches: list[list[tuple[int, int]]] = [[] for _ in heard]
    if max(shares_matched(said, written)) > BY_CHANCE:
        for first, first_written, size in matcher(said, written).get_matching_blocks():
            for offset in range(size):
                clip = bisect.bisect_right(starts, first + offset) - 1
                matches[clip].append((first + offset - starts[clip], first_written + offset))

    shares = [Share()] * len(heard)
    reached, last = 0, None  # the end of the written words that have a clip, and that clip
    waiting: list[tuple[int, float]] = []  # the clips with unmatched speech since then, and its length
    for clip, words in enumerate(heard):
        if not matches[clip]:
            waiting.append((clip, spoken_length(words) or voiced[clip] * LETTERS_PER_SECOND))
            continue
        (head, start), (tail, end) = matches[clip][0], matches[clip][-1]
        tail, end = tail + 1, end + 1
        # Where clips overlap, both hear the same words, and only one of them has matched those.
        while (
            head
            and start
            and (spelt_alike(words[head - 1], written[start - 1]) or (overlaps[clip] and start <= reached))
        ):
            head, start = head - 1, start - 1
        while tail < len(words) and end < len(written) and spelt_alike(words[tail], written[end]):
            tail, end = tail + 1, end + 1
        shares[clip] = Share(start, end)
        fill_gap(shares, written, range(reached, start), [*waiting, (clip, spoken_length(words[:head]))], last, clip)
        reached, last, waiting = max(reached, end), clip, [(clip, spoken_length(words[tail:]))]
    fill_gap(shares, written, range(reached, len(written)), waiting, last, None)
    return shares


def fill_gap(
    shares: list[Share],
    written: Sequence[str],
    gap: range,
    claims: Sequence[tuple[int, float]],
    before: int | None,
    after: int | None,
) -> None:
    """Divide the unmatched words between two matched clips among the clips that claim them, by the claims' lengths."""

    def give(clip: int, start: int, end: int, is_guess: bool) -> None:
        if start < end:
            own = shares[clip] if shares[clip].end else Share(start, end)
            shares[clip] = Share(min(own.start, start), max(own.end, end), own.is_guess or is_guess)

    if not gap:
        return
    places = range(gap.start, gap.stop + 1)
    stops = [place for place in places if place in (0, len(written)) or SENTENCE_END.search(written[place - 1])]
    if not (claims := [(clip, length) for clip, length in claims if length]):
        # Nothing was heard here. Words still stay with their sentence, but a whole sentence gets no clip.
        if before is not None:
            give(before, gap.start, stops[0] if stops else gap.stop, not stops)
        if after is not None and stops:
            give(after, stops[-1], gap.stop, False)
        return
    lengths = [0, *itertools.accumulate(spoken_length([written[place]]) for place in gap)]
    total, edges = sum(length for _, length in claims), [gap.start]
    for claimed in itertools.accumulate(length for _, length in claims[:-1]):
        edge = min(places, key=lambda place: abs(lengths[place - gap.start] - lengths[-1] * claimed / total))
        near = [stop for stop in stops if abs(stop - edge) <= 2 and gap.start < stop < gap.stop]
        edges.append(max(edges[-1], min(near, key=lambda stop: abs(stop - edge), default=edge)))
    for (clip, _), (start, end) in zip(claims, itertools.pairwise([*edges, gap.stop]), strict=True):
        is_clear = clip in (before, after) and all(edge in stops for edge in (start, end) if edge in edges[1:])
        give(clip, start, end, len(claims) > 1 and not is_clear)


def adjusted(share: Share, written: Sequence[str], heard: Sequence[str], starts: range, ends: range) -> Share:
    """Move a stretch's ends to those of the `starts` and `ends` at which it agrees best with what was heard."""

    def score(option: tuple[int, int]) -> tuple[float, int]:
        start, end = option
        return agreement(heard, written[start:end]), -abs(start - share.start) - abs(end - share.end)

    best = max(itertools.product(starts, ends), key=score)
    return Share(*best, share.is_guess) if score(best)[0] >= ALIKE else share
