"""Cuts, flashes, held frames, dissolves and black, in pictures whose truth is known."""

import numpy as np
import pytest
from PIL import Image

from h3core.data.sources.entries import Entry
from h3core.prepare.footage import Footage
from h3core.prepare.options import Options
from h3core.prepare.shots import find_shots
from tests.footage import write_video


def scene(seed, count, speed=0):
    """A pan over a random picture, by `speed` pixels a frame."""
    rng = np.random.default_rng(seed)
    coarse = rng.uniform(0, 150, (8, 60, 3)) + rng.uniform(20, 100, 3)
    wide = np.asarray(Image.fromarray(coarse.astype(np.uint8)).resize((720, 96), Image.Resampling.BICUBIC))
    return np.stack([wide[:, round(n * speed) :][:, :160] for n in range(count)]).astype(float)


@pytest.fixture
def shots_of(tmp_path):
    def find(*parts):
        write_video(path := tmp_path / "a.mp4", np.concatenate(parts).clip(0, 255).astype(np.uint8), 24)
        return find_shots(Footage.of(Entry("a.mp4", path), None, None, tmp_path, Options(124, "", None)))

    return find


@pytest.mark.parametrize("hold", [1, 2, 3, 6])
def test_held_frames_are_no_cuts_but_the_cut_between_them_is(shots_of, hold):
    shots = shots_of(*(np.repeat(scene(seed, 48, 3 / hold)[::hold], hold, axis=0) for seed in (0, 1)))
    assert (shots.cuts, shots.transitions) == (pytest.approx([2], abs=0.03), [])


@pytest.mark.parametrize("change", [120, -255])
def test_flashes_are_no_cuts(shots_of, change):
    frames = scene(0, 72, 0.5)
    frames[[15, 33, 34, 35, 52]] += change
    shots = shots_of(frames)
    assert (shots.cuts, shots.black) == ([], [])
    assert shots.flashes


@pytest.mark.parametrize("frames", [12, 36, 72])
def test_a_dissolve_is_found_from_end_to_end(shots_of, frames):
    weights = np.clip((np.arange(frames + 48) - 24) / frames, 0, 1)[:, None, None, None]
    shots = shots_of(scene(0, len(weights), 0.05) * (1 - weights) + scene(1, len(weights)) * weights)
    assert shots.transitions == [pytest.approx((1, 1 + frames / 24), abs=0.2)]


@pytest.mark.parametrize("speed", [0.1, 0.3, 1, 4])
def test_a_pan_with_changing_light_is_one_shot(shots_of, speed):
    shots = shots_of(scene(0, 96, speed) + np.linspace(-30, 40, 96)[:, None, None, None])
    assert shots.changes(4) == shots.unwanted() == []


def test_black_and_the_fade_from_it_are_unwanted(shots_of):
    shots = shots_of(scene(0, 96) * np.clip(np.arange(96) / 24 - 1, 0, 1)[:, None, None, None] ** 2)
    assert shots.unwanted() == [pytest.approx((0, 2), abs=0.15)]
