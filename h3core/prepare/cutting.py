"""Choose clips of the lengths that H3 takes, so that they contain all the speech and cut no word.

Lengths come in steps of 17 frames, and pauses do not. So neighbouring clips may overlap, or leave out silence between
them. The cheapest set of clips under the costs below is found exactly, in time linear in the footage.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from h3core.geometry import FPS, Geometry
from h3core.prepare.pauses import TICK, Phrase, runs

# For each frame
LOST_SILENCE, LOST_SPEECH = 1.0, 1000.0
REPEATED_SILENCE, REPEATED_SPEECH = 0.7, 4.0
UNWANTED = 60.0  # black, or in a transition
PADDING = 0.7  # silence that is added to sound alone
SCRAP = 5.0  # that such a sound lacks of a second
# For each clip
CLIP = 15.0
SHOT_CHANGE_INSIDE = 900.0
# For each of a clip's two ends
CLOSE_TO_SPEECH = 8.0  # within MARGIN
IN_SHORTEST_PAUSE = 100.0  # falls to nothing at a pause of SENTENCE_PAUSE
WITHIN_SUBTITLE = 60.0
BETWEEN_WORDS = 200.0  # with no pause
WITHIN_SPEECH = 500.0  # where no words were told apart; and 2 more for each decibel

MARGIN, SENTENCE_PAUSE = 0.08, 0.7  # seconds
WORD_TIME_ERROR = 0.15  # Whisper's
ROUNDING = 0.0015  # of the manifest's times


class Piece(NamedTuple):
    """A clip, in frames at 24 fps."""

    start: int
    end: int

    def seconds(self) -> tuple[float, float]:
        return round(self.start / FPS, 3), round(self.end / FPS, 3)


@dataclass
class Hints:
    """What else decides where to cut. The spans are in seconds."""

    unwanted: Sequence[tuple[float, float]] = ()  # pictures that are kept only for their speech
    subtitles: Sequence[tuple[float, float]] = ()
    loudness: dict[int, float] = field(default_factory=dict)  # of frames within speech that may be cut as a last resort


def frames_within(start: float, end: float) -> slice:
    """The frames that begin strictly between two times."""
    return slice(max(0, math.floor(start * FPS) + 1), max(0, math.ceil(end * FPS)))


def shot_frames(changes: Sequence[float]) -> list[int]:
    """Each new shot's first frame. Where rounding decides which that is, both, so that no clip takes the frame."""
    return sorted({math.ceil((time + error) * FPS) for time in changes for error in (-ROUNDING, ROUNDING)})


def quietest_frame(level: np.ndarray, start: float, time: float) -> int | None:
    """Find the quietest frame near `time`, where Whisper starts a word. `level` has the ticks from `start` on."""
    near, loudness = frames_within(time - WORD_TIME_ERROR, time + WORD_TIME_ERROR), {}
    for frame in range(near.start, near.stop):
        tick = round((frame / FPS - start) / TICK)
        if 1 < tick < len(level) - 2:
            loudness[frame] = level[tick - 1 : tick + 1].max()
    return min(loudness, key=loudness.__getitem__, default=None)


def loudness_of_frames(level: np.ndarray, start: float) -> dict[int, float]:
    """Measure where each frame begins, in decibels above the quietest. `level` has the ticks from `start` on."""
    frames = frames_within(start, start + len(level) * TICK)
    ticks = {frame: round((frame / FPS - start) / TICK) for frame in range(frames.start, frames.stop)}
    return {frame: float(level[max(0, tick - 1) : tick + 1].max() - level.min()) for frame, tick in ticks.items()}


def cut_costs(
    frames: int, phrases: Sequence[Phrase], word_gaps: Sequence[int], shots: Sequence[int], hints: Hints
) -> np.ndarray:
    """What it costs to begin or end a clip at each of `frames` + 1 places."""
    costs = np.zeros(frames + 1)
    for before, after in itertools.pairwise(phrases):
        shortness = max(0.0, 1 - (after.start - before.end) / SENTENCE_PAUSE)
        costs[frames_within(before.end - ROUNDING, after.start + ROUNDING)] = IN_SHORTEST_PAUSE * shortness
    for phrase in phrases:
        costs[frames_within(phrase.start - MARGIN, phrase.end + MARGIN)] += CLOSE_TO_SPEECH
        costs[frames_within(phrase.start, phrase.end)] = math.inf
    costs[[shot for shot in shots if shot <= frames and costs[shot] < math.inf]] = 0
    for frame in (frame for frame in hints.loudness if frame <= frames):
        costs[frame] = WITHIN_SPEECH + 2 * hints.loudness[frame]
    costs[list(word_gaps)] = BETWEEN_WORDS
    for start, end in hints.subtitles:
        if spoken := [phrase for phrase in phrases if phrase.start < end - 0.1 and phrase.end > start + 0.1]:
            costs[frames_within(max(start, spoken[0].start) + 0.1, min(end, spoken[-1].end) - 0.1)] += WITHIN_SUBTITLE
    costs[[0, frames]] = 0
    return costs


def choose_pieces(
    frames: int,
    lengths: Sequence[int],
    phrases: Sequence[Phrase],
    shots: Sequence[int] = (),
    word_gaps: Sequence[int] = (),
    hints: Hints | None = None,
) -> list[Piece]:
    """Choose the cheapest clips. `shots` are the frames where a shot begins; a phrase may be cut at `word_gaps`.

    A length that H3 does not take is one that will be padded.
    """
    is_speech, unwanted, hints = np.zeros(frames, bool), np.zeros(frames + 1), hints or Hints()
    for start, stop in hints.unwanted:
        unwanted[1 + math.ceil(start * FPS - 0.01) : 1 + math.ceil(stop * FPS - 0.01)] = UNWANTED
    unwanted = unwanted.cumsum()
    for phrase in phrases:
        is_speech[math.floor(phrase.start * FPS) : math.ceil(phrase.end * FPS)] = True
    lost = np.where(is_speech, LOST_SPEECH, LOST_SILENCE)
    repeated = np.cumsum([0.0, *np.where(is_speech, REPEATED_SPEECH, REPEATED_SILENCE)])
    changes = np.searchsorted(np.array(shots, int), np.arange(frames + 1), side="right")  # at or before each frame
    cuts, all_lengths = cut_costs(frames, phrases, word_gaps, shots, hints), np.array(lengths)
    padded = np.array([Geometry().padded_length(length / FPS) for length in lengths])
    each_clip = min(CLIP, padded.min() - 1) + PADDING * (padded - all_lengths)  # less than the shortest is worth
    each_clip += SCRAP * np.where(padded > all_lengths, np.maximum(0, FPS - all_lengths), 0)

    # best[n] is the least cost of the first n frames; last[n] the clip that ends there, and how far those before reach.
    best = np.zeros(frames + 1)
    last: dict[int, tuple[Piece, int]] = {}
    for end in range(1, frames + 1):
        best[end] = best[end - 1] + lost[end - 1]
        starts = end - all_lengths[all_lengths <= end]
        if not len(starts) or cuts[end] == math.inf:
            continue
        first = starts.min()
        reached = best[first:end] + repeated[first:end]
        before = np.minimum.accumulate(reached[::-1])[::-1][starts - first] - repeated[starts]
        shot_costs = SHOT_CHANGE_INSIDE * (changes[end - 1] - changes[starts])
        totals = before + each_clip[all_lengths <= end] + cuts[starts] + cuts[end] + shot_costs
        totals += unwanted[end] - unwanted[starts]
        if totals.min() < best[end]:
            start = int(starts[totals.argmin()])
            best[end], last[end] = totals.min(), (Piece(start, end), start + int(reached[start - first :].argmin()))

    pieces, end = [], frames
    while end:
        if end in last:
            piece, end = last[end]
            pieces.append(piece)
        else:
            end -= 1
    return sorted(pieces)


def phrases_in_trouble(phrases: Sequence[Phrase], pieces: Sequence[Piece], shots: Sequence[int]) -> list[Phrase]:
    """List the phrases that must be cut between words: no clip has all of them, or a shot changes inside."""
    starts, troubled = [piece.start for piece in pieces], []
    for phrase in phrases:
        inside = frames_within(phrase.start, phrase.end)
        index = bisect.bisect_left(starts, inside.start) - 1
        is_held = index >= 0 and pieces[index].end >= inside.stop - 1
        if not is_held or bisect.bisect_left(shots, inside.start) < bisect.bisect_left(shots, inside.stop):
            troubled.append(phrase)
    return troubled


def lost_speech(phrases: Sequence[Phrase], pieces: Sequence[Piece], frames: int) -> list[Phrase]:
    """The stretches of speech that lie in no clip."""
    is_lost = np.zeros(frames, bool)
    for phrase in phrases:
        is_lost[math.ceil(phrase.start * FPS) : math.floor(phrase.end * FPS)] = True
    for piece in pieces:
        is_lost[piece.start : piece.end] = False
    return [Phrase(start / FPS, end / FPS) for start, end in runs(is_lost)]
