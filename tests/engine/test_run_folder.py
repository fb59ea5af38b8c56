"""A run knows what it trained on, touches only its own files, and always saves first."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import load_file, save_file

from h3core import CheckpointError, ConfigError, export, sample, train
from h3core.engine.training import Training
from h3core.weights.shards import Shards
from tests.support import draw_clip, read_metrics

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture
def config(make_config):
    def make(trainer=None, **run):
        small = {"num_frames": 5, "resolution": 32, "guidance_loss_scale": 1}
        return make_config(small | (trainer or {}), checkpointing_steps=1, **run)

    return make


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def test_other_weights_under_the_same_path_are_refused(config, checkpoint, tmp_path):
    shutil.copytree(checkpoint / "transformer", tmp_path / "base")
    before = contents(train(config(transformer_path=tmp_path / "base")).output_dir)
    file = min((tmp_path / "base").glob("*.safetensors"))
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights[max(weights)].view(-1)[3] += 1e-3
    save_file(weights, file)
    with pytest.raises(ConfigError, match=r"transformer_path: .* has different weights"):
        train(config(transformer_path=tmp_path / "base", max_train_steps=3))
    assert contents(tmp_path / "run") == before


def test_changes_to_the_data_and_the_settings_are_stated_and_nothing_else(config, clips, tmp_path, caplog):
    data = shutil.copytree(clips, tmp_path / "data")
    train(config({"dataset_name": data}, max_train_steps=3), callback=lambda progress: progress.save_and_stop())
    neutral = ["checkpoints_total_limit=5", "trainers.0.validation_interval=7", "memory.keep=all"]
    train(config({"dataset_name": data}, max_train_steps=3), neutral, callback=lambda step: step.save_and_stop())
    assert "has changed" not in caplog.text
    (data / "mute.mp4").unlink()
    (data / "red.txt").write_text("blue")
    draw_clip(data / "new.mp4", "blue")
    train(config({"dataset_name": data, "resolution": 64}, max_train_steps=3), ["optimizer.learning_rate=0.5"])
    said = ["lost: mute.mp4", "added: new.mp4", "re-captioned: red.mp4", "resized: blue.mp4, red.mp4"]
    said += ["optimizer.learning_rate was 0.0001, and is 0.5", "trainers.0.resolution was [32, 32]"]
    assert [part for part in said if part not in caplog.text] == []


def test_a_copied_or_moved_runs_config_goes_on_where_it_lies(config, clips, tmp_path):
    data = shutil.copytree(clips, tmp_path / "here" / "clips")
    original = train(config({"dataset_name": data}, output_dir=tmp_path / "here" / "run")).output_dir
    before = contents(original)
    shutil.copytree(original, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))  # as `cp -r run/* copy/`
    assert train(tmp_path / "copy" / "config.yaml", ["max_train_steps=3"]).output_dir == tmp_path / "copy"
    assert contents(original) == before
    (tmp_path / "here").rename(tmp_path / "there")
    moved = train(tmp_path / "there" / "run" / "config.yaml", ["max_train_steps=3"])
    assert (steps_in(moved.output_dir / "loras"), (tmp_path / "here").exists()) == ([1, 2, 3], False)
    edited = moved.output_dir / "config.yaml"
    edited.write_text(edited.read_text().replace(str(moved.output_dir), str(tmp_path / "fresh")))
    assert train(edited, ["max_train_steps=1"]).output_dir == tmp_path / "fresh"


@pytest.mark.skipif(os.name == "nt", reason="makes a link")
def test_rotation_follows_no_link_and_its_failure_is_only_a_warning(config, tmp_path, caplog):
    root = train(config()).checkpoint.parent
    (root / "step-1").rename(tmp_path / "archive")
    (root / "step-1").symlink_to(tmp_path / "archive")
    (root / "step-2" / "part1-tensors.safetensors").mkdir()
    kept = contents(tmp_path / "archive")
    assert train(config(max_train_steps=5)).status == "completed"
    assert contents(tmp_path / "archive") == kept != {}
    assert steps_in(root) == [1, 2, 4, 5]
    assert "step-2 cannot be removed" in caplog.text


def test_a_run_starts_again_over_its_loras_only_if_its_first_save_was_cut_off(config, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Training, "write_checkpoint", interrupt)
        train(config())
    assert steps_in(tmp_path / "run" / "loras") == [1]
    with pytest.raises(KeyboardInterrupt):
        train(config(), callback=lambda progress: progress.step == 2 and interrupt())
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    with pytest.raises(ConfigError, match=r"has a result \(loras\) but no checkpoint"):
        train(config())


def test_a_new_folder_goes_on_from_an_earlier_step(config, tmp_path):
    first = train(config(max_train_steps=3))
    before, earlier = contents(first.output_dir), first.checkpoint.with_name("step-2")
    with pytest.raises(ConfigError, match="is inside output_dir"):
        train(config(max_train_steps=3, resume_from_checkpoint=earlier))
    with pytest.raises(ConfigError, match=r"not a complete checkpoint.*step-2"):
        train(config(resume_from_checkpoint=earlier.with_name("step-1"), output_dir=tmp_path / "branch"))
    branch = train(config(max_train_steps=3, resume_from_checkpoint=earlier, output_dir=tmp_path / "branch"))
    torch.testing.assert_close(*(load_file(run.loras["default"]) for run in (first, branch)), rtol=0, atol=0)
    assert [line["step"] for line in read_metrics(branch.output_dir)] == [1, 2, 3]
    assert steps_in(branch.output_dir / "loras") == [3]
    assert contents(first.output_dir) == before


def test_damaged_or_unwritable_side_files_cost_nothing(config, tmp_path, caplog):
    watched = {"health_samples": 1, "validation_interval": 1}
    folder = train(config(watched)).output_dir
    (folder / "validation" / "last_step.json").write_text("")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1, "note": "lr looked high"}\n')
    train(config(watched, max_train_steps=3))
    assert [line["step"] for line in read_metrics(folder / "validation")] == [0, 1, 2, 3]
    assert "lr looked high" in (folder / "metrics.jsonl").read_text()
    assert "cannot be written" not in caplog.text
    for name in ("metrics.jsonl", "report.html", "README.md", "validation/last_step.json"):
        (folder / name).unlink()
        (folder / name).mkdir()
    result = train(config(watched, max_train_steps=4))
    assert result.loras["default"].read_bytes() == (folder / "loras/step-4" / result.loras["default"].name).read_bytes()
    assert caplog.text.count("cannot be written") == 4


def test_a_lora_that_cannot_be_written_still_leaves_the_checkpoint(config, tmp_path):
    (train(config()).output_dir / "loras" / "step-3").write_text("in the way")
    with pytest.raises(CheckpointError, match="step-3"):
        train(config(max_train_steps=3))
    assert 3 in steps_in(tmp_path / "run" / "checkpoints")


def test_any_kept_checkpoint_of_a_full_fine_tune_is_exported_and_sampled(config, tmp_path):
    trainer = {"validation_prompts": ["red"], "validation_interval": 1}
    options = {"lora": None, "ema_decay": 0.5, "optimizer": {"learning_rate": 1e-2}}
    stopped = train(config(trainer, **options), callback=lambda progress: progress.save_and_stop())
    expected = {name: weight.clone() for name, weight in Shards(stopped.transformer).items()}
    folder = train(config(trainer, **options)).output_dir
    exported = export(folder, 1, output_dir=tmp_path / "first") / "transformer"
    torch.testing.assert_close(MiniMaxH3Transformer3DModel.from_pretrained(exported).state_dict(), expected)
    validated = [(folder / f"validation/audio_video/step-{step}/sample-00.mp4").read_bytes() for step in (0, 2)]
    assert sample(folder, step=1)[0].read_bytes() not in validated
    assert sample(folder, step=2)[0].read_bytes() == validated[1]
    with pytest.raises(CheckpointError, match="Choose a step from: 1, 2"):
        sample(folder, step=7)


def test_the_optimizers_state_on_the_host_changes_nothing(config, tmp_path, monkeypatch):
    monkeypatch.setattr("h3core.engine.optim.host_state.BUCKET_BYTES", 2**16)
    usual = train(config(lora=None, max_train_steps=3, output_dir=tmp_path / "usual"))
    on_host = config(lora=None, max_train_steps=3, memory={"keep": "inputs", "offload_optimizer": True})
    train(on_host, callback=lambda progress: progress.save_and_stop())
    states = (dict(Shards(run.checkpoint, "tensors")) for run in (usual, train(on_host)))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_schedule_free_optimizer_validates_exports_its_average_and_resumes(config, tmp_path):
    pytest.importorskip("schedulefree")
    options = {"optimizer": {"name": "schedulefree:AdamWScheduleFree", "learning_rate": 0.01}, "max_train_steps": 4}
    calm = train(config(output_dir=tmp_path / "calm", **options))
    watched = config({"validation_prompts": ["red"], "validation_interval": 1}, **options)
    train(watched, callback=lambda progress: progress.step == 2 and progress.save_and_stop())
    result = train(watched)
    assert result.loras["default"].read_bytes() == calm.loras["default"].read_bytes()
    state, name = Shards(result.checkpoint, "tensors"), "transformer_blocks.0.attn.to_q.lora_B"
    trained = state[f"weights/{name}.default.weight"]
    packed = json.loads((result.checkpoint / "state.json").read_text())["optimizer"]["state"]
    iterate = state[dict(packed[f"{name}.default.weight"]["$dict"])["z"]["$tensor"]]
    average = (trained - 0.1 * iterate) / 0.9  # it trains at y = 0.9 x + 0.1 z
    torch.testing.assert_close(load_file(result.loras["default"])[f"transformer.{name}.weight"], average)
    assert not torch.allclose(average, trained)
    validated = result.output_dir / "validation/audio_video/step-4/sample-00.mp4"
    assert sample(result.output_dir)[0].read_bytes() == validated.read_bytes()
