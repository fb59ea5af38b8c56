"""A bundle trains elsewhere without footage or text encoder, gives the same LoRA, and opens again at home."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from h3core import ConfigError, DataError, bundle, export, load_config, preprocess, sample, sweep, train
from h3core.cli import main
from h3core.config.text import parse_yaml, to_yaml
from h3core.data.cache.store import Cache
from h3core.data.scan.listings import listing_entry
from h3core.engine.base_model import open_base
from h3core.trainers import AudioVideoTrainer
from h3core.weights.commits import using_commits
from h3core.weights.convert import convert
from tests.support import draw_clip, read_metrics
from tests.weights.mock_hub import MockHub

SMALL = {"num_frames": 5, "resolution": 32, "guidance_loss_scale": 1}


class OnPrompts(AudioVideoTrainer):
    def compute_loss(self, noised, video, audio):
        return video.square().mean()


@pytest.fixture
def home(tmp_path, checkpoint, clips):
    shutil.copytree(clips, tmp_path / "home" / "clips")
    shutil.copytree(checkpoint, tmp_path / "home" / "model")
    return tmp_path / "home"


@pytest.fixture
def config(make_config, home):
    def make(*trainers, **run):
        places = {
            "pretrained_model_name_or_path": home / "model",
            "output_dir": home / "lora",
            "cache_dir": home / "cache",
        }
        return make_config(
            *(SMALL | {"dataset_name": home / "clips"} | own for own in trainers or [{}]), **places | run
        )

    return make


@contextmanager
def elsewhere(home):
    """Move `home/job` to a machine on which nothing of `home` exists, and give its config and the weights there."""
    rented = home.with_name("rented")
    shutil.copytree(home / "job", rented / "upload")
    shutil.copytree(home / "model", rented / "weights")
    for file in (rented / "weights" / "text_encoder").glob("*.safetensors"):
        file.unlink()
    home.rename(hidden := home.with_name("hidden"))
    yield rented / "upload" / "run.yaml", [f"pretrained_model_name_or_path={rented / 'weights'}"]
    assert not home.exists()
    hidden.rename(home)
    shutil.rmtree(rented)


def assert_same_lora(*paths):
    torch.testing.assert_close(*map(load_file, paths), rtol=0, atol=0)


@pytest.mark.parametrize("begun", [False, True], ids=["new", "begun"])
def test_there_and_back_again(config, home, tmp_path, caplog, begun):
    Image.new("RGB", (32, 32), "blue").save(home / "first.png")
    start = train(config(output_dir=home / "start", optimizer={"learning_rate": 0.05})).loras["default"]
    trainer = {"holdout_fraction": 0.3, "health_samples": 1, "validation_interval": 2, "caption_dropout": 0.3}
    trainer |= {"validation_prompts": ["red", {"prompt": "blue", "first_frame": home / "first.png"}], "task": "fl2va"}
    trainer |= {"mixed_sizes": [{"share": 0.5, "take": "sharpest_frame"}], "health_prompts": ["circle"]}
    trainer |= {"preservation_prompts": ["circle"], "preservation_num_inference_steps": 2}
    own = config(trainer, max_train_steps=4, lora={"rank": 4, "path": start})
    own["frozen_adapters"] = [{"path": start.with_name("lora_comfyui.safetensors"), "use": "validation"}]
    reference = train(own | {"output_dir": tmp_path / "reference", "cache_dir": tmp_path / "own-cache"})
    if begun:
        train(own, callback=lambda progress: progress.step == 2 and progress.save_and_stop())
    bundle(own, home / "job")

    with elsewhere(home) as (file, weights):
        steps = []
        result = train(file, weights, callback=lambda progress: steps.append(progress.step))
        assert steps == [1, 2, 3, 4][2 * begun :]
        assert_same_lora(result.loras["default"], reference.loras["default"])
        assert read_metrics(result.output_dir / "validation") == read_metrics(reference.output_dir / "validation")
        shutil.copytree(result.output_dir, tmp_path / "back", ignore=shutil.ignore_patterns(".*"))
    assert "has changed" not in caplog.text

    expected = (reference.output_dir / "validation/audio_video/step-4/sample-01.mp4").read_bytes()
    assert sample(tmp_path / "back")[1].read_bytes() == expected
    assert sample(tmp_path / "back", prompts=["a new prompt"])
    assert (export(tmp_path / "back", "best") / "README.md").is_file()
    assert train(own | {"output_dir": tmp_path / "back"}).status == "completed"
    assert not (tmp_path / "rented").exists()


def test_a_sweep_from_a_bundle_opens_at_home_too(config, home, tmp_path):
    bundle(config(max_train_steps=1), home / "job")
    with elsewhere(home) as (file, weights):
        shutil.copytree(sweep(file, {"lora.rank": [2, 4]}, weights).runs["rank-2"].output_dir, tmp_path / "back")
    assert sample(tmp_path / "back", prompts=["red"])[0].is_file()
    assert not (tmp_path / "rented").exists()


def test_a_project_that_has_moved_since_its_checkpoint(config, home):
    start = train(config(output_dir=home / "start")).loras["default"]
    own = config(lora={"rank": 4, "path": start})
    train(own, callback=lambda progress: progress.save_and_stop())
    moved = home.rename(home.with_name("moved"))
    bundle(parse_yaml(to_yaml(own).replace(str(home), str(moved))), moved / "job")
    with elsewhere(moved) as (file, weights):
        assert train(file, weights).step == 2


def test_it_has_just_the_entries_that_the_run_reads(config, home, tmp_path, capsys):
    draw_clip(home / "other" / "a.mp4", "something else", colour="white")
    preprocess(config({"dataset_name": home / "other", "resolution": 64}))
    (file := home / "run.yaml").write_text(to_yaml(config()))
    assert main(["bundle", "--config", str(file), str(home / "job"), "max_train_steps=1"]) == 0
    assert "h3core train --config job/run.yaml" in capsys.readouterr().out
    needed = preprocess(config(cache_dir=tmp_path / "fresh"))
    assert {path.name for path in (home / "job").rglob("*.parquet")} == {
        path.name for path in needed.rglob("*.parquet")
    }
    assert load_config(home / "job" / "run.yaml").max_train_steps == 1
    assert main(["bundle", "--config", str(file), str(home / "job")]) == 2


def test_what_a_bundle_cannot_give_is_refused(config, home):
    bundle(config({"num_frames": 22}), home / "job")
    with elsewhere(home) as (file, weights):
        assert main(["check", "--config", str(file), *weights]) == 0
        with pytest.raises(ConfigError, match="the bundle has no data of"):
            train(file, [*weights, "trainers.0.resolution=64"])
        with pytest.raises(DataError, match="The bundle does not have"):
            train(file, [*weights, "trainers.0.mixed_sizes=[{share: 0.5, num_frames: 5}]"])
        with pytest.raises(ConfigError, match="different weights from those that the bundle was made for"):
            train(file, [*weights, f"transformer_path={file.parent.with_name('weights') / 'transformer_ref'}"])
        (entry := next(file.parent.rglob("*.parquet"))).write_bytes(entry.read_bytes()[:-1])
        with pytest.raises(DataError, match=r"1 file\(s\) of the bundle are missing or cut short"):
            train(file, weights)


def test_its_data_is_as_it_was_bundled_whatever_lies_at_the_old_path(config, home):
    (home / "prompts.txt").write_text("red\nblue\n")
    prompts = {"dataset_name": home / "prompts.txt", "media": "prompts", "trainer_name": f"{__name__}:OnPrompts"}
    reference, file = train(config({}, prompts)), bundle(config({}, prompts, output_dir=home / "new"), home / "job")
    draw_clip(home / "clips" / "red.mp4", "another", colour="white")
    (home / "prompts.txt").unlink()
    assert_same_lora(train(file).loras["default"], reference.loras["default"])


@pytest.mark.skipif(os.name == "nt", reason="on Windows such a path is native")
def test_a_bundle_from_windows_trains_here(config, home):
    reference, file = train(config()), bundle(config(output_dir=home / "new"), home / "job")
    run, windows = load_config(file), "C:\\Users\\Søren\\clips"
    cache, geometry = Cache(run.cache_dir), open_base(run).geometry
    old, new = (
        cache.path(listing_entry(name, run.trainers[0], geometry, ()), ".jsonl")
        for name in (str(home / "clips"), windows)
    )
    new.parent.mkdir(exist_ok=True)
    old.rename(new)
    file.write_text(file.read_text().replace(str(home / "clips"), f"'{windows}'"), encoding="utf-8")
    shutil.rmtree(home / "clips")
    assert_same_lora(train(file).loras["default"], reference.loras["default"])


def test_a_branch_takes_its_checkpoint_along(config, home):
    first = train(config(max_train_steps=3, checkpointing_steps=1))
    earlier, expected = first.checkpoint.with_name("step-2"), load_file(first.loras["default"])
    bundle(config(max_train_steps=3, resume_from_checkpoint=earlier, output_dir=home / "branch"), home / "job")
    with elsewhere(home) as (file, weights):
        result = train(file, weights)
        torch.testing.assert_close(load_file(result.loras["default"]), expected, rtol=0, atol=0)
        assert [line["step"] for line in read_metrics(result.output_dir)] == [1, 2, 3]


def test_published_weights_are_downloaded_there_but_no_text_encoder(config, home, checkpoint, tmp_path, monkeypatch):
    convert(checkpoint / "transformer", published := tmp_path / "comfy" / "models" / "h3.safetensors", "comfyui")
    own = config({"validation_prompts": ["red"]}, transformer_path=shutil.copy(published, home / "renamed.safetensors"))
    reference = load_file(train(own | {"output_dir": tmp_path / "reference"}).loras["default"])
    with using_commits():
        hub = MockHub(tmp_path / "hub-cache", monkeypatch)
        hub.repos |= {
            ("MiniMaxAI/MiniMax-H3", "main"): checkpoint,
            ("Comfy-Org/MiniMax-H3", "main"): tmp_path / "comfy",
        }
        bundle(own, home / "job")
        assert hub.downloaded == {}
        with elsewhere(home) as (file, _):
            result = train(file)
            torch.testing.assert_close(load_file(result.loras["default"]), reference, rtol=0, atol=0)
            shutil.copytree(result.output_dir, tmp_path / "back")
    huggingface_hub.close_session()
    assert sorted(Path(name).parent.name for name in hub.downloaded) == ["audio_vae", "models", "vae"]
    assert load_config(tmp_path / "back" / "config.yaml").transformer_path == str(home / "renamed.safetensors")
    assert json.loads((tmp_path / "back" / "results.json").read_text())["status"] == "completed"
