"""Footage with known words and known cuts: espeak-ng's speech over shots of one colour each."""

import io
import subprocess
import wave
from typing import NamedTuple

import numpy as np

from tests.footage import write_video

RATE = 22050  # espeak-ng's
COLOURS = [(200, 40, 40), (40, 60, 200), (40, 180, 60), (220, 200, 50)]


class Said(NamedTuple):
    start: float
    end: float
    text: str


def speak(text, voice="en-us"):
    """Without the silence around it."""
    wav = subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text], capture_output=True, check=True)
    with wave.open(io.BytesIO(wav.stdout)) as file:
        sound = np.frombuffer(file.readframes(10**8), np.int16).astype(np.float32) / 32768 * 0.7
    loud = np.flatnonzero(np.abs(sound) > 0.01)
    return sound[loud[0] : loud[-1]]


def music(seconds):
    time = np.arange(round(seconds * RATE)) / RATE
    pitch = np.array([262, 330, 392, 523, 392, 330])[(time * 3).astype(int) % 6]
    notes = sum(np.sin(2 * np.pi * pitch * overtone * time) / overtone for overtone in (1, 2, 3))
    return (0.2 * notes * np.exp(-4 * (time * 3 % 1))).astype(np.float32)


def write_speaking(path, script, fps=30, voice="en-us", noise=0.0005):
    """`script` holds texts, seconds of silence, other sounds, and "CUT". Returns what is said when, and the cuts."""
    parts, said, cuts, now = [], [], [], 0.0
    for step in script:
        if isinstance(step, str) and step == "CUT":
            cuts.append(round(now * fps) / fps)
            continue
        if isinstance(step, str):
            sound = speak(step, voice)
            said.append(Said(now, now + len(sound) / RATE, step))
        else:
            sound = np.zeros(round(step * RATE), np.float32) if np.isscalar(step) else step
        parts.append(sound)
        now += len(sound) / RATE
    sound = np.concatenate(parts)
    sound = sound + np.random.default_rng(0).normal(0, noise, len(sound)).astype(np.float32)
    frames = np.empty((int(now * fps), 64, 96, 3), np.uint8)
    for index, frame in enumerate(frames):
        frame[:] = COLOURS[sum(index >= round(cut * fps) for cut in cuts) % len(COLOURS)]
        frame[24:40, index % 80 : index % 80 + 16] = 255
    write_video(path, frames, fps, sound=sound[None], rate=RATE, coding={"preset": "ultrafast"})
    return said, cuts
