"""The scorer, on drawn clips that are right and that are wrong."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from h3core import Clip
from h3core.mini import world
from h3core.mini.scorer import Reading, read_clip, read_file
from tests.footage import write_video

scenes = st.integers(0, 10**6).map(lambda seed: world.random_scene(random.Random(seed), with_concept=True))
SCENE = world.Scene("green", "triangle", "vertically", "high", phase=6)
FRAMES, SOUND = world.draw_frames(SCENE, 39), world.draw_sound(SCENE, 39)


@given(scenes, st.sampled_from([22, 39, 124]), st.integers(-6, 6))
def test_it_reads_back_any_scene_and_any_delay(scene, num_frames, delay):
    sound = world.draw_sound(replace(scene, phase=scene.phase - delay), num_frames)
    reading = read_clip(Clip(world.draw_frames(scene, num_frames), sound))
    assert reading.shows(colour=scene.colour, shape=scene.shape, motion=scene.motion, pitch=scene.pitch)
    if abs(delay) != 2:
        assert reading.in_sync == (abs(delay) < 2)
    if abs(delay) <= 2:
        assert reading.offset == pytest.approx(delay, abs=0.2)


def test_it_reads_an_mp4_of_another_size_and_rate(tmp_path):
    frames = FRAMES.repeat(2, axis=0).repeat(3, axis=1).repeat(3, axis=2)
    reading = read_file(write_video(tmp_path / "a.mp4", frames, 48, sound=SOUND, rate=32000))
    assert reading == Reading("green", "triangle", "vertically", "high", pytest.approx(0, abs=0.2))


def test_it_gives_nothing_for_what_is_not_there():
    rng = np.random.default_rng(0)
    noise = Clip(rng.integers(0, 255, FRAMES.shape, np.uint8), rng.normal(0, 0.3, SOUND.shape))
    assert read_clip(noise) == read_clip(Clip(np.zeros_like(FRAMES))) == Reading(None, None, None, None, None)
    assert read_clip(Clip(FRAMES)) == Reading("green", "triangle", "vertically", None, None)
    assert read_clip(Clip(FRAMES[[0] * 39], SOUND)) == Reading("green", "triangle", None, "high", None)
    assert read_clip(Clip(world.draw_frames(SCENE, 39, rgb=(130, 130, 130)), SOUND)).colour is None
    assert read_clip(Clip(FRAMES, SOUND, sample_rate=38000)).pitch is None


def test_a_missing_an_extra_or_an_endless_tone_is_out_of_sync():
    missing = SOUND * (np.arange(SOUND.shape[1]) < 24_000)
    extra = SOUND + world.draw_sound(replace(SCENE, phase=13), 39)
    endless = np.tile(0.5 * np.sin(np.arange(SOUND.shape[1]) * 2 * np.pi * 880 / 32000), (2, 1))
    assert [read_clip(Clip(FRAMES, sound)).in_sync for sound in (SOUND, missing, extra, endless)] == [
        True,
        False,
        False,
        False,
    ]
