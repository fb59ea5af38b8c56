"""Other trainers' datasets, and that nothing in a dataset is ignored in silence."""

import json
import unicodedata

import numpy as np
import pytest
from PIL import Image

from h3core import DataError
from h3core.data.conditions import condition_sound
from h3core.data.items import decode
from h3core.files import read_text
from h3core.geometry import Geometry
from tests.data.support import captions, look, png
from tests.footage import beep, frame_numbers, numbered_frames, onset, write_sound, write_video


@pytest.mark.parametrize(
    ("name", "texts", "expected"),
    [
        ("set.json", {"set.json": '{"v/a.mp4": {"caption": "one"}}'}, "one"),
        ("set.json", {"set.json": '{"v/a.mp4": "one"}'}, "one"),
        ("", {"v/captions.json": '{"a.mp4": ["one", "two"]}'}, "one | two"),
        ("", {"videos.txt": "v/a.mp4\r\n\r\n", "prompt.txt": "one"}, "one"),
        ("videos.txt", {"videos.txt": "v/a.mp4", "prompts.txt": "one\n"}, "one"),
        ("", {"v/a.caption": "one"}, "one"),
    ],
    ids=["ai-toolkit", "plain keys", "diffusion-pipe", "finetrainers", "its list", "kohya"],
)
def test_forms_of_captions(put, caplog, name, texts, expected):
    assert captions(put("v/a.mp4", **texts) / name) == {"v/a.mp4": expected}
    assert caplog.text == ""


def test_lists_of_unequal_length_are_refused(put):
    with pytest.raises(DataError, match=r"lists 2 files, but prompt\.txt has 1"):
        look(put("a.mp4", "b.mp4", **{"videos.txt": "a.mp4\nb.mp4", "prompt.txt": "\nof b"}))


def test_a_clip_that_is_named_as_its_own_sound_keeps_its_picture(put):
    folder = put(**{"metadata.csv": "video,prompt,input_audio\na.mp4,x,a.mp4\n,x,a.mp4"})
    write_video(folder / "a.mp4", numbered_frames(22), sound=beep(0.3, 1))
    assert [(item.has_video, item.has_audio) for item in look(folder).train] == [(True, True), (False, True)]


def test_references_and_masks(put):
    with_sound = {"type": "video", "path": "r.mp4", "audio_path": "r.wav"}
    rows = [
        {"video_path": "a.mp4", "references": [{"type": "image", "path": "r.png"}, with_sound]},
        {"video": "a.mp4", "references": [{"type": "image", "image": "r.png"}], "video_mask": "r.png"},
        {"media_path": "a.mp4", "reference_video": "r.mp4"},
        {"video": "a.mp4", "references": [{"type": "audio", "audio": "r.mp4"}]},
    ]
    folder = put("a.mp4", "r.mp4", **{"r.png": png(), "m.json": json.dumps(rows)})
    write_sound(folder / "r.wav", beep(0.5, 2, 44100), "pcm_s16le")
    found = look(folder / "m.json", task="ref2va", default_caption="x")
    kinds = [[source.kind for source in item.conditions] for item in found.train]
    assert kinds == [["image", "video"], ["image"], ["video"]]
    assert onset(condition_sound(found.train[0].conditions[1], Geometry())) == pytest.approx(0.5, abs=0.003)
    assert found.train[1].mask.path.endswith("r.png")
    assert "listed as audio, but is video" in found.skipped[0].reason


def test_a_folder_of_frames_with_a_caption_beside_it_is_a_clip(put, caplog):
    folder = put(**{"walk.txt": "walking", "walk/1.png": ""})
    for number, frame in enumerate(numbered_frames(24), 1):
        Image.fromarray(frame).save(folder / "walk" / f"{number}.png")
    (item,) = look(folder).train
    assert (item.file, item.captions, caplog.text) == ("walk", ("walking",), "")
    assert frame_numbers(decode(item, Geometry()).frames) == list(range(22))
    Image.new("RGB", (64, 64)).save(folder / "walk" / "9.png")
    assert look(folder).train[0].video_id != item.video_id


def test_numbers_in_folder_names_count_only_when_asked(put, caplog):
    folder = put("10_sks dog/a.mp4", "b.mp4")
    assert [item.repeats for item in look(folder, default_caption="x").train] == [1, 1]
    assert "10_sks dog. If they are repeats" in caplog.text
    assert [item.repeats for item in look(folder, default_caption="x", folder_repeats=True).train] == [1, 10]


def test_helper_pictures_are_never_the_subject(put, caplog):
    helpers = ["a-masklabel.png", "a_depth.png", "masks/a.png", "_controls/a.pose.jpg"]
    subjects = ["a.png", "b_mask.png", "a_pose.png", "masks/venice.png"]
    folder = put(**dict.fromkeys(helpers + subjects, png()), **{"a_pose.txt": "a pose"})
    assert set(captions(folder, trigger_word="x")) == set(subjects)
    assert [caplog.text.count(name) for name in helpers] == [1] * 4
    masks = {item.file: item.mask for item in look(folder, trigger_word="x", mask_suffix="-masklabel").train}
    assert masks["a.png"].path.endswith("a-masklabel.png")


def test_every_file_and_column_is_used_or_named_once(put, caplog):
    table = "video,prompt,caption,control_path\na.mp4,one,other,c.png"
    idle = ["a.txt", "a.npz", "a.srt", "b.mp4", "c.png", "metadata.jsonl", "notes.md", ".DS_Store", "Thumbs.db"]
    folder = put("a.mp4", **dict.fromkeys(idle, ""), **{"metadata.csv": table, "m/a.png": png(), "m/z.png": ""})
    assert captions(folder, mask_dir=str(folder / "m")) == {"a.mp4": "one"}
    words = caplog.text.replace(",", " ").replace(":", " ").split()
    assert {name: words.count(name) for name in [*idle, "z.png"]} == dict.fromkeys([*idle, "z.png"], 1)
    assert not {"a.mp4", "metadata.csv", "a.png"} & set(words)
    assert "are not used: control_path, caption." in caplog.text


def test_side_files_match_under_any_spelling(put):
    decomposed = unicodedata.normalize("NFD", "é.mp4")
    texts = {"img_1.tXt": "case", "é.txt": "accent", "b.txt": "of b", "m.csv": "video,text\nSUB/img_2.mp4,listed"}
    folder = put("IMG_1.MP4", decomposed, "b.mp4", "sub/IMG_2.MP4", **texts)
    assert captions(folder) == {"IMG_1.MP4": "case", decomposed: "accent", "b.mp4": "of b"}
    assert captions(folder / "m.csv") == {"SUB/img_2.mp4": "listed"}
    if not (folder / "B.mp4").exists():  # where both can exist, the caption stays with its own
        assert "B.mp4" not in captions(put("B.mp4"))


def test_numbers_as_spreadsheets_write_them(put):
    folder = put("a.mp4", **{"m.csv": "video;text;start;repeats\na.mp4;x;2.5E-01;1E1\na.mp4;x;０．２５;１０"})
    assert [(item.cut.start, item.repeats) for item in look(folder / "m.csv").train] == [(0.25, 10)] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_text(tmp_path, encoding):
    for text in ("", "a", "sks", "ünter", "一只猫 cat", "“It’s” 😀 ok", "Привет, мир! Это кот.", "x" * 300_000 + "é"):
        (tmp_path / "a.txt").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "a.txt", 2**21) == text


def test_footage_that_is_cut_and_captions_that_do_not_fit_are_named(put, caplog):
    said = "She says: <d>[English] Hello.</d>"
    texts = {"cut.txt": said, "whole.txt": said, "open.txt": "<d>[English] Hi", "bare.txt": "<d>Hi</d>"}
    folder = put("open.mp4", "bare.mp4", **texts)
    for name, count in (("cut", 96), ("whole", 22)):
        write_video(folder / f"{name}.mp4", np.zeros((count, 32, 32, 3), np.uint8), sound=beep(0.1, 4))
    look(folder, num_frames=22, review=True)
    assert "Using 3.7 s of 8.9 s of footage (41%)" in caplog.text
    assert "Used in part: cut.mp4: 0.9 s of 4.0 s" in caplog.text
    assert "cut.mp4, open.mp4: the caption has dialogue, but the clip is cut" in caplog.text
    assert ", open.mp4: <d> and </d> do not pair up" in caplog.text
    assert ", bare.mp4: <d> lacks its language" in caplog.text
    assert "whole.mp4" not in caplog.text


def test_the_trigger_word_goes_inside_a_caption_in_h3s_format(put):
    opening = "integrated_multimodal_description: [Shot 1] "
    folder = put(
        "a.mp4", "b.mp4", **{"a.txt": opening + "Live-action, a dog", "b.txt": opening + "<d>[English] Oh, no"}
    )
    expected = [opening + "Live-action, sks, a dog", opening + "sks, <d>[English] Oh, no"]
    assert list(captions(folder, trigger_word="sks").values()) == expected
