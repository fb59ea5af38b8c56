"""Folders, manifests and `h3core check`. No weights are involved."""

import itertools
import json
import os
import shutil
import unicodedata

import av
import datasets
import numpy as np
import pytest
import yaml

from h3core import ConfigError, DataError
from h3core.cli import main
from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.items import decode
from h3core.data.order import StreamSampler
from h3core.data.scan.survey import survey
from h3core.data.sources import manifest
from h3core.geometry import Geometry
from tests.data.support import captions, look, png, write_shard
from tests.footage import beep, frame_numbers, onset, write_sound, write_video


def test_a_folder(put):
    folder = put(
        "a.mp4", "sub/a.mp4", "B.MP4", "猫 [1]%d.mov", "x.y.mp4", "._a.mp4", ".DS_Store", ".hidden/c.mp4", "bare.mp4"
    )
    texts = {
        "a.txt": "\ufeffone\r\ntwo\r\n",
        "sub/a.txt": "ünter".encode("utf-16"),
        "B.TXT": "${5 dollars",
        "x.y.mp4.txt": "dots",
    }
    put(**texts, **{"猫 [1]%d.txt": "一只猫 cat".encode("utf-16-le"), "notes.md": "no media"})
    expected = {
        "B.MP4": "${5 dollars",
        "a.mp4": "one\ntwo",
        "x.y.mp4": "dots",
        "猫 [1]%d.mov": "一只猫 cat",
        "sub/a.mp4": "ünter",
    }
    assert captions(folder) == expected
    ((file, reason),) = look(folder).skipped
    assert (file, "bare.txt" in reason, "default_caption" in reason) == ("bare.mp4", True, True)


def test_trigger_words_and_default_and_several_captions(put):
    folder = put(
        "a.mp4",
        "b.mp4",
        "c.mp4",
        "d.mp4",
        **{"a.txt": "a dog\n\na [trigger] dog", "b.txt": "sks runs", "c.txt": "asks"},
    )
    assert captions(folder, trigger_word="sks", default_caption="a clip", caption_per_line=True) == {
        "a.mp4": "sks, a dog | a sks dog",
        "b.mp4": "sks runs",
        "c.mp4": "sks, asks",
        "d.mp4": "sks, a clip",
    }
    assert captions(folder, trigger_word="sks")["d.mp4"] == "sks"


TABLE = 'video,prompt\na.mp4,"one, ""1"""\nsub\\b.mp4,二\n'
ROWS = [{"video_path": "a.mp4", "caption": 'one, "1"'}, {"video_path": "sub\\b.mp4", "caption": "二"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", TABLE),
        ("m.CSV", TABLE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("m.csv", 'My clips;;\n\n File Name ;Text;\n./a.mp4;"one, ""1""";\n;;\nsub/b.mp4 ; 二\n\n'),
        ("m.csv", "sep=,\nVideo\n" + TABLE),
        ("m.tsv", 'image_path\tcaption\na.mp4\tone, "1"\nsub/b.mp4\t二'.encode("utf-16")),
        ("m.json", json.dumps(ROWS, indent=2)),
        ("m.json", json.dumps({"version": 1, "data": ROWS})),
        ("m.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
    ],
)
def test_manifests(put, name, content):
    folder = put("a.mp4", "sub/b.mp4", "unlisted.mp4", **{name: content})
    assert captions(folder / name) == {"a.mp4": 'one, "1"', "sub/b.mp4": "二"}


def test_fastvideos_manifest_and_mapped_columns(put):
    listed = json.dumps([{"path": "a.mp4", "cap": ["one", "two"]}, {"path": "é.mp4", "cap": "three"}])
    folder = put("videos/a.mp4", unicodedata.normalize("NFD", "videos/é.mp4"), **{"videos2caption.json": listed})
    assert captions(folder) == captions(folder / "videos2caption.json") == {"a.mp4": "one | two", "é.mp4": "three"}
    put(**{"m.csv": "Clip;Says;text\nvideos/a.mp4;mine;other"})
    assert captions(folder / "m.csv", video_column="Clip", caption_column="says") == {"videos/a.mp4": "mine"}
    with pytest.raises(DataError, match="Did you mean 'Says'"):
        look(folder / "m.csv", video_column="Clip", caption_column="Sais")


def test_a_manifest_shapes_each_clip(put):
    table = "video;text;start;end;frame_stride;crop;repeats;input_audio\n"
    table += 'a.mp4;x;0,5;0:01.5;;;3;v.wav\na.mp4;y;;;2;"[0, 0, 64, 32]";;'
    folder = put("a.mp4", **{"m.csv": table})
    write_sound(folder / "v.wav", beep(0.75, 2, 44100), "pcm_s16le")
    first, second = look(folder / "m.csv", repeats=2).train
    assert frame_numbers(decode(first, Geometry()).frames) == list(range(12, 34))
    assert onset(decode(first, Geometry()).sound) == pytest.approx(0.25, abs=0.003)
    assert frame_numbers(decode(second, Geometry()).frames) == list(range(0, 44, 2))
    assert (first.repeats, second.repeats, second.cut.height, second.cut.width) == (3, 2, 32, 96)


def test_bad_rows_are_named_and_no_caption_shifts(put):
    rows = [
        "a.mp4,first",
        "gone.mp4,second",
        "broken.mp4,third",
        "a.mp4,,,a, b",
        "a.mp4,fifth,soon",
        ",sixth",
        "b.mp4,last",
    ]
    folder = put("a.mp4", "b.mp4", **{"broken.mp4": "nothing", "m.csv": "\n".join(["video,text,start", *rows])})
    assert captions(folder / "m.csv") == {"a.mp4": "first", "b.mp4": "last"}
    reasons = [
        "does not exist",
        "damaged",
        "line 5 of m.csv: it has more cells",
        "'soon' is no time",
        "line 7 of m.csv: it names no",
    ]
    assert [part in skip.reason for part, skip in zip(reasons, look(folder / "m.csv").skipped, strict=True)] == [
        True
    ] * 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", 'video,text\na.mp4,"never closed\nb.mp4,two', "line 2, is not valid CSV"),
        ("m.csv", "a.mp4,one", "no header row"),
        ("m.csv", "video,text\na.mp4,one\0\nb.mp4,two", "NUL character in line 2"),
        ("m.csv", "video,text\na.mp4,café".encode("cp1252"), r"line 2\); save it as UTF-8"),
        ("m.json", '[{"video": "sub\\a.mp4"}]', "not valid JSON"),
        ("m.json", "[" * 100_000, "not valid JSON"),
        ("m.json", '[{"clip": "a.mp4"}]', "Set video_column to one of: clip"),
    ],
    ids=range(7),
)
def test_unreadable_manifests(put, name, content, message):
    with pytest.raises(DataError, match=message):
        look(put("a.mp4", **{name: content}) / name)


def test_limits(put, monkeypatch):
    folder = put("a.mp4", "b.mp4", **{"a.txt": "x" * 32_001, "b.txt": "x" * 32_000, "m.csv": "video\n" + "b.mp4\n" * 4})
    assert [(file, "over the limit" in reason) for file, reason in look(folder).skipped] == [("a.mp4", True)]
    monkeypatch.setattr(manifest, "MAX_MANIFEST_ROWS", 3)
    with pytest.raises(DataError, match="over 3 rows"):
        look(folder / "m.csv")
    os.truncate(folder / "m.csv", manifest.MAX_MANIFEST_BYTES + 1)
    with pytest.raises(DataError, match="over the limit"):
        look(folder / "m.csv")


def test_what_load_dataset_reads(tmp_path, clip):
    rows = {"video": [{"bytes": clip.read_bytes(), "path": "a.mp4"}, None], "text": ["moving", "still"]}
    rows["image"] = [None, {"bytes": png(), "path": None}]
    features = datasets.Features(video=datasets.Video(), image=datasets.Image(), text=datasets.Value("string"))
    table = datasets.Dataset.from_dict(rows).cast(features)
    table.to_parquet(tmp_path / "parquet" / "data" / "train-00000-of-00001.parquet")
    table.save_to_disk(tmp_path / "saved")
    for name in ("parquet", "saved", "parquet/data/train-00000-of-00001.parquet"):
        assert [(item.captions, item.cut.num_frames) for item in look(tmp_path / name).train] == [
            (("moving",), 39),
            (("still",), 1),
        ]

    write_shard(tmp_path / "web", {"0.mp4": clip.read_bytes(), "0.txt": b"from a tar"}, "train-0.tar")
    assert list(captions(tmp_path / "web").values()) == ["from a tar"]


def test_a_hub_id_goes_to_load_dataset_and_the_cache_serves_it_offline(tmp_path, clip, monkeypatch):
    calls = []

    def load_dataset(*args, **kwargs):
        calls.append((args, kwargs))
        return datasets.Dataset.from_dict({"video": [{"bytes": None, "path": str(clip)}], "prompt": ["from the hub"]})

    with monkeypatch.context() as patch:
        patch.setattr(datasets, "load_dataset", load_dataset)
        assert captions("someone/clips", dataset_config_name="small") == {"clip.mp4": "from the hub"}
    assert calls == [(("someone/clips", "small"), {"split": "train"})]
    assert captions("someone/clips", dataset_config_name="small") == {"clip.mp4": "from the hub"}
    with pytest.raises(DataError, match="someone/other cannot be loaded"):
        look("someone/other")


def test_a_datasets_script_is_not_run(put, tmp_path):
    folder = put(**{"data.py": f"open({str(tmp_path / 'ran')!r}, 'w')", "a.zip": "no archive"})
    with pytest.raises(DataError):
        look(folder)
    assert not (tmp_path / "ran").exists()


def test_held_out_sets_keep_groups_and_windows_together(put):
    folder = put(*(f"{n}.mp4" for n in range(8)))
    config = {"default_caption": "x", "num_frames": 22, "long_clips": "windows", "pair_sampler_group_size": 2}
    held = [
        [item.file for item in look(folder, holdout_fraction=0.25, seed=seed, **config).held_out]
        for seed in (0, 0, 1, 2, 3)
    ]
    pairs = [[f"{n}.mp4"] * 2 + [f"{n + 1}.mp4"] * 2 for n in range(0, 8, 2)]
    assert all(files in pairs for files in held)
    assert held[0] == held[1]
    assert len({files[0] for files in held}) > 1
    second = look(folder, holdout_dataset_name=str(folder / "3.mp4"), default_caption="x")
    assert (len(second.train), [item.file for item in second.held_out]) == (7, ["3.mp4"])
    with pytest.raises(ConfigError, match="only one file"):
        look(folder / "3.mp4", holdout_fraction=0.5, default_caption="x")


def test_a_held_out_set_inside_the_dataset_is_not_trained_on(put):
    folder = put("a.mp4", "val/b.mp4", **{"early.csv": "video,end\na.mp4,1", "late.csv": "video,start\na.mp4,1"})
    found = look(folder, holdout_dataset_name=str(folder / "val"), default_caption="x")
    assert [[item.file for item in part] for part in (found.train, found.held_out)] == [["a.mp4"], ["b.mp4"]]
    assert look(folder / "early.csv", holdout_dataset_name=str(folder / "late.csv"), default_caption="x").train
    with pytest.raises(ConfigError, match="all of the dataset"):
        look(folder, holdout_dataset_name=str(folder), default_caption="x")


def test_a_sound_named_like_a_still_is_a_sample_of_its_own(put, caplog):
    folder = put("b.mp4", **{"a.png": png(), "rows.csv": "image,audio\na.png,a.wav"})
    for name in "ab":
        write_sound(folder / f"{name}.wav", beep(0.3, 1), "pcm_s16le")
    assert list(captions(folder, default_caption="x")) == ["a.png", "a.wav", "b.mp4"]
    look(folder / "rows.csv", default_caption="x")
    assert "a.wav is not used" in caplog.text


def test_side_files_neither_break_a_folder_nor_go_unmentioned(put, caplog):
    folder = put("a.mp4", "sub/b.mp4", **{"sub/metadata.csv": "file_name,text\nb.mp4,two", "notes.json": "{}"})
    datasets.Dataset.from_dict({"text": ["a score"]}).to_parquet(folder / "scores.parquet")
    assert list(captions(folder, default_caption="x")) == ["a.mp4", "sub/b.mp4"]
    assert "sub/metadata.csv: tables that are not read" in caplog.text


@pytest.mark.parametrize("size", [1, 2])
def test_a_clips_windows_are_shuffled_apart(put, size):
    config = {"default_caption": "x", "num_frames": 5, "long_clips": "windows", "pair_sampler_group_size": size}
    items = look(put(*(f"{n}.mp4" for n in range(4))), **config).train
    sampler = StreamSampler([item.group for item in items], [1] * len(items), seed=0, batch_size=1)
    epoch = [items[draw.item] for draw in itertools.islice(sampler.stream(0), len(items))]
    assert len(set(epoch)) == 4 * 9
    starts = [item.cut.start for item in epoch if item.file == "0.mp4"]
    assert starts != sorted(starts)
    for group in zip(*[iter(epoch)] * size, strict=True):
        assert len({(int(item.file[0]) // size, item.cut.start) for item in group}) == 1


@pytest.fixture
def check(put, tmp_path, capsys):
    folder = put(
        "sub/a.mp4", **{"a.txt": "first", "sub/a.txt": "second", "bad.mp4": "junk", "bad.txt": "third", "a.png": png()}
    )
    write_video(
        folder / "a.mp4", np.random.default_rng(0).integers(0, 255, (30, 36, 64, 3), np.uint8), 30, sound=beep(0.3, 1)
    )
    trainer = {"trainer_name": "audio_video", "dataset_name": str(folder), "resolution": [64, 96]}
    config = {
        "pretrained_model_name_or_path": "mini",
        "output_dir": str(tmp_path / "run"),
        "trainers": [trainer],
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    return lambda *arguments: (
        main(["check", "--config", str(tmp_path / "run.yaml"), *arguments]),
        *capsys.readouterr(),
    )


def test_check(check):
    code, out, _ = check("--json", "pretrained_model_name_or_path=MiniMaxAI/MiniMax-H3")  # out of reach here
    items = {item.pop("file"): item for item in json.loads(out)["items"]}
    shape = {"num_frames": 22, "height": 64, "width": 96}
    assert code == 0
    assert items["a.mp4"] == {"status": "ok", "reason": None, "caption": "first", **shape, "has_audio": True}
    assert (items["a.png"]["num_frames"], items["sub/a.mp4"]["has_audio"]) == (1, False)
    assert (items["bad.mp4"]["status"], "damaged" in items["bad.mp4"]["reason"]) == ("skipped", True)
    assert all(part in check()[1] for part in ("1 at 64x96x22", "1 with sound, 2 without", "skipped   bad.mp4"))
    code, _, err = check("trainers.0.strict=true")
    assert (code, "bad.mp4" in err) == (2, True)


def test_check_summarises_and_warns_of_the_config_as_train_does(check):
    code, out, err = check("--summary", "lora.target_modules=[adaln_proj]")
    assert (code, "1 at 64x96x22" in out, "a.mp4" in out) == (0, True, False)
    assert "Pruned bases" in err
    assert check("lora.target_modules=[nothing]")[0] == 2


def test_previews_hold_exactly_what_the_encoders_get(check, tmp_path):
    preview = tmp_path / "data" / "preview"
    assert check("--preview", str(preview))[0] == check("--preview", str(preview))[0] == 0
    assert sorted(path.relative_to(preview).as_posix() for path in preview.rglob("*.mp4")) == [
        "a-2.mp4",
        "a.mp4",
        "sub/a.mp4",
    ]
    item = survey(
        DataConfig(dataset_name=str(tmp_path / "data/a.mp4"), resolution=(64, 96)), Geometry(), Cache(None)
    ).train[0]
    expected = decode(item, Geometry())
    with av.open(str(preview / "a.mp4")) as container:
        np.testing.assert_array_equal(
            [f.to_ndarray(format="rgb24") for f in container.decode(video=0)], expected.frames
        )
    with av.open(str(preview / "a.mp4")) as container:
        sound = np.concatenate([frame.to_ndarray().reshape(-1, 2) for frame in container.decode(audio=0)]).T / 2**31
    np.testing.assert_allclose(sound, expected.sound, atol=1e-6)


def test_previews_never_overwrite_footage(check, tmp_path):
    shutil.copytree(tmp_path / "data", tmp_path / "backup")
    for folder in ("data", "backup"):
        code, _, err = check("--preview", str(tmp_path / folder))
        assert (code, "would overwrite" in err) == (2, True)


def test_the_cache_stands_in_for_footage_only_while_the_manifest_is_unchanged(put):
    folder = put("videos/a.mp4", **{"m.csv": "video,text\na.mp4,old cat"})
    assert captions(folder / "m.csv") == {"a.mp4": "old cat"}
    (folder / "videos" / "a.mp4").unlink()
    assert captions(folder / "m.csv") == {"a.mp4": "old cat"}
    put(**{"m.csv": "video,text\ndogs/x.mp4,new dog"})
    assert captions(folder / "m.csv") == {}


def test_captions_that_would_be_lost_are_warned_of(put, caplog):
    folder = put("a.mp4", **{"captions.csv": "video,description\na.mp4,a cat"})
    assert (
        captions(folder, trigger_word="zz") == captions(folder / "captions.csv", trigger_word="zz") == {"a.mp4": "zz"}
    )
    assert all(
        part in caplog.text
        for part in ("captions.csv: tables that are not read", "1 of the 1 items", "['description']")
    )
