"""The command line, in real processes where that matters."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest
import torch
import yaml
from safetensors.torch import load_file

from h3core import train
from h3core.cli import main
from h3core.config.schema import to_plain
from h3core.trainers import AudioVideoTrainer
from tests.support import ROOT, SHARED, needs_shared, read_metrics, run_python


def write(path, config):
    path.write_text(yaml.safe_dump(to_plain(config)))
    return str(path)


@needs_shared
def test_accelerate_launch_trains_on_real_footage(make_config, tmp_path):
    (tmp_path / "clips").mkdir()
    for name in ("bigbuckbunny", "nasa_13013"):
        shutil.copy(SHARED / "footage" / f"{name}.mp4", tmp_path / "clips")
        (tmp_path / "clips" / f"{name}.txt").write_text(name)
    trainer = {"dataset_name": "clips/", "resolution": "[64, 96]", "num_frames": 39, "validation_prompts": ["a bunny"]}
    trainer["attn_config"] = {"mlp": {"type": "chunked", "chunk_size": 50}}
    write(tmp_path / "run.yaml", make_config(trainer, output_dir="run", report_to=["tensorboard"]))
    launch = ["-m", "accelerate.commands.launch", ROOT / "train.py", "--config", "run.yaml"]
    done = run_python(*launch, "max_train_steps=3", "checkpointing_steps=2", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert all(part in done.stderr for part in ("2 samples (2 with sound)", "202 rows", "trainable", "Training: 100%"))
    files = [
        "config.yaml",
        "lora_comfyui.safetensors",
        "README.md",
        "pytorch_lora_weights.safetensors",
        "loras/step-2/pytorch_lora_weights.safetensors",
    ]
    files += [
        "checkpoints/step-3/state.json",
        "attn_configs/audio_video.json",
        "validation/audio_video/training_clips.png",
    ]
    files += [f"validation/audio_video/step-{step}/{name}" for step in (0, 3) for name in ("grid.png", "sample-00.mp4")]
    assert [name for name in files if not (tmp_path / "run" / name).is_file()] == []
    assert [line["step"] for line in read_metrics(tmp_path / "run") if "audio_video/audio_loss" in line] == [1, 2, 3]


def test_a_config_error_exits_with_2_and_no_traceback(make_config, tmp_path, capsys):
    assert main(["train", "lora.rnak=2", "--config", write(tmp_path / "run.yaml", make_config()), "seed=1"]) == 2
    assert capsys.readouterr().err == "error: lora.rnak: unknown key. Did you mean 'rank'?\n"
    assert main(["train", "--config", str(tmp_path / "absent.yaml")]) == 2


def test_preprocess_train_and_sample(make_config, tmp_path, capsys):
    config = write(tmp_path / "run.yaml", make_config(cache_dir=tmp_path / "cache"))
    assert main(["preprocess", "--config", config, "--fastvideo", str(tmp_path / "parquet")]) == 0
    assert not (tmp_path / "run").exists()
    assert main(["train", "--config", config, f"trainers.0.dataset_name={tmp_path / 'parquet'}"]) == 0
    capsys.readouterr()
    assert main(["sample", str(tmp_path / "run"), "--prompt", "a=b", "trainers.0.validation_seeds=[1,2]"]) == 0
    folder = tmp_path / "run/samples/001/audio_video/step-2"
    assert capsys.readouterr().out.split() == [str(folder / n) for n in ("sample-00.mp4", "sample-01.mp4", "grid.png")]
    assert json.loads((folder / "titles.json").read_text())["sample-01.mp4"] == "seed 2, guidance 1: a=b"


def test_import_and_help_load_no_torch():
    done = run_python("-X", "importtime", "-m", "h3core", "--help")
    assert "preprocess" in done.stdout
    assert "h3core.cli" in done.stderr
    assert "torch" not in done.stderr


@pytest.mark.parametrize("name", ["trainers", "custom_modules", "configs"])
def test_a_bare_import_names_the_right_one(name):
    assert f"Import this package as h3core.{name}" in run_python("-c", f"import {name}").stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_to_the_whole_job_saves_and_exits(make_config, tmp_path):
    config = make_config({"dataloader_num_workers": 1}, max_train_steps=10**5, gradient_accumulation_steps=4)
    command = [sys.executable, "train.py", "--config", write(tmp_path / "run.yaml", config)]
    metrics = tmp_path / "run" / "metrics.jsonl"
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
        while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 2):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 143
    assert (
        tmp_path / "run/checkpoints" / f"step-{read_metrics(tmp_path / 'run')[-1]['step']}" / "state.json"
    ).is_file()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_within_the_first_step_saves_it(make_config, tmp_path, monkeypatch, number):
    forward, before = AudioVideoTrainer.forward_step, signal.getsignal(number)

    def interrupted(*arguments):
        assert signal.getsignal(number) != before  # or else it would end the tests
        signal.raise_signal(number)
        return forward(*arguments)

    monkeypatch.setattr(AudioVideoTrainer, "forward_step", interrupted)
    assert main(["train", "--config", str(write(tmp_path / "run.yaml", make_config()))]) == 128 + number
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-1"]
    assert signal.getsignal(number) == before


def test_a_wheel_from_a_copy_without_symlinks_trains_with_spawned_workers(make_config, tmp_path):
    source, site, project = (tmp_path / name for name in ("source", "site", "project"))
    source.mkdir()
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for name in ("h3core", "trainers", "custom_modules", "configs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("trainers", "custom_modules", "configs"):  # what git makes of a link on Windows
        (source / "h3core" / name).unlink()
        (source / "h3core" / name).write_text(f"../{name}")
    assert run_python("-S", "-c", "import h3core.configs", cwd=source, env={"PYTHONPATH": ""}).returncode == 0

    built = run_python("-m", "build", "--wheel", "--no-isolation", cwd=source, env={"PYTHONPATH": ""})
    assert built.returncode == 0, built.stderr
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert [path.name for path in site.iterdir() if "dist-info" not in path.name] == ["h3core"]
    assert (site / "h3core/configs/overfit.yaml").is_file()

    (project / "trainers").mkdir(parents=True)
    (project / "trainers" / "__init__.py").write_text(
        "import h3core.trainers\n"
        f"assert h3core.trainers.__file__.startswith({str(site)!r})\n"
        "class Mine(h3core.trainers.VideoOnlyTrainer): pass\n"
    )
    config = make_config({"trainer_name": "trainers:Mine", "dataloader_num_workers": 1})
    done = run_python(
        "-m",
        "h3core",
        "train",
        "--config",
        write(project / "run.yaml", config),
        cwd=project,
        env={"PYTHONPATH": str(site)},
    )
    assert done.returncode == 0, done.stderr
    in_process = train(make_config({"trainer_name": "video_only"}, output_dir=tmp_path / "here"))
    torch.testing.assert_close(
        load_file(tmp_path / "run/pytorch_lora_weights.safetensors"), load_file(in_process.loras["default"])
    )
