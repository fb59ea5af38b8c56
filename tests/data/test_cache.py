"""Preprocessing: what is encoded when, and FastVideo's Parquet."""

import gc
import json
import shutil
import threading
import weakref

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from h3core import DataError, preprocess, train
from h3core.data.cache.store import Cache
from h3core.data.encoders import fill as filling
from h3core.data.encoders import vaes as encoders
from h3core.data.encoders.text import TextEncoder
from tests.extensions import Recording
from tests.support import draw_clip, read_metrics

ENCODERS = {"video": encoders.VideoEncoder, "audio": encoders.AudioEncoder, "text": TextEncoder}


@pytest.fixture
def work(monkeypatch):
    """Call it for what was loaded and encoded since the last call."""
    events = []
    for kind, cls in ENCODERS.items():
        for method, event in (("__init__", f"load {kind}"), ("__call__", kind)):
            original = getattr(cls, method)

            def spy(self, *args, original=original, event=event, **options):
                events.extend([event] * (len(args[0]) if event == "text" else 1))
                return original(self, *args, **options)

            monkeypatch.setattr(cls, method, spy)

    def drain():
        drained, events[:] = list(events), []
        return drained

    return drain


@pytest.fixture
def own(make_config, checkpoint, clips, tmp_path):
    """A config whose model, clips and cache the test may change."""
    shutil.copytree(checkpoint, tmp_path / "model")
    shutil.copytree(clips, tmp_path / "data")
    trainer = {"dataset_name": tmp_path / "data"}
    return make_config(trainer, pretrained_model_name_or_path=tmp_path / "model", cache_dir=tmp_path / "cache")


def test_only_what_changed_is_encoded_again(own, work, tmp_path):
    data = tmp_path / "data"
    preprocess(own)
    blank = ["text"]  # for the guidance loss
    assert work() == [event for kind in ENCODERS for event in (f"load {kind}", kind, kind, kind)] + blank
    for suffix in ("mp4", "txt"):
        (data / f"red.{suffix}").rename(data / f"moved.{suffix}")
    preprocess(own)
    assert work() == []

    (data / "blue.txt").write_text("edited")
    preprocess(own)
    assert work() == ["load text", "text"]
    draw_clip(data / "blue.mp4", None, colour="cyan")
    preprocess(own)
    assert work() == ["load video", "video", "load audio", "audio"]
    preprocess(own, ["trainers.0.resolution=32"])
    assert work() == ["load video", "video", "video", "video"]

    weights = tmp_path / "model/audio_vae/diffusion_pytorch_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    tensors["mean_proj.bias"][0] += 1
    save_file(tensors, weights)
    preprocess(own)
    assert work() == ["load audio", "audio", "audio", "audio"]


def test_each_encoder_is_freed_before_the_next_model_loads(own, monkeypatch):
    alive, counts = [], []

    def track(original):
        def load(*args, **options):
            counts.append(sum(reference() is not None for reference in alive))
            model = original(*args, **options)
            alive.append(weakref.ref(list(getattr(model, "stack", model).parameters())[1]))
            return model

        return load

    for module, name in ((encoders, "load_vae"), (encoders, "load_audio_vae"), (filling, "TextEncoder")):
        monkeypatch.setattr(module, name, track(getattr(module, name)))
    gc.disable()  # only h3core's own collections count
    try:
        train(own, callback=lambda _: counts.append(sum(reference() is not None for reference in alive)))
    finally:
        gc.enable()
    assert counts == [0] * 5


def test_a_removed_clip_leaves_and_stills_mix_in(own, tmp_path, caplog):
    preprocess(own)
    (tmp_path / "data" / "red.mp4").unlink()
    (tmp_path / "data" / "broken.mp4").write_text("x")
    Image.new("RGB", (200, 50), "red").save(tmp_path / "data" / "photo.JPG")
    Recording.seen.clear()
    train(
        own, ["trainers.0.trainer_name=tests.extensions:Recording", "max_train_steps=3", "trainers.0.default_caption=x"]
    )
    shapes = {batch.file: (*batch.video.shape, *batch.audio.shape) for _, _, batch in Recording.seen}
    clip = (24, 7, 4, 4, 2, 32, 37)
    assert shapes == {"blue.mp4": clip, "mute.mp4": clip, "photo.JPG": (24, 1, 2, 8, 2, 32, 2)}
    assert "broken.mp4: it is damaged" in caplog.text


def test_no_usable_file_is_an_error_before_any_encoding(own, work, tmp_path):
    for caption in (tmp_path / "data").glob("*.txt"):
        caption.unlink()
    with pytest.raises(DataError, match=r"(?s)no usable.*red\.mp4: it has no caption"):
        train(own)
    assert work() == []


def test_a_finished_cache_trains_without_footage_or_encoders(own, tmp_path):
    own["trainers"][0]["caption_dropout"] = 0.5
    expected = load_file(train(own, [f"output_dir={tmp_path / 'first'}"]).loras["default"])
    for folder in ("data", "model/text_encoder", "model/tokenizer", "model/vae", "model/audio_vae"):
        shutil.rmtree(tmp_path / folder)
    torch.testing.assert_close(load_file(train(own).loras["default"]), expected, rtol=0, atol=0)


def test_an_interrupted_pass_goes_on_where_it_stopped(own, work, monkeypatch, tmp_path):
    write_table, written = pq.write_table, []

    def die_in_the_third(table, file, **options):
        written.append(1)
        if len(written) == 3:
            file.write(b"PAR1")
            raise KeyboardInterrupt
        write_table(table, file, **options)

    monkeypatch.setattr(pq, "write_table", die_in_the_third)
    with pytest.raises(KeyboardInterrupt):
        preprocess(own)
    assert len([path for path in (tmp_path / "cache/v1/video").rglob("*") if path.is_file()]) == 2
    work()
    preprocess(own)
    assert work().count("video") == 1


def test_workers_share_the_jobs_and_decode_ahead(tmp_path):
    cache, done, decoded, both_began = (
        Cache(str(tmp_path)),
        [],
        [threading.Event() for _ in range(12)],
        threading.Barrier(2),
    )
    jobs = [filling.Job("", (f"video/{n:02d}",), lambda n=n: (decoded[n].set() or n,)) for n in range(12)]

    def worker(name):
        def encode(n):
            if name not in [who for who, _ in done]:
                both_began.wait(30)
                assert decoded[5].wait(30)  # each has claimed three, and none is encoded yet
            done.append((name, n))
            return [{"latents": torch.tensor([float(n)])}]

        filling.encode_all("", jobs, lambda: encode, cache)

    threads = [threading.Thread(target=worker, args=(name,)) for name in "ab"]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(n for _, n in done) == list(range(12))
    assert {name for name, _ in done} == {"a", "b"}


def test_entries_are_parquet_that_datasets_reads_and_damage_is_noticed(own):
    files = sorted(preprocess(own).glob("video/*/*.parquet"))
    assert list(datasets.Dataset.from_parquet(list(map(str, files)))["latents_shape"]) == [[24, 7, 4, 4]] * 3
    content = bytearray(files[0].read_bytes())
    content[500] ^= 1
    files[0].write_bytes(content)
    with pytest.raises(Exception, match=f"{files[0].name}.*Delete it"):
        train(own, ["max_train_steps=3"])


def write_foreign(folder, *captions, text_dim=40):
    """With the columns that FastVideo's preprocessing writes, and nothing of ours."""
    rng, rows = np.random.default_rng(0), []
    for index, caption in enumerate(captions):
        row = {"id": f"clip{index}"}
        for name, shape in (
            ("vae_latent", [24, 7, 2, 4]),
            ("audio_latent", [2, 32, 37]),
            ("text_embedding", [3, text_dim]),
        ):
            row |= {
                f"{name}_bytes": rng.standard_normal(shape, np.float32).tobytes(),
                f"{name}_shape": shape,
                f"{name}_dtype": "float32",
            }
        row |= {
            "file_name": f"clip{index}.mp4",
            "caption": caption,
            "media_type": "video_with_audio",
            "width": 64,
            "height": 32,
        }
        rows.append(row | {"num_frames": 22, "duration_sec": 22 / 24, "fps": 24.0, "audio_sample_rate": 32000})
    (folder / "worker_0").mkdir(parents=True)
    pq.write_table(table := pa.Table.from_pylist(rows), folder / "worker_0" / "data_chunk_0.parquet")
    return table


def test_foreign_parquet_trains_with_no_encoder(make_config, work, tmp_path):
    rows = write_foreign(tmp_path / "latents", "one", "two").to_pylist()
    Recording.seen.clear()
    trainer = {"trainer_name": "tests.extensions:Recording", "dataset_name": tmp_path / "latents"}
    train(make_config(trainer | {"guidance_loss_scale": 1}))  # which needs no blank prompt
    assert work() == []
    for row, (_, _, batch) in zip(rows, sorted(Recording.seen, key=lambda seen: seen[2].file), strict=True):
        tensors = {"vae_latent": batch.video, "audio_latent": batch.audio, "text_embedding": batch.text.embeds}
        assert all(tensor.numpy().tobytes() == row[f"{name}_bytes"] for name, tensor in tensors.items())
        assert (batch.caption, batch.has_audio) == (row["caption"], True)


def test_foreign_parquet_of_another_model_is_refused(make_config, tmp_path):
    write_foreign(tmp_path / "latents", "one", text_dim=5120)
    with pytest.raises(DataError, match=r"clip0\.mp4.*text_embedding is \[3, 5120\]"):
        train(make_config({"dataset_name": tmp_path / "latents"}))


def test_exported_parquet_has_fastvideos_columns_and_trains_the_same(make_config, tmp_path):
    preprocess(make_config(), fastvideo_dir=tmp_path / "out")
    assert pq.read_table(tmp_path / "out").schema.equals(write_foreign(tmp_path / "foreign", "x").schema)
    losses = []
    for name, trainer in (("footage", {}), ("parquet", {"dataset_name": tmp_path / "out"})):
        folder = train(make_config(trainer, max_train_steps=3, output_dir=tmp_path / name)).output_dir
        losses.append([line["loss"] for line in read_metrics(folder)])
    assert losses[0] == losses[1]
    with pytest.raises(DataError, match="already has"):
        preprocess(make_config(), fastvideo_dir=tmp_path / "foreign")
    with pytest.raises(DataError, match="has footage"):
        preprocess(make_config(), fastvideo_dir=draw_clip(tmp_path / "clips" / "a.mp4").parent)


def test_overfit_compares_a_foreign_rows_caption_with_the_manifest(make_config, tmp_path):
    write_foreign(tmp_path / "latents", "one", "stale")
    listed = [{"path": "clip0.mp4", "cap": ["one"]}, {"path": "clip1.mp4", "cap": ["two"]}]
    (tmp_path / "videos2caption.json").write_text(json.dumps(listed))
    trainer = {
        "trainer_name": "overfit",
        "dataset_name": tmp_path / "latents",
        "manifest_path": tmp_path / "videos2caption.json",
    }
    with pytest.raises(DataError, match=r"caption 'stale'.*says 'two'"):
        train(make_config(trainer | {"file_name": "clip1"}))
    folder = train(make_config(trainer | {"file_name": "clip0.mp4"})).output_dir
    titles = list(json.loads((folder / "validation/overfit/step-2/titles.json").read_text()).values())
    assert titles[0] == "target: one"
    assert "audio cosine" in titles[1]


def test_a_downloaded_hub_checkpoint_trains_offline(make_config, checkpoint, tmp_path, monkeypatch):
    repo, commit = tmp_path / "hub" / "models--acme--h3", "a" * 40
    shutil.copytree(checkpoint, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert train(make_config(pretrained_model_name_or_path="acme/h3")).step == 2
