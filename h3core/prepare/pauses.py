"""Find the phrases in a sound track: the stretches of speech between its pauses."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from h3core.media.audio import resample
from h3core.prepare.footage import Footage
from h3core.prepare.speech import RATE

TICK = 0.01  # seconds between two measurements
BLOCK = 64.0  # seconds that are read at once: whole ticks, and whole windows of the detector
WINDOW = 512  # samples that the detector judges at once
SURE, POSSIBLE = 0.8, 0.2  # its probabilities: a phrase must reach the first, and lasts while it is above the second
MARGIN = 0.1  # seconds; the detector is late for soft consonants
QUIET = 35.0  # decibels below the loudest sound nearby
SHORTEST_PAUSE = 0.15  # seconds; a word's own stops are shorter
SHORTEST_PHRASE = 0.08
SLOWER = 1.6  # played this much slower, a child's or a cartoon's voice has a pitch that the detector knows
MOST_GAIN = 30.0  # for a quiet recording

#: Gives the probability of speech in each `WINDOW` of a sound.
VoiceDetector = Callable[[np.ndarray], np.ndarray]


class Phrase(NamedTuple):
    start: float
    end: float


def load_voice_detector() -> VoiceDetector:
    """Load Silero VAD, which tells speech from music and noise. Its 2 MB come with its package."""
    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)  # the import sets one
    with warnings.catch_warnings(action="ignore"):  # of torch.jit's deprecation
        model = silero_vad.load_silero_vad()

    @torch.no_grad()
    def detect(sound: np.ndarray) -> np.ndarray:
        padded = np.pad(sound, (0, -len(sound) % WINDOW))
        return model.audio_forward(torch.from_numpy(padded)[None], RATE)[0].numpy()

    return detect


def levels(sound: np.ndarray) -> np.ndarray:
    """The loudness of each tick, in decibels below full scale."""
    size = round(TICK * RATE)
    ticks = np.pad(sound, (0, -len(sound) % size)).reshape(-1, size)
    return 10 * np.log10((ticks**2).mean(axis=1) + 1e-12)


def find_phrases(footage: Footage, detect: VoiceDetector) -> list[Phrase]:
    loudness, probabilities = [], []
    for start in np.arange(0, footage.seconds, BLOCK).tolist():
        run_up = min(start, 64 * WINDOW / RATE)  # the detector needs a moment to settle
        sound = footage.sound(start - run_up, min(start + BLOCK, footage.seconds))
        if sound is None:
            return []
        skipped = round(run_up * RATE)
        loudness.append(levels(sound[skipped:]))
        probabilities.append(voice_in(sound, detect)[skipped // WINDOW :])
    level, probability = np.concatenate(loudness), np.concatenate(probabilities)
    windows = (np.arange(len(level)) * TICK * RATE / WINDOW).astype(int)
    return phrases_in(level, probability[np.minimum(windows, len(probability) - 1)])


def voice_in(sound: np.ndarray, detect: VoiceDetector) -> np.ndarray:
    """Give the probability of speech in each `WINDOW`. The detector misses quiet and high voices without help."""
    sound = sound * float(np.clip(0.5 / (np.abs(sound).max() + 1e-9), 1, MOST_GAIN))
    plain = np.asarray(detect(sound), np.float32)
    slowed = detect(resample(np.stack([sound, sound]), round(RATE / SLOWER), RATE)[0])
    if not len(slowed):
        return plain
    high = slowed[np.minimum(((np.arange(len(plain)) + 0.5) * SLOWER).astype(int), len(slowed) - 1)]
    return np.asarray(np.maximum(plain, high))


def phrases_in(level: np.ndarray, probability: np.ndarray) -> list[Phrase]:
    """Find speech where the detector hears it and the sound is not quiet. The detector misses short pauses."""
    voiced = np.zeros(len(level), bool)
    for start, end in runs(probability > POSSIBLE):
        voiced[start:end] = probability[start:end].max() > SURE
    speech = running_maximum(voiced, MARGIN) & (level > running_maximum(level, 1.5) - QUIET)
    phrases: list[Phrase] = []
    for start, end in runs(speech):
        if phrases and start * TICK - phrases[-1].end < SHORTEST_PAUSE:
            phrases[-1] = Phrase(phrases[-1].start, end * TICK)
        else:
            phrases.append(Phrase(start * TICK, end * TICK))
    return [phrase for phrase in phrases if phrase.end - phrase.start >= SHORTEST_PHRASE]


def runs(flags: np.ndarray) -> list[list[int]]:
    """The start and the end of each run of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def running_maximum(values: np.ndarray, seconds: float) -> np.ndarray:
    """Take the maximum over `seconds` before and after each tick."""
    reach = round(seconds / TICK)
    return sliding_window_view(np.pad(values, reach, mode="edge"), 2 * reach + 1).max(axis=1)
