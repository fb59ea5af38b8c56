"""`sample` plays a result as it was trained, whatever has become of the config and the files it started from."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from h3core import CheckpointError, ConfigError, export, load_config, sample, train
from h3core.cli import main
from h3core.engine import playing
from h3core.engine.sample_requests import assign_prompts
from h3core.weights.shards import read_tensors, write_tensors
from tests.footage import beep, write_sound

pytestmark = pytest.mark.usefixtures("shared_cache")

PROMPTED = {"validation_prompts": ["red"]}
SPARSE = {"attn_config": {"attention": {"type": "frames", "frames": ["first"], "window": 0}}}
FAST = {"learning_rate": 0.05}


def validated(result, step=2):
    return (result.output_dir / f"validation/audio_video/step-{step}/sample-00.mp4").read_bytes()


@pytest.mark.parametrize(("trained", "edited"), [(SPARSE, {}), ({}, SPARSE)], ids=["sparse", "dense"])
def test_the_saved_lora_goes_before_an_edited_config(make_config, trained, edited):
    lora = {"rank": 2, "alpha": 7, "target_modules": ["to_v", "proj_out"], "blocks": 1}
    result = train(make_config(PROMPTED | trained, lora=lora, optimizer=FAST))
    assert sample(make_config(PROMPTED | edited))[0].read_bytes() == validated(result) != validated(result, 0)


def test_a_further_lora_brings_its_processors_but_no_import(make_config, caplog):
    result = train(make_config(PROMPTED | SPARSE, optimizer=FAST))
    path = result.loras["default"]
    assert sample(make_config(PROMPTED), step=0, loras=[str(path)])[0].read_bytes() == validated(result)
    tensors, metadata = read_tensors(path)
    about = {"attn_configs": {"audio_video": {"attention": {"type": "no.such:Module"}}}}
    write_tensors(path, tensors, metadata | {"h3core": json.dumps(about)})
    assert sample(make_config(PROMPTED), step=0, loras=[str(path)])[0].read_bytes() != validated(result)
    assert "was trained with no.such:Module" in caplog.text


def test_the_files_that_training_started_from_are_not_needed(make_config, tmp_path):
    first = train(make_config(PROMPTED, output_dir=tmp_path / "first", optimizer=FAST))
    base, start = validated(first, 0), first.loras["default"]
    helper = [{"path": start, "use": "training"}]
    result = train(make_config(PROMPTED, lora={"rank": 4, "path": start}, frozen_adapters=helper))
    shutil.rmtree(first.output_dir)
    assert sample(result.output_dir)[0].read_bytes() == validated(result)
    assert sample(result.output_dir, step=0)[0].read_bytes() == base != validated(result, 0)


def test_earlier_samples_in_the_chosen_folder_stay(make_config, tmp_path):
    first = sample(make_config(), prompts=["red"], step=0, output_dir=tmp_path / "out")[0]
    before = first.read_bytes()
    second = sample(make_config(), prompts=["blue"], step=0, output_dir=tmp_path / "out")[0]
    assert first.read_bytes() == before != second.read_bytes()


def test_sound_alone_cannot_be_edited(make_config, tmp_path):
    write_sound(tmp_path / "voice.wav", beep(0.3, 1), "pcm_s16le")
    with pytest.raises(ConfigError, match=r"voice\.wav: it is sound alone"):
        sample(make_config(), prompts=[{"prompt": "red", "edit": tmp_path / "voice.wav"}], step=0)


def test_steps_and_strengths_are_compared_on_one_loaded_model(make_config, monkeypatch, capsys):
    trainer = PROMPTED | {"validation_interval": 1, "health_samples": 1, "health_prompts": ["circle"], "num_frames": 5}
    result = train(make_config(trainer, optimizer=FAST))
    folder, best = result.output_dir, int(export(result.output_dir, "best").name[5:])
    loads, load_model = [], playing.load_model
    monkeypatch.setattr(playing, "load_model", lambda *given: loads.append(1) or load_model(*given))
    capsys.readouterr()
    assert main(["sample", str(folder), "--step", "2,1,best,0", "--lora-scale", "0.5,1"]) == 0
    files = [Path(line) for line in capsys.readouterr().out.splitlines()]
    videos = {file.parent.name: file.read_bytes() for file in files if file.suffix == ".mp4"}
    assert len(loads) == 1
    assert len(set(videos.values())) == len(videos) == 5
    assert [videos[f"step-{step}"] for step in (0, 1, 2)] == [validated(result, step) for step in (0, 1, 2)]
    assert files[-1].name == "comparison.png"
    assert Image.open(files[-1]).width > 3 * 3 * 96
    assert f": {best}</h2>" in (folder / "report.html").read_text()
    half = {"path": str(folder / "loras/step-1/pytorch_lora_weights.safetensors"), "scale": 0.5}
    assert sample(folder, step=0, loras=[half])[0].read_bytes() == videos["step-1-scale-0.5"]


def test_a_full_fine_tunes_steps_are_compared_but_have_no_strength(make_config):
    trainer = PROMPTED | {"validation_interval": 1, "num_frames": 5}
    result = train(make_config(trainer, lora=None, checkpointing_steps=1, optimizer={"learning_rate": 0.01}))
    files = sample(result.output_dir, step=[1, 2])
    assert [file.read_bytes() for file in files if file.suffix == ".mp4"] == [validated(result, 1), validated(result)]
    with pytest.raises(ConfigError, match="full fine-tune or step 0 has none"):
        sample(result.output_dir, lora_scales=[0.5])
    with pytest.raises(CheckpointError, match="has no best step"):
        sample(result.output_dir, step="best")


@pytest.mark.parametrize(
    ("second", "given", "expected"),
    [
        ({}, ["a"], [["a"], []]),
        ({"trainer_name": "video_only", "num_frames": 1}, ["a"], [["a"], []]),
        ({"validation_prompts": ["blue", "red"]}, [], [["red"], ["blue"]]),
        (PROMPTED | {"attn_config": {"mlp": "chunked"}}, ["a"], [["a"], []]),
        (PROMPTED | {"validation_seeds": [1]}, ["a"], [["a"], ["a"]]),
        (SPARSE, ["a"], [["a"], ["a"]]),
        ({"trainer_name": "tests.extensions:Deafening"}, ["a"], [["a"], ["a"]]),
    ],
)
def test_a_prompt_is_sampled_once_unless_the_trainers_differ(make_config, second, given, expected):
    run = load_config(make_config(PROMPTED, second))
    assign_prompts(run, given)
    assert [trainer.validation_prompts for trainer in run.trainers] == expected
