"""One source file on its way to rows: its shots and pauses, then its cuts, then each clip's sound."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from h3core.errors import DataError
from h3core.geometry import FPS, Geometry
from h3core.media.clip import Box
from h3core.prepare import bars, cutting, dialogue, pauses, shots, sounds
from h3core.prepare.cutting import Piece
from h3core.prepare.footage import Footage
from h3core.prepare.options import SHORTEST, Options
from h3core.prepare.pauses import Phrase, VoiceDetector
from h3core.prepare.rows import Memory
from h3core.prepare.shots import Shots
from h3core.prepare.sounds import Sounding
from h3core.prepare.speech import FASTEST_SPEECH, Listener

WHISPER_SECONDS = 25.0  # it hears 30 at once
SLOWEST_SPEECH = 6  # bytes of text a second
WHISPER_BYTES = 400  # of text that it can write at once in any script


@dataclass
class Draft:
    footage: Footage
    options: Options
    memory: Memory
    shots: Shots = field(default_factory=Shots)
    changes: list[int] = field(default_factory=list)  # the frames at which a shot begins
    bars: Box | None = None  # the crop that leaves out the black bars
    phrases: list[Phrase] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    forced_cuts: set[int] = field(default_factory=set)  # frames within speech, where no gap between words was found
    sounds: list[Sounding] = field(default_factory=list)  # of each piece
    spoken_captions: set[str] = field(default_factory=set)  # the user's captions that fit the sound

    def analyse(self, detector: Callable[[], VoiceDetector]) -> None:
        """Find the shots, the black bars and the pauses."""
        footage, once = self.footage, self.memory.once
        if footage.seconds and footage.picture and not self.lengths():
            raise DataError(f"it has {footage.frames} frames at {FPS} fps, but a clip needs 5; use a longer one")
        if footage.seconds:
            phrases = once(("phrases", footage.version), lambda: pauses.find_phrases(footage, detector()))
            self.phrases = [Phrase(*phrase) for phrase in phrases]
            if footage.has_sound:
                self.phrases = dialogue.with_subtitled(self.phrases, footage.cues, footage.seconds)
            self.shots = Shots(**once(("shots", footage.content), lambda: asdict(shots.find_shots(footage))))
            self.changes = cutting.shot_frames(self.shots.changes(footage.seconds))
        if footage.picture and (self.shots.may_have_bars or not footage.seconds or footage.path.is_dir()):
            look = once(("bars", footage.content), self.look_closely)
            if look["is_black"] and not footage.seconds:
                raise DataError("its picture is black; remove it")
            self.bars = look["crop"] and tuple(look["crop"])
        if self.options.crop_bars:
            self.footage = replace(footage, crop=self.bars)

    def look_closely(self) -> dict[str, Any]:
        times = np.linspace(0, self.footage.seconds, bars.LOOKS + 2)[1:-1].tolist() if self.footage.seconds else [0.0]
        brightest = bars.brightest_pixels(self.footage, times)
        return {
            "is_black": bool(brightest.max() <= bars.BLACK),
            "crop": bars.crop_without_bars(self.footage, brightest),
        }

    def lengths(self) -> list[int]:
        """List the allowed clip lengths. Five frames are allowed only if the file is too short for more."""
        geometry = Geometry()
        if self.footage.picture is None:  # `train` adds silence to reach a length that H3 takes
            return list(range(self.options.frames, geometry.latents_per_chunk, -1))
        longest = geometry.longest_fit(min(self.options.frames, self.footage.frames))
        lengths = list(range(longest, 0, -geometry.frames_per_chunk))
        return lengths[:-1] or lengths

    def cut(self, listener: Callable[[], Listener]) -> None:
        """Choose the clips: at pauses if that keeps all the speech, else between words, and else where it is quiet."""
        footage = self.footage
        if not footage.seconds or (footage.picture is None and footage.frames <= self.options.frames):
            self.pieces = [Piece(0, footage.frames)]
        else:
            self.pieces = self.choose_pieces(listener)
        if footage.picture is None:  # `train` refuses silence
            self.pieces = [piece for piece in self.pieces if sounds.is_audible(footage.sound(*piece.seconds()))]
        if not self.pieces:
            raise DataError(self.why_no_clip())

    def choose_pieces(self, listener: Callable[[], Listener]) -> list[Piece]:
        frames, cues = self.footage.frames, [cue for cue in self.footage.cues if cue.turns]
        hints = cutting.Hints(self.shots.unwanted(), [(cue.start, cue.end) for cue in cues])

        def choose(gaps: list[int]) -> list[Piece]:
            return cutting.choose_pieces(frames, self.lengths(), self.phrases, self.changes, gaps, hints)

        pieces, gaps = choose([]), []
        troubled = cutting.phrases_in_trouble(self.phrases, pieces, self.changes)
        for phrase in troubled:
            edges = np.linspace(*phrase, 1 + math.ceil((phrase.end - phrase.start) / WHISPER_SECONDS)).tolist()
            parts = [self.word_gaps(start, end, listener) for start, end in itertools.pairwise(edges)]
            gaps += [gap for part in parts for gap in part["gaps"] if gap < frames]
            is_written = self.footage.captions or any(cue.start < phrase.end and phrase.start < cue.end for cue in cues)
            if not is_written and not any(part["has_words"] for part in parts):  # the detector mistook music for speech
                self.phrases.remove(phrase)
        if troubled and self.phrases and self.footage.picture and frames < SHORTEST:
            problem = f"it has speech, but only {frames} frames, and no word fits into a clip of fewer than {SHORTEST}"
            raise DataError(f"{problem}; use a longer cut, or save its sound as a file of its own")
        if troubled:
            pieces = choose(gaps)
        if lost := cutting.lost_speech(self.phrases, pieces, frames):
            reach = self.options.frames / FPS  # the clip that saves it may have to start in a neighbour
            for phrase in (
                one for one in self.phrases if dialogue.voiced_parts(one.start - reach, one.end + reach, lost)
            ):
                sound = self.footage.sound(*phrase)
                assert sound is not None
                hints.loudness |= cutting.loudness_of_frames(pauses.levels(sound), phrase.start)
            pieces = choose(gaps)
            self.forced_cuts = set(hints.loudness) - set(gaps)
        return pieces

    def why_no_clip(self) -> str:
        if self.footage.picture is None:
            return (
                f"it is silent, but {self.footage.track_note}" if self.footage.track_note else "it is silent; remove it"
            )
        shortest, seconds = min(self.lengths()) / FPS, self.footage.seconds
        black, fading = (
            sum(end - start for start, end in spans) for spans in (self.shots.black, self.shots.transitions)
        )
        if seconds - black < shortest:
            return f"its picture is black for {black:.1f} s of {seconds:.1f} s; remove it"
        between = ", ".join(["cuts"] * bool(self.shots.cuts) + ["fades"] * bool(fading) + ["black"] * bool(black))
        fix = "If it is one shot, give it a caption and train on it without `prepare`"
        return f"no shot between its {between} lasts the {shortest:.1f} s that a clip needs. {fix}"

    def word_gaps(self, start: float, end: float, listener: Callable[[], Listener]) -> Any:
        """Find whether that time `has_words`, and the `gaps` between them, as frames."""

        def find() -> dict[str, Any]:
            sound = self.footage.sound(start, end)
            assert sound is not None
            heard, times = listener().hear(sound, self.footage.name), []
            parts = np.array_split(sound, math.ceil(len(heard.words.encode()) / WHISPER_BYTES)) if heard.words else []
            for index, part in enumerate(parts):
                offset = start + index * (end - start) / len(parts)
                times += [offset + time for time in listener().word_gaps(part, heard.language)]
            level = pauses.levels(sound)
            gaps = [cutting.quietest_frame(level, start, time) for time in times]
            return {"has_words": bool(heard.words), "gaps": [gap for gap in gaps if gap is not None]}

        return self.memory.once(("word gaps", *self.hearing(), start, end), find)

    def hearing(self) -> tuple[str | None, ...]:
        return self.footage.version, self.options.speech_model, self.options.language

    def listen(self, piece: Piece, listener: Callable[[], Listener]) -> None:
        """Transcribe one clip on its own, so that its caption has no word from its neighbours."""
        start, end = piece.seconds()
        phrases = dialogue.voiced_parts(start, end, self.phrases)

        def measure() -> Sounding:
            sound = self.footage.sound(start, end)
            return sounds.sounding(sound, start, phrases, lambda own: listener().hear(own, self.footage.name))

        self.sounds.append(Sounding.from_plain(self.memory.once(("sound", *self.hearing(), piece, phrases), measure)))

    def try_own_words(self, listener: Callable[[], Listener]) -> None:
        """Test whether a short file's caption is what is said, where Whisper is in doubt or writes digits."""
        footage, voiced = self.footage, dialogue.voiced_seconds(0, self.footage.seconds, self.phrases)
        doubted = [sound.heard for sound in self.sounds if sound.heard.doubt or re.search(r"\d", sound.heard.words)]
        if not doubted or footage.cues or footage.seconds > WHISPER_SECONDS:
            return

        def is_said(text: str) -> bool:
            sound = footage.sound(0, footage.seconds)
            return sound is not None and listener().is_said(sound, text, doubted[0].language)

        for caption in footage.captions:
            text = " ".join(caption.split())
            is_as_long = SLOWEST_SPEECH * voiced < len(text.encode()) and len(text) < FASTEST_SPEECH * footage.seconds
            is_plain = not re.search(r"[<\[\"“]", text)
            if is_plain and is_as_long and self.memory.once(("is said", *self.hearing(), text), partial(is_said, text)):
                self.spoken_captions.add(caption)
