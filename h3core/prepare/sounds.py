"""What a clip sounds like, as far as that can be measured. That no words were recognised does not prove silence."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from h3core.data.guides import SILENCE
from h3core.prepare import pauses
from h3core.prepare.pauses import TICK, Phrase
from h3core.prepare.speech import Heard

ROOM_TONE = -50.0  # decibels
STEADY = 12.0  # decibels within which room tone stays
SILENT, VOICE, QUIET = "N/A", "Only the voice is heard.", "Quiet room tone."
VOICE_AND_OTHER, OTHER = "Background sound continues under the voice.", "Sound is heard."
DESCRIBE_IT = "Describe it in the caption, whose music field says N/A until you do."


class Sounding(NamedTuple):
    heard: Heard = Heard()
    is_audible: bool = False
    is_room_tone: bool = False
    has_background: bool = False  # between its phrases
    speech_start: float | None = None  # seconds into the clip, if the voice detector found any

    @classmethod
    def from_plain(cls, plain: list[Any]) -> Sounding:
        return cls(Heard(*plain[0]), *plain[1:])

    def soundscape(self, has_words: bool) -> str:
        if not self.is_audible:
            return SILENT
        if has_words:
            return VOICE_AND_OTHER if self.has_background else VOICE
        return QUIET if self.is_room_tone else OTHER

    def soundscape_notes(self, has_words: bool) -> list[str]:
        notes = {
            VOICE_AND_OTHER: f"It has other sound or music, which h3core cannot describe. {DESCRIBE_IT}",
            OTHER: f"No words were recognised in its sound, which may be noise, music or speech. {DESCRIBE_IT}",
        }
        return [notes[soundscape]] if (soundscape := self.soundscape(has_words)) in notes else []

    def what_was_heard(self) -> str:
        words = self.heard.words or self.heard.guess
        return f"Whisper heard “{shortened(words)}”." if words else "No words were recognised."

    def doubts(self) -> list[str]:
        """Say why Whisper's words, or their lack, should be checked."""
        if self.heard.guess:
            return [f"There may be speech. {self.what_was_heard()} That is left out, since {self.heard.doubt}."]
        if self.heard.words:
            return [f"Check the words: {self.heard.doubt}."] * bool(self.heard.doubt)
        return ["There may be speech, but no words were understood."] * (self.speech_start is not None)


def shortened(text: str, most: int = 160) -> str:
    text = re.sub(r"(.{1,20}?)\1{5,}", r"\1\1\1 … ", text[: 10 * most]).strip()  # a loop
    return text if len(text) <= most else f"{text[:most].rstrip()} …"


def is_audible(sound: np.ndarray | None) -> bool:
    return sound is not None and bool(np.abs(sound).max() > SILENCE)


def sounding(
    sound: np.ndarray | None, start: float, phrases: Sequence[Phrase], hear: Callable[[np.ndarray], Heard]
) -> Sounding:
    """Measure the `sound` of a clip that begins at `start`, and transcribe it if one of the `phrases` lies in it."""
    if sound is None or not is_audible(sound):
        return Sounding()
    level = pauses.levels(sound)
    is_speech = np.zeros(len(level), bool)
    for phrase in phrases:
        is_speech[max(0, round((phrase.start - start) / TICK)) : max(0, round((phrase.end - start) / TICK))] = True
    if is_speech.sum() * TICK < pauses.SHORTEST_PHRASE:  # Whisper would make words up
        usual, loudest = np.percentile(level, [50, 99])
        is_room_tone = loudest < ROOM_TONE and (loudest - usual < STEADY or loudest < ROOM_TONE - 20)
        return Sounding(Heard(), True, bool(is_room_tone), not is_room_tone)
    background = level[~is_speech] if (~is_speech).any() else level.min()
    return Sounding(hear(sound), True, False, bool(np.median(background) > ROOM_TONE), float(is_speech.argmax() * TICK))
