"""One source file on its way to rows: its cuts, then each clip's sound, then its picture and caption."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from h3core.data.scan.shaping import SILENCE
from h3core.errors import DataError
from h3core.geometry import FPS, Geometry
from h3core.prepare import captions, cutting, describing, pauses, shots
from h3core.prepare.captions import OwnCaption, Shot
from h3core.prepare.cutting import Piece
from h3core.prepare.describing import Describer
from h3core.prepare.footage import Footage
from h3core.prepare.pauses import TICK, Phrase, VoiceDetector
from h3core.prepare.rows import Memory, Row
from h3core.prepare.speech import Listener, language_name

logger = logging.getLogger(__name__)

WHISPER_SECONDS = 25.0  # it hears 30 at once
ROOM_TONE = -50.0  # decibels
SILENT, VOICE, QUIET = "N/A", "Only the voice is heard.", "Quiet room tone."
VOICE_AND_OTHER, OTHER = "Background sound continues under the voice.", "Background sound, with no speech."


@dataclass(frozen=True)
class Options:
    frames: int
    speech_model: str
    describe_model: str | None
    trigger: str | None = None
    language: str | None = None
    style: str = "Live-action"


class Sounding(NamedTuple):
    """What a clip sounds like."""

    words: str = ""
    language: str = ""
    soundscape: str = SILENT
    speech_start: float | None = None  # seconds into the clip


@dataclass
class Draft:
    footage: Footage
    options: Options
    memory: Memory
    shots: list[int] = field(default_factory=list)  # the frames at which one begins
    phrases: list[Phrase] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    sounds: list[Sounding] = field(default_factory=list)  # of each piece

    def analyse(self, detector: Callable[[], VoiceDetector]) -> None:
        """Find the shots and the pauses."""
        footage = self.footage
        if not footage.seconds:
            return
        if not self.lengths():
            raise DataError(f"it has {footage.frames} frames at {FPS} fps, but a clip needs 5; use a longer one")
        phrases = self.memory.once(("phrases", footage.version), lambda: pauses.find_phrases(footage, detector()))
        self.phrases = [Phrase(*phrase) for phrase in phrases]
        changes = self.memory.once(("shots", footage.version), lambda: shots.shot_changes(footage))
        self.shots = cutting.shot_frames(changes)

    def lengths(self) -> list[int]:
        """List the allowed clip lengths. Five frames are allowed only if the file is too short for more."""
        geometry = Geometry()
        longest = geometry.longest_fit(min(self.options.frames, self.footage.frames))
        lengths = list(range(longest, 0, -geometry.frames_per_chunk))
        return lengths[:-1] or lengths

    def cut(self, listener: Callable[[], Listener]) -> None:
        """Choose the clips: at pauses if that keeps all the speech, and otherwise between words too."""
        if not self.footage.seconds:
            self.pieces = [Piece(0, 0)]
            return
        frames, lengths, gaps = self.footage.frames, self.lengths(), []
        self.pieces = cutting.choose_pieces(frames, lengths, self.phrases, self.shots)
        troubled = cutting.phrases_in_trouble(self.phrases, self.pieces, self.shots)
        for phrase in troubled:
            edges = np.linspace(*phrase, 1 + math.ceil((phrase.end - phrase.start) / WHISPER_SECONDS)).tolist()
            parts = [self.word_gaps(start, end, listener) for start, end in itertools.pairwise(edges)]
            gaps += [gap for part in parts for gap in part["gaps"] if gap < frames]
            if not any(part["has_words"] for part in parts):  # the detector mistook music for speech
                self.phrases.remove(phrase)
        if troubled:
            self.pieces = cutting.choose_pieces(frames, lengths, self.phrases, self.shots, gaps)
        if self.footage.picture is None:  # `train` refuses silence
            self.pieces = [piece for piece in self.pieces if is_audible(self.footage.sound(*piece.seconds()))]
        if not self.pieces and self.phrases:
            raise DataError("its speech has no pause to cut at; raise --frames")
        if not self.pieces:
            raise DataError("it is silent, or its shots are all under a second; remove it")

    def word_gaps(self, start: float, end: float, listener: Callable[[], Listener]) -> Any:
        """Find whether that time `has_words`, and the `gaps` between them, as frames."""

        def find() -> dict[str, Any]:
            sound = self.footage.sound(start, end)
            assert sound is not None
            heard = listener().hear(sound, self.footage.name)
            times = listener().word_gaps(sound, heard.language) if heard.words else []
            level = pauses.levels(sound)
            gaps = [cutting.quietest_frame(level, start, start + time) for time in times]
            return {"has_words": bool(heard.words), "gaps": [gap for gap in gaps if gap is not None]}

        return self.memory.once(("word gaps", *self.hearing(), start, end), find)

    def hearing(self) -> tuple[str | None, ...]:
        return self.footage.version, self.options.speech_model, self.options.language

    def listen(self, piece: Piece, listener: Callable[[], Listener]) -> None:
        """Transcribe one clip on its own, so that its caption has no word from its neighbours."""
        heard = self.memory.once(("sound", *self.hearing(), piece), lambda: self.sounding(piece, listener))
        self.sounds.append(Sounding(*heard))

    def sounding(self, piece: Piece, listener: Callable[[], Listener]) -> Sounding:
        start, end = piece.seconds()
        sound = self.footage.sound(start, end)
        if sound is None or not is_audible(sound):
            return Sounding()
        level = pauses.levels(sound)
        is_speech = np.zeros(len(level), bool)
        for phrase in self.phrases:
            is_speech[max(0, round((phrase.start - start) / TICK)) : max(0, round((phrase.end - start) / TICK))] = True
        if is_speech.sum() * TICK < pauses.SHORTEST_PHRASE:  # Whisper would make words up
            return Sounding(soundscape=OTHER if np.percentile(level, 95) > ROOM_TONE else QUIET)
        heard = listener().hear(sound, self.footage.name)
        background = level[~is_speech] if (~is_speech).any() else level.min()
        soundscape = VOICE_AND_OTHER if np.median(background) > ROOM_TONE else VOICE
        return Sounding(*heard, soundscape if heard.words else OTHER, float(is_speech.argmax() * TICK))

    def own_captions(self) -> list[OwnCaption]:
        heard = [sound.words for sound in self.sounds]
        own = [OwnCaption.of(text, heard) for text in self.footage.captions]
        if len(heard) > 1 and any(one.words and captions.share_heard(one.words, heard) < captions.ALIKE for one in own):
            problem = "The dialogue in your caption of %s differs too much from what was heard to split it into clips."
            logger.warning(f"{problem} The clips use Whisper's words instead. Check them.", self.footage.name)
        return own or [OwnCaption()]

    def rows(self, cell: str, describer: Callable[[], Describer], advance: Callable[[], object]) -> list[Row]:
        """The manifest's rows, each with its `notes` for the page."""
        heard, rows = [sound.words for sound in self.sounds], []
        versions = [(own, captions.corrected(heard, own.words)) for own in self.own_captions()]
        for index, (piece, sound) in enumerate(zip(self.pieces, self.sounds, strict=True)):
            if len(self.pieces) == 1 and self.footage.captions and all(own.has_format for own, _ in versions):
                texts = list(self.footage.captions)
            else:
                texts = [
                    self.caption(piece, sound._replace(words=words[index]), own, describer) for own, words in versions
                ]
            start, end = piece.seconds()
            times = {"start": start, "end": end} if self.footage.seconds else {}
            caption = texts[0] if len(texts) == 1 else texts
            rows.append({"video": cell, **times, "caption": caption, "notes": self.notes(piece, sound)})
            advance()
        return rows

    def caption(self, piece: Piece, sound: Sounding, own: OwnCaption, describer: Callable[[], Describer]) -> str:
        inside = (frame for frame in self.shots if piece.start < frame < piece.end - 1 and frame + 1 not in self.shots)
        parts = [Piece(*edges) for edges in itertools.pairwise([piece.start, *inside, piece.end])]
        described = [Shot((part.start - piece.start) / FPS, self.description(part, own, describer)) for part in parts]
        dialogue = None
        if sound.words:  # which may be the user's, where Whisper heard none
            language = sound.language or language_name(self.options.language or "en")
            dialogue = Shot(sound.speech_start or 0.0, f"<d>[{language}] {sound.words}</d>")
        has_style = own.has_format and bool(own.shots) and described[0].description == own.shots[0].description
        style = None if has_style else self.options.style
        soundscape, music = own.soundscape or sound.soundscape, own.music or SILENT
        return captions.compose(described, dialogue, soundscape, music, style, self.options.trigger)

    def description(self, part: Piece, own: OwnCaption, describer: Callable[[], Describer]) -> str:
        options, footage, (start, end) = self.options, self.footage, part.seconds()
        if own.shots:
            return own.shot_at((start + end) / 2).description
        if footage.picture is None:
            return "a black screen"  # which is what sound alone is trained with

        def describe() -> str:
            images = footage.images(start, end, describing.IMAGES, describing.LONGEST_SIDE)
            return describer().describe(images, options.trigger)

        text = ""
        if options.describe_model:
            key = ("description", footage.version, options.describe_model, options.trigger, part)
            text = describing.tidy(self.memory.once(key, describe), options.trigger)
        return text or (f"a shot of {options.trigger}" if options.trigger else "a single shot")

    def notes(self, piece: Piece, sound: Sounding) -> list[str]:
        notes = []
        edges = [frame / FPS for frame in piece if 0 < frame < self.footage.frames]
        if any(phrase.start < time < phrase.end for phrase in self.phrases for time in edges):
            notes.append("The clip is cut between two words, with no pause. Listen to its start and end.")
        if sound.speech_start is not None and not sound.words:
            notes.append("There may be speech, but no words were understood.")
        if sound.soundscape in (VOICE_AND_OTHER, OTHER):
            notes.append("It has other sound or music, which h3core cannot describe. Describe it in the caption.")
        return notes


def is_audible(sound: np.ndarray | None) -> bool:
    return sound is not None and bool(np.abs(sound).max() > SILENCE)
