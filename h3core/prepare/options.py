"""What the user chooses for `prepare`."""

from __future__ import annotations

from dataclasses import dataclass

from h3core.config.schema import under
from h3core.data.config import MOST_TRACKS
from h3core.data.triggers import words_given
from h3core.errors import ConfigError
from h3core.geometry import LONGEST_CLIP, Geometry
from h3core.prepare.speech import language_code

SHORTEST = 22  # frames


@dataclass(frozen=True)
class Options:
    frames: int
    speech_model: str
    describe_model: str | None
    trigger: str | tuple[str, ...] | None = None  # one word for each subject
    language: str | None = None
    style: str = "Live-action"
    audio_track: int | None = None
    crop_bars: bool = False

    @property
    def words(self) -> list[str]:
        return words_given(self.trigger)

    def check(self) -> None:
        with under("--frames"):
            if not SHORTEST <= self.frames <= LONGEST_CLIP:
                raise ConfigError("", f"must be from {SHORTEST} to {LONGEST_CLIP}, got {self.frames}.")
            Geometry().check_num_frames(self.frames)
        words_given(self.trigger)
        if not (self.style.strip() and self.style.isprintable()):
            raise ConfigError("--style", f"{self.style!r} must be one or a few words, on one line.")
        if self.audio_track is not None and not 1 <= self.audio_track <= MOST_TRACKS:
            raise ConfigError("--audio-track", f"must be from 1 to {MOST_TRACKS}, got {self.audio_track}.")
        if self.language is not None:
            language_code(self.language)
