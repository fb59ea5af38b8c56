"""What is said in each clip, by the subtitles if there are any, and otherwise by Whisper."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from h3core.prepare.alignment import ALIKE, Share, adjusted, agreement, spoken_length, words_of
from h3core.prepare.pauses import Phrase
from h3core.prepare.sounds import Sounding
from h3core.prepare.subtitles import FIRST, Cue, Turn

REACH = 4  # words by which an estimate from a subtitle's times may be off
LEAST_VOICED = 0.3  # of a subtitle's time; with less, the voice detector has missed the speech


@dataclass
class Said:
    """One clip's speech."""

    turns: list[Turn] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # they hold only if these words are used

    @property
    def words(self) -> list[str]:
        return [word for turn in self.turns for word in words_of(turn.words)]


def voiced_parts(start: float, end: float, phrases: Sequence[Phrase]) -> list[Phrase]:
    return [Phrase(max(start, one.start), min(end, one.end)) for one in phrases if one.start < end and one.end > start]


def voiced_seconds(start: float, end: float, phrases: Sequence[Phrase]) -> float:
    return sum(part.end - part.start for part in voiced_parts(start, end, phrases))


def with_subtitled(phrases: Sequence[Phrase], cues: Sequence[Cue], seconds: float) -> list[Phrase]:
    """Add the time of each subtitle in which the voice detector found too little speech."""
    spans = [Phrase(cue.start, min(cue.end, seconds)) for cue in cues if cue.turns and cue.start < seconds]
    missed = [span for span in spans if is_missed(span, phrases)]
    merged: list[Phrase] = []
    for phrase in sorted([*phrases, *missed]):
        if merged and phrase.start < merged[-1].end:
            merged[-1] = Phrase(merged[-1].start, max(merged[-1].end, phrase.end))
        else:
            merged.append(phrase)
    return merged


def is_missed(span: Phrase, phrases: Sequence[Phrase]) -> bool:
    return voiced_seconds(*span, phrases) < min(LEAST_VOICED * (span.end - span.start), 0.3)


def by_whisper(sound: Sounding) -> Said:
    return Said([Turn(FIRST, sound.heard.words)] if sound.heard.words else [], sound.doubts())


class Subtitled:
    """A file's subtitles, with a time for each word. A subtitle's words are spread over the speech within it."""

    def __init__(self, cues: Sequence[Cue], phrases: Sequence[Phrase]) -> None:
        self.cues, self.words, self.speakers = cues, list[str](), list[str]()
        self.cue_of: list[range] = []  # for each word, the places of its subtitle's words
        times: list[float] = []
        for cue in cues:
            own = [(turn.speaker, word) for turn in cue.turns for word in words_of(turn.words)]
            parts = voiced_parts(cue.start, cue.end, phrases) or [Phrase(cue.start, cue.end)]
            lengths = np.array([spoken_length([word]) + 1 for _, word in own], float)
            voiced = np.cumsum([0, *(part.end - part.start for part in parts)])
            middles = (lengths.cumsum() - lengths / 2) / max(1, lengths.sum()) * voiced[-1]
            times += np.interp(middles, np.repeat(voiced, 2)[1:-1], np.ravel(parts)).tolist()
            self.cue_of += [range(len(self.words), len(self.words) + len(own))] * len(own)
            self.speakers += [speaker for speaker, _ in own]
            self.words += [word for _, word in own]
        self.times = np.array(times)

    def said(self, clips: Sequence[tuple[float, float]], sounds: Sequence[Sounding]) -> list[Said]:
        """Find the words of each clip, given its start and end."""
        timed = [self.share_by_time(*clip) for clip in clips]
        shares = [self.share_by_ear(share, sound) for share, sound in zip(timed, sounds, strict=True)]
        placed = {place for share in shares for place in range(share.start, share.end)}
        for index, (share, estimate) in enumerate(zip(shares, timed, strict=True)):
            # A word at a cut that neither clip's sound confirms stays where its time puts it.
            if left := [place for place in range(estimate.start, estimate.end) if place not in placed]:
                shares[index] = share._replace(start=min(share.start, left[0]), end=max(share.end, left[-1] + 1))
        return list(map(self.said_in, clips, shares, sounds))

    def share_by_time(self, start: float, end: float) -> Share:
        places = np.flatnonzero((self.times >= start) & (self.times < end)).tolist()
        return Share(places[0], places[-1] + 1) if places else Share()

    def share_by_ear(self, share: Share, sound: Sounding) -> Share:
        """Where a clip has only part of a subtitle, let Whisper's words say which part."""
        if not share.end:
            return share
        first, last = self.cue_of[share.start], self.cue_of[share.end - 1]
        starts = range(max(first.start, share.start - REACH), share.start + REACH * (share.start > first.start) + 1)
        ends = range(max(0, share.end - REACH * (share.end < last.stop)), min(last.stop, share.end + REACH) + 1)
        share = share._replace(is_guess=len(starts) * len(ends) > 1)
        return adjusted(share, self.words, words_of(sound.heard.words), starts, ends)

    def said_in(self, clip: tuple[float, float], share: Share, sound: Sounding) -> Said:
        remarks = [remark for cue in self.cues if cue.start < clip[1] and cue.end > clip[0] for remark in cue.sounds]
        notes = [f"The subtitles remark {' '.join(remarks)}, which is left out of the dialogue."] * bool(remarks)
        if not (words := self.words[share.start : share.end]):
            said = by_whisper(sound)
            notes += ["The subtitles have no words here, so these are Whisper's."] * bool(said.turns)
            return Said(said.turns, notes + said.notes)
        if not sound.is_audible:
            return Said(notes=[*notes, "The subtitles have words here, but the clip is silent, so they are left out."])
        if share.is_guess:
            notes.append("The clip has only part of a subtitle. Check its first and last words.")
        if agreement(words_of(sound.heard.words), words) < ALIKE:
            notes.append(f"The subtitles are used, but may be a translation or out of step. {sound.what_was_heard()}")
        return Said(turns_of(self.speakers[share.start : share.end], words), notes)


def turns_of(speakers: Sequence[str], words: Sequence[str]) -> list[Turn]:
    turns: list[Turn] = []
    for speaker, word in zip(speakers, words, strict=True):
        if turns and turns[-1].speaker == speaker:
            turns[-1] = Turn(speaker, turns[-1].words + word)
        else:
            turns.append(Turn(speaker, word))
    return [turn._replace(words=turn.words.strip()) for turn in turns]
