"""Writing clips."""

import multiprocessing

import numpy as np
import pytest

from h3core import Clip
from h3core.media.write import write_mp4
from h3core.mini import world


def test_equal_clips_give_equal_files_whatever_the_heap_held(tmp_path):
    rng, scene, files = np.random.default_rng(0), world.Scene("red", "circle", "sideways", "low"), set()
    frames = world.draw_frames(scene, 22) + rng.integers(0, 9, (22, 64, 64, 3), dtype="uint8")
    for _ in range(10):
        litter = [rng.random(size) for size in rng.integers(1, 9000, 300)]
        del litter
        write_mp4(tmp_path / "clip.mp4", Clip(frames, world.draw_sound(scene, 22)))
        files.add((tmp_path / "clip.mp4").read_bytes())
    assert len(files) == 1


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_can_write_after_its_parent_has(tmp_path):
    scene = world.Scene("red", "circle", "sideways", "low")
    clip = Clip(world.draw_frames(scene, 5), world.draw_sound(scene, 5))
    write_mp4(tmp_path / "parent.mp4", clip)
    child = multiprocessing.get_context("fork").Process(target=write_mp4, args=(tmp_path / "child.mp4", clip))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert (tmp_path / "child.mp4").read_bytes() == (tmp_path / "parent.mp4").read_bytes()
