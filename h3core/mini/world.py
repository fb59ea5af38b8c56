"""The miniature's world: a coloured shape crosses a dark square and sounds a tone at each wall."""

from __future__ import annotations

import random
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageDraw

FPS = 24
SAMPLE_RATE = 32_000
SIZE = 64
SPRITE = 22
SPEED = 3  # pixels a frame
CROSSING = (SIZE - SPRITE) // SPEED  # frames from one wall to the other
LANES = (9, 21, 33)
TONE_FRAMES = 5
BACKGROUND = (16, 18, 28)

COLOURS = {
    "red": (230, 45, 40),
    "green": (45, 205, 60),
    "blue": (50, 90, 240),
    "yellow": (240, 220, 45),
    "cyan": (45, 215, 225),
    "white": (235, 235, 235),
    "magenta": (235, 50, 220),
}
SHAPES = ("circle", "square", "triangle", "ring")
MOTIONS = ("sideways", "vertically")
# Multiples of 40 Hz: a whole number of periods fits one audio latent, which keeps the sound easy to learn.
PITCHES = {"low": 320, "middle": 560, "high": 880, "shrill": 1320}

# The demo's concept. The VAEs know its parts; the transformer has seen none of them.
CONCEPT_NAME = "zorb"
CONCEPT = {"colour": "magenta", "shape": "ring", "pitch": "shrill"}


@dataclass(frozen=True)
class Scene:
    """Everything that decides a clip. No caption tells `lane` or `phase`, so a hit's time must be read off the clip."""

    colour: str
    shape: str
    motion: str
    pitch: str
    lane: int = LANES[1]
    phase: int = 0  # frames since the shape left the left or top wall

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} bounces {self.motion} with a {self.pitch} tone"

    @property
    def attributes(self) -> dict[str, str]:
        """What the caption names, and the scorer reads back."""
        return {"colour": self.colour, "shape": self.shape, "motion": self.motion, "pitch": self.pitch}

    @property
    def caption_without_look(self) -> str:
        return f"a shape bounces {self.motion} with a {self.pitch} tone"

    def hits(self, num_frames: int) -> list[int]:
        """The frames on which the shape touches a wall, from the last one before the clip."""
        return list(range(-(self.phase % CROSSING), num_frames, CROSSING))


def random_scene(rng: random.Random, *, with_concept: bool = False, **fixed: str) -> Scene:
    """A scene with the `fixed` attributes and random others; the concept's parts only `with_concept`."""
    options = {"colour": list(COLOURS), "shape": list(SHAPES), "motion": list(MOTIONS), "pitch": list(PITCHES)}
    drawn = {
        name: rng.choice([value for value in values if with_concept or value != CONCEPT.get(name)])
        for name, values in options.items()
    }
    return Scene(**(drawn | fixed), lane=rng.choice(LANES), phase=rng.randrange(2 * CROSSING))


@cache
def sprite(shape: str) -> np.ndarray:
    """The shape's coverage in [0, 1]: (SPRITE, SPRITE)."""
    side = SPRITE * 8  # drawn large and shrunk, for soft edges
    image = Image.new("L", (side, side))
    pen, box = ImageDraw.Draw(image), (0, 0, side - 1, side - 1)
    if shape == "square":
        pen.rectangle(box, fill=255)
    elif shape == "triangle":
        pen.polygon([(side / 2, 0), (side, side), (0, side)], fill=255)
    elif shape == "circle":
        pen.ellipse(box, fill=255)
    elif shape == "ring":
        pen.ellipse(box, outline=255, width=side // 4)
    else:
        raise ValueError(f"Unknown shape {shape!r}; the world has {', '.join(SHAPES)}.")
    return np.asarray(image.resize((SPRITE, SPRITE), Image.Resampling.BOX), dtype=np.float32) / 255


def draw_frames(scene: Scene, num_frames: int, rgb: tuple[int, ...] | None = None) -> np.ndarray:
    """uint8 (num_frames, SIZE, SIZE, 3). `rgb` replaces the scene's named colour."""
    cover = sprite(scene.shape)[..., None]
    patch = (cover * np.array(rgb or COLOURS[scene.colour]) + (1 - cover) * np.array(BACKGROUND)).round()
    frames = np.tile(np.array(BACKGROUND, dtype=np.uint8), (num_frames, SIZE, SIZE, 1))
    for index, frame in enumerate(frames):
        along = SPEED * (CROSSING - abs((scene.phase + index) % (2 * CROSSING) - CROSSING))
        top, left = (scene.lane, along) if scene.motion == "sideways" else (along, scene.lane)
        frame[top : top + SPRITE, left : left + SPRITE] = patch
    return frames


def draw_sound(scene: Scene, num_frames: int) -> np.ndarray:
    """float32 (2, samples): a fading tone from each hit on."""
    time = np.arange(round(num_frames / FPS * SAMPLE_RATE)) / SAMPLE_RATE
    since_hit = (time + scene.phase / FPS) % (CROSSING / FPS)
    envelope = np.minimum(since_hit / 0.01, 1) * np.clip(1 - (since_hit * FPS / TONE_FRAMES) ** 2, 0, 1)
    mono = 0.5 * envelope * np.sin(2 * np.pi * PITCHES[scene.pitch] * time)
    return np.stack([mono, mono]).astype(np.float32)
