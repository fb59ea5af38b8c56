"""A guide shows exactly the moments and the area that its clip shows, or it is named and left out."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from h3core import Clip, ConfigError
from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.items import decode_frames, decode_sound
from h3core.data.scan.survey import survey
from h3core.data.sources.cells import read_frame
from h3core.geometry import Geometry
from h3core.media.write import wav_bytes, write_mp4

LENGTH = 80


def numbered(first, count, scale=1):
    """Red tells each frame's number in the clip, and green each pixel's column."""
    frames = np.zeros((count, 32 * scale, 64 * scale, 3), np.uint8)
    frames[..., 0] = 3 * np.arange(first, first + count)[:, None, None]
    frames[..., 1] = np.linspace(0, 250, 64 * scale)
    time = (first / 24 + np.arange(count * 32_000 // 24) / 32_000).astype(np.float32)
    return Clip(frames, np.stack([0.5 * np.sin(400 * time**2)] * 2))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guides")
    for name, clip in {
        "clip": numbered(0, LENGTH),
        "whole": numbered(0, LENGTH, scale=2),
        "trimmed": numbered(12, LENGTH - 12),
        "part": numbered(30, 25),
    }.items():
        write_mp4(folder / f"{name}.mp4", clip, lossless=True)
    write_mp4(folder / "square.mp4", Clip(np.zeros((LENGTH, 32, 32, 3), np.uint8)))
    Image.fromarray(numbered(30, 1).frames[0]).save(folder / "still.png")
    Image.fromarray(numbered(LENGTH - 1, 1).frames[0]).save(folder / "last.png")
    (folder / "whole.wav").write_bytes(wav_bytes(numbered(0, LENGTH).sound, 32_000))
    (folder / "short.wav").write_bytes(wav_bytes(numbered(30, 10).sound, 32_000))
    return folder


def scan(files, row, columns=(), **keys):
    (files / "list.jsonl").write_text(json.dumps({"video": "clip.mp4", "caption": "a"} | row))
    keys = {"resolution": 32, "aspect_buckets": False, "num_frames": 22, "long_clips": "windows"} | keys
    return survey(DataConfig(dataset_name=str(files / "list.jsonl"), **keys), Geometry(), Cache(None), columns)


def assert_in_step(item):
    assert item.guides
    for guide in item.guides:
        if guide.video:
            ours = decode_frames(guide.video).astype(int)
            theirs = decode_frames(item)[guide.frame : guide.frame + len(ours)].astype(int)
            assert np.abs((ours - theirs)[..., 0].mean(axis=(1, 2))).max() < 1.5  # half a frame
            assert np.abs(ours - theirs)[..., 1].mean() < 3
        if guide.audio:
            ours = decode_sound(guide.audio, Geometry())[0, : guide.audio_latents * 800 - 800]
            theirs = decode_sound(item, Geometry())[0, round(guide.frame * 32_000 / 24) :][: len(ours)]
            assert len(theirs) == len(ours)
            assert not len(ours) or np.abs(ours - theirs).mean() < 0.06


PLACES = {"whole.mp4": None, "whole.wav": None, "part.mp4": 30, "still.png": 30, "short.wav": 30}


@settings(max_examples=30)
@given(
    st.sampled_from(list(PLACES)),
    st.sampled_from([0, 12]),
    st.sampled_from([1, 2, 3]),
    st.sampled_from([None, "8,0,40,32"]),
    st.sampled_from([5, 22, 56]),
)
def test_a_guide_is_cut_retimed_cropped_and_windowed_as_its_clip_is(files, name, start, stride, crop, frames):
    stride = 1 if name.endswith(".wav") else stride
    row = {"guide": name, "start": start / 24, "frame_stride": stride, "crop": crop}
    found = scan(files, row | {"guide_frame": PLACES[name] and PLACES[name] - start}, num_frames=frames)
    assert found.train
    for item in found.train:
        assert_in_step(item)
        assert name != "whole.mp4" or item.guides[0].num_frames == item.cut.num_frames


@pytest.mark.parametrize(
    ("row", "frames"),
    [({"guide": "trimmed.mp4", "start": 0.5}, 22), ({"guide": "last.png", "guide_frame": -1, "start": 1}, 56)],
)
def test_a_guide_may_be_as_long_as_the_trimmed_clip_or_count_from_its_end(files, row, frames):
    found = scan(files, row, num_frames=frames)
    assert len(found.train) == (3 if frames == 22 else 1)
    for item in found.train:
        assert_in_step(item)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"guide": "part.mp4"}, "part.mp4: it is 1.04 s long, but the clip is 3.33 s"),
        ({"guide": "short.wav"}, "may be out of step"),
        ({"guide_frame": 3}, "a guide_frame, but no guide"),
        ({"guide": "square.mp4"}, "its shape differs"),
        ({"guide": "absent.mp4"}, "absent.mp4 does not exist"),
        ({"guide": "still.png", "guide_frame": 79}, "lies outside the frames that are trained"),
        ({"guide": "whole.wav", "frame_stride": 2}, "cannot follow"),
        ({"guide": "still.png", "guide_frame": "1.5"}, "must be a whole number of frames"),
    ],
)
def test_a_guide_that_could_be_out_of_step_is_named_and_not_trained(files, row, words):
    found = scan(files, row)
    assert found.train == []
    assert words in found.skipped[0].reason


@pytest.mark.parametrize("sound", [True, False])
def test_a_guides_sound_track_can_be_left_out(files, sound):
    (guide,) = scan(files, {"guide": "whole.mp4"}, guide_sound=sound).train[0].guides
    assert (guide.num_frames, guide.audio_latents) == (22, 37 if sound else 0)


def test_a_spreadsheets_cells_and_a_trainers_own_guide_column(files, caplog):
    with (files / "sheet.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(
            [("Video", "Caption", "Guide", "Guide Frame"), ("clip.mp4", "a", "still.png", "30.0")]
        )
    config = DataConfig(dataset_name=str(files / "sheet.csv"), resolution=32, num_frames=39)
    (item,) = survey(config, Geometry(), Cache(None)).train
    assert ([guide.frame for guide in item.guides], item.columns) == ([30], {})
    assert "are not used" not in caplog.text
    item = scan(files, {"guide": "anything"}, columns=["guide"]).train[0]
    assert (item.guides, item.columns) == ((), {"guide": "anything"})


@pytest.mark.parametrize("cell", [-70, -70.0, "-70", "\N{MINUS SIGN}70", "-7.0E+01", "-70,00", " -70.0 "])
def test_a_frame_as_people_and_spreadsheets_write_it(cell):
    assert read_frame(cell, "guide_frame") == -70


def test_a_dataset_of_prompts_alone(tmp_path):
    (tmp_path / "p.txt").write_bytes("\ufeffone\r\n\r\n two\\n\\nlines \r\nthree".encode())
    config = DataConfig(dataset_name=str(tmp_path / "p.txt"), media="prompts", holdout_fraction=0.3)
    found = survey(config, Geometry(), Cache(None))
    assert sorted(item.captions[0] for item in found.train + found.held_out) == ["one", "three", "two\n\nlines"]
    assert len(found.held_out) == 1
    with pytest.raises(ConfigError, match=r"not a \.txt file"):
        survey(DataConfig(dataset_name=str(tmp_path), media="prompts"), Geometry(), Cache(None))
