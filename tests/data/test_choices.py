"""Choosing a split, a sound track and a caption among what a dataset offers."""

import io
import json

import av
import datasets
import numpy as np
import pytest
import torch

from h3core.config.schema import build
from h3core.config.text import parse_yaml, to_yaml
from h3core.data.config import DataConfig
from h3core.data.items import decode
from h3core.data.sources import hub
from h3core.data.sources.manifest import json_rows
from h3core.errors import DataError
from h3core.geometry import Geometry
from tests.data.support import captions, look, png, write_shard
from tests.footage import add_sound, beep, encode_sound, numbered_frames, onset, write_sound, write_video


@pytest.fixture
def splits(tmp_path):
    for name in ("train/a", "Test/b", "dogs/val/c"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / f"{name}.png").write_bytes(png())
        (tmp_path / f"{name}.txt").write_text(name[-1])
    return tmp_path


@pytest.mark.parametrize(("split", "expected"), [("train", "a"), ("test", "b"), ("train+validation", "ac")])
def test_a_given_split_is_the_only_one_trained(splits, caplog, split, expected):
    assert "".join(sorted(captions(splits, dataset_split=split).values())) == expected
    assert "outside the dataset_split" in caplog.text


def test_a_manifests_rows_are_chosen_by_their_folders(splits):
    (splits / "train").rename(splits / "train_00")
    (manifest := splits / "set" / "rows.csv").parent.mkdir()
    manifest.write_text("image\n../train_00/a.png\n../Test/b.png\n")
    assert list(captions(manifest, dataset_split="train").values()) == ["a"]


def test_an_unset_split_reads_all_and_stays_unset_when_it_is_stored(splits, caplog):
    stored = build(DataConfig, parse_yaml(to_yaml(DataConfig(dataset_name=str(splits)))))
    assert stored.dataset_split == "train"
    assert len(captions(splits, dataset_split=stored.dataset_split)) == 3
    assert "Test/, dogs/val/, train/" in caplog.text
    with pytest.raises(DataError, match="no folder for the dataset_split 'tset'"):
        look(splits, dataset_split="tset")


def test_a_sound_track_is_named_and_can_be_chosen(tmp_path, caplog):
    with av.open(str(tmp_path / "a.ogg"), "w") as container:
        streams = [add_sound(container, "flac", 48000, 2) for _ in range(2)]
        streams[1].metadata["title"] = "Voice"
        for stream, at in zip(streams, (0.2, 0.6), strict=True):
            container.mux(encode_sound(stream, beep(at, 1.0)))
    (tmp_path / "a.txt").write_text("a beep")
    items = [look(tmp_path, review=True, audio_track=track).train[0] for track in (None, 1, 2)]
    assert [onset(decode(item, Geometry()).sound) for item in items] == pytest.approx([0.2, 0.2, 0.6], abs=0.01)
    assert items[0].audio_id == items[1].audio_id != items[2].audio_id
    assert caplog.text.count("2 sound tracks: 1, 2 (Voice). Track 1 is used") == 1
    assert "no track 3" in look(tmp_path, audio_track=3).skipped[0].reason


def test_padded_sound_has_silence_after_its_rows_end(tmp_path):
    write_sound(tmp_path / "a.wav", np.full((1, 88200), 0.5, np.float32), "pcm_s16le")
    (tmp_path / "metadata.csv").write_text("audio,caption,end,pad_sound\na.wav,x,1.0,TRUE\na.wav,x,1.0,\n")
    padded, cut = look(tmp_path).train
    sound = decode(padded, Geometry()).sound
    assert (padded.cut.num_frames, cut.cut.num_frames, sound.shape[1]) == (39, 22, 52_000)
    assert sound[:, 100:31_900].min() > 0.45
    assert not sound[:, 32_000:].any()


@pytest.mark.parametrize(("column", "expected"), [(None, "text"), ("json", "usual"), ("json.about.long", "inner")])
def test_webdataset_gives_its_captions_and_sound_without_false_advice(tmp_path, caplog, column, expected):
    write_video(tmp_path / "0.mp4", numbered_frames(24))
    write_sound(tmp_path / "0.flac", beep(0.2, 1.0), "flac", 48000)
    files = {name: (tmp_path / name).read_bytes() for name in ("0.mp4", "0.flac")}
    about = json.dumps({"caption": "usual", "about": {"long": "inner"}}).encode()
    write_shard(tmp_path / "shards", files | ({"0.json": about} if column else {"0.txt": b"text"}))
    (item,) = look(tmp_path / "shards", caption_column=column).train
    assert (item.captions, item.has_audio) == ((expected,), True)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_caption_in_a_shard_as_windows_saves_it(tmp_path, encoding):
    write_shard(tmp_path, {"0.png": png(), "0.txt": "un café\r\nau lait\r\n".encode(encoding)})
    assert captions(tmp_path) == {"0.png": "un café\nau lait"}


@pytest.mark.parametrize(
    ("suffix", "good", "bad", "words"),
    [
        ("json", b'{"caption": "a"}', b'{"caption": "my dog",}', "my dog.* is not valid JSON.* Remove the comma"),
        ("txt", b"a", "my café is open".encode("cp1252"), "my caf.* save it as UTF-8"),
    ],
)
def test_a_broken_file_in_a_shard_can_be_found(tmp_path, suffix, good, bad, words):
    rows = enumerate([good] * 6 + [bad])  # `datasets` reads the first five to find the columns
    write_shard(tmp_path, {f"{i}.{end}": data for i, own in rows for end, data in (("png", png()), (suffix, own))})
    with pytest.raises(DataError, match=words):
        look(tmp_path)


def test_nothing_in_a_shard_is_unpickled(tmp_path, monkeypatch):
    torch.save(torch.ones(2), saved := io.BytesIO())
    write_shard(tmp_path, {"0.png": png(), "0.txt": b"a", "0.cls": b"7", "0.pth": saved.getvalue()})
    monkeypatch.delattr(torch, "load")
    (row,) = hub.load(str(tmp_path), DataConfig(dataset_name=str(tmp_path)))
    assert (row["pth"], row["cls"]) == (saved.getvalue(), 7)


def test_a_dataset_that_cannot_be_built_names_the_cause(tmp_path, monkeypatch):
    def failing(*_, **__):
        raise datasets.exceptions.DatasetGenerationError("An error occurred") from ValueError("row 7 is cut short")

    monkeypatch.setattr(datasets, "load_dataset", failing)
    (tmp_path / "0.tar").touch()
    with pytest.raises(DataError, match="because of ValueError: row 7 is cut short"):
        look(tmp_path)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (r'{"video": "c:\clips\a.mp4"}', "backslash"),
        ('[{"video": "a.mp4"},]', "Remove the comma before"),
        ("{'video': 'a.mp4'}", "straight double quotes"),
        ('{"caption": "a "big" dog"}', "a quote inside a text"),
        ('{"caption": "a dog', "ends too early"),
        ('{"video": "a"},\n{"video": "b"}', "commas between the rows"),
    ],
)
def test_broken_json_gets_the_advice_that_applies(text, advice):
    with pytest.raises(DataError, match=advice) as error:
        list(json_rows("a.json", text))
    assert ("backslash" in str(error.value)) == (advice == "backslash")
