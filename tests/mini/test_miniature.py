"""The shipped miniature, and the demo. The longer measurements are in benchmarks/miniature.py."""

import random

import pytest
import torch
from diffusers import ModularPipeline

from h3core import Clip, load_config, sample
from h3core.cli import demo, main
from h3core.mini import scorer, world
from h3core.weights.pretrained import MINI_FOLDER


def test_it_follows_its_prompts(tmp_path):
    rng = random.Random(0)
    scenes = [world.random_scene(rng) for _ in range(10)]
    trainer = {"trainer_name": "audio_video", "dataset_name": "unused", "resolution": 64, "num_frames": 39}
    trainer |= {"validation_num_inference_steps": 20}
    # A seed for each prompt: with one noise, all samples would share their timing, and so their faults.
    trainers = [trainer | {"validation_prompts": [s.caption], "validation_seeds": [i]} for i, s in enumerate(scenes)]
    files = sample({"pretrained_model_name_or_path": "mini", "output_dir": tmp_path, "trainers": trainers}, step=0)
    readings = [scorer.read_file(file) for file in files if file.suffix == ".mp4"]
    right = [r.shows(colour=s.colour, motion=s.motion, pitch=s.pitch) for r, s in zip(readings, scenes, strict=True)]
    assert sum(right) >= 9
    assert sum(reading.in_sync for reading in readings) >= 8


def test_the_stock_pipeline_plays_it():
    pipeline = ModularPipeline.from_pretrained(str(MINI_FOLDER))
    pipeline.load_components()
    assert pipeline.null_component_names == []  # both partitions
    prompt = "a red square bounces vertically with a high tone"
    request = {"height": 64, "width": 64, "num_inference_steps": 20, "output_type": "np"}
    state = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(0), **request)
    clip = Clip((255 * state.get("videos")[0]).round().astype("uint8"), state.get("audio")[0].numpy())
    assert (clip.frames.shape, state.get("sampling_rate")) == ((124, 64, 64, 3), 32_000)
    assert scorer.read_clip(clip).shows(colour="red", shape="square", motion="vertically", pitch="high")


def test_it_is_small():
    assert 10**7 < sum(file.stat().st_size for file in MINI_FOLDER.rglob("*") if file.is_file()) <= 15 * 10**6


def test_a_short_demo_leaves_its_files_and_learns_the_tone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "STEPS", 240)  # at one sample a step, of which preservation takes a share
    monkeypatch.setattr(demo, "SEEDS", 1)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")  # accelerate keeps one device for the process, and so all tests
    assert main(["demo", "--output", str(tmp_path)]) == 0
    before, after = (scorer.read_file(tmp_path / f"{name}.mp4") for name in ("before", "after"))
    assert before.pitch != after.pitch == world.CONCEPT["pitch"]
    assert (tmp_path / "comparison.png").is_file()
    assert load_config(tmp_path / "demo.yaml").pretrained_model_name_or_path == "mini"
    assert "pretrained_model_name_or_path=MiniMaxAI/MiniMax-H3" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["notes.txt", "demo.yaml"])
def test_the_demo_keeps_out_of_a_used_folder(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert main(["demo", "--output", str(tmp_path)]) == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]
