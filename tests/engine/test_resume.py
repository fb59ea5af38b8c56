"""Checkpoints, and running the same command again."""

import json
import re
import shutil
import signal

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from h3core import CheckpointError, ConfigError, load_config, train
from h3core.engine.training import Training
from h3core.weights.shards import Shards
from tests.support import read_metrics

pytestmark = pytest.mark.usefixtures("shared_cache")


def stop_at(step):
    return lambda progress: progress.save_and_stop() if progress.step == step else None


def lasting(folder):
    return [
        {k: v for k, v in line.items() if k not in ("step_time_s", "peak_memory_gib", "peak_reserved_gib")}
        for line in read_metrics(folder)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {
            "optimizer": {"lr_scheduler": "cosine", "lr_warmup_steps": 2},
            "gradient_accumulation_steps": 2,
            "ema_decay": 0.5,
        },
        {"optimizer": {"name": "adafactor"}, "lora": None},
        {"optimizer": {"name": "adamw_8bit"}, "lora": {"rank": 32}},  # large enough for 8-bit state
    ],
    ids=["adamw", "adafactor", "8bit"],
)
def test_three_steps_and_three_more_equal_six(make_config, tmp_path, options):
    trainers = [{"caption_dropout": 0.3}, {"trainer_name": "tests.extensions:FromScratch", "training_step_interval": 2}]
    whole = train(make_config(*trainers, max_train_steps=6, output_dir=tmp_path / "whole", **options))
    assert train(make_config(*trainers, max_train_steps=6, **options), callback=stop_at(3)).status == "stopped"
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 9}\n{"step": 5, "lo')  # as a killed run leaves it
    resumed = train(tmp_path / "run" / "config.yaml")
    saved = [dict(Shards(result.checkpoint, "tensors")) for result in (whole, resumed)]
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    assert any(name.startswith("optimizer/") for name in saved[0])
    assert lasting(whole.output_dir) == lasting(resumed.output_dir)


def test_old_checkpoints_go_but_loras_and_strangers_files_stay(make_config, tmp_path):
    folder = train(make_config(checkpointing_steps=1, checkpoints_total_limit=1)).output_dir
    (folder / "checkpoints" / "step-2" / "notes.txt").write_text("mine")
    result = train(make_config(checkpointing_steps=1, checkpoints_total_limit=1, max_train_steps=3))
    assert sorted(path.name for path in (folder / "loras").iterdir()) == ["step-1", "step-2", "step-3"]
    files = sorted(path.relative_to(folder / "checkpoints").as_posix() for path in folder.glob("checkpoints/*/*"))
    assert files == ["step-2/notes.txt", "step-3/state.json", "step-3/tensors.safetensors"]
    assert all("lora_" in name for name in Shards(result.checkpoint, "tensors"))


@pytest.mark.parametrize("damage", ["cut", "flipped", "state"])
def test_a_damaged_checkpoint_is_passed_over(make_config, caplog, damage):
    result = train(make_config(checkpointing_steps=1))
    expected = {name: weight.clone() for name, weight in load_file(result.loras["default"]).items()}
    file = result.checkpoint / ("state.json" if damage == "state" else "tensors.safetensors")
    data = file.read_bytes()
    flipped = data[:-1] + bytes([data[-1] ^ 1])
    file.write_bytes({"cut": data[:-10], "flipped": flipped, "state": data.replace(b'"step": 2', b'"step": 1')}[damage])
    torch.testing.assert_close(load_file(train(make_config(checkpointing_steps=1)).loras["default"]), expected)
    assert "damaged checkpoint" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        "lora.rank=8",
        "lora.alpha=1",
        "seed=1",
        "optimizer.name=adafactor",
        "optimizer.options={amsgrad: true}",
        "max_train_steps=1",
    ],
)
def test_a_change_that_breaks_the_state_is_refused_by_name(make_config, change):
    folder = train(make_config()).output_dir
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError) as caught:
        train(make_config(), [change])
    assert caught.value.key == change.split("=")[0]
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_full_disk_is_named_and_the_last_checkpoint_stays_good(make_config):
    resource = pytest.importorskip("resource")
    config, limits = make_config(checkpoints_total_limit=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    size = (train(config).checkpoint / "tensors.safetensors").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 100, limits[1]))  # the LoRA files are smaller
    try:
        with pytest.raises(CheckpointError, match="Is the disk full"):
            train(config, ["max_train_steps=3"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    steps = []
    result = train(config, ["max_train_steps=3"], callback=lambda progress: steps.append(progress.step))
    assert steps == [3]
    assert list(result.checkpoint.parent.iterdir()) == [result.checkpoint]


@pytest.mark.parametrize(("minutes", "saved"), [(1e-9, [1, 2, 3]), (60, [3])])
def test_checkpoints_by_the_clock(make_config, minutes, saved):
    result = train(make_config(max_train_steps=3, checkpointing_minutes=minutes, checkpoints_total_limit=None))
    assert sorted(int(path.name[5:]) for path in result.checkpoint.parent.iterdir()) == saved


def test_a_validation_that_a_stop_cut_off_is_made_up(make_config):
    config = make_config({"validation_interval": 2, "health_samples": 1}, max_train_steps=3)
    train(config, callback=stop_at(2))
    for _ in range(2):
        assert [line["step"] for line in read_metrics(train(config).output_dir / "validation")] == [0, 2, 3]


def test_a_newer_format_is_refused(make_config):
    state = train(make_config()).checkpoint / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(CheckpointError, match="newer h3core"):
        train(make_config())


def test_a_folder_with_someone_elses_results_or_a_live_run_is_refused(make_config, tmp_path):
    (tmp_path / "run").mkdir()
    with FileLock(tmp_path / "run" / ".lock"), pytest.raises(ConfigError, match="another run"):
        train(make_config())
    (tmp_path / "run" / "config.yaml").write_text("mine")
    with pytest.raises(ConfigError, match="did not write"):
        train(make_config())
    assert (tmp_path / "run" / "config.yaml").read_text() == "mine"


def test_running_a_finished_run_again_loses_nothing(make_config):
    config = make_config({"trigger_word": "x", "attn_config": {"attention": "frames"}}, ema_decay=0.5)
    folder = train(config).output_dir
    files = [*folder.glob("[!.]*.*"), *folder.glob("attn_configs/*")]

    def contents():  # the report is written again, and says when
        return [re.sub(rb"Written at [^<]*", b"", file.read_bytes()) for file in files]

    before = contents()
    (folder / "lora_comfyui.safetensors").unlink()  # moved to ComfyUI
    assert train(config).status == "completed"
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(ConfigError, match="no checkpoint to resume"):
        train(make_config(seed=1))
    assert contents() == before


def test_an_export_that_was_cut_off_or_removed_is_made_up(make_config, monkeypatch):
    path = train(make_config()).loras["default"]
    earlier = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Training, "export_result", lambda _: signal.default_int_handler(signal.SIGINT, None))
        train(make_config(max_train_steps=3))
    assert path.read_bytes() == earlier
    for _ in range(2):
        train(make_config(max_train_steps=3))
        assert path.read_bytes() == (path.parent / "loras" / "step-3" / path.name).read_bytes() != earlier
        path.unlink()


def test_a_moved_project_resumes_but_another_dataset_does_not(make_config, clips, tmp_path):
    def config(project, data="clips"):
        return make_config({"dataset_name": tmp_path / project / data}, output_dir=tmp_path / project / "run")

    shutil.copytree(clips, tmp_path / "here" / "clips")
    train(config("here"), callback=stop_at(1))
    (tmp_path / "here").rename(tmp_path / "there")
    shutil.copytree(clips, tmp_path / "there" / "others")
    with pytest.raises(ConfigError, match="dataset_name"):
        train(config("there", "others"))
    assert lasting(train(config("there")).output_dir) == lasting(train(make_config()).output_dir)


def test_a_held_out_set_that_has_shifted_is_named(make_config, clips, tmp_path, caplog):
    shutil.copytree(clips, tmp_path / "clips")
    config = make_config({"dataset_name": tmp_path / "clips", "holdout_fraction": 0.3}, max_train_steps=3)
    for step in (1, 2):
        state = json.loads((train(config, callback=stop_at(step)).checkpoint / "state.json").read_text())
    assert "now holds out" not in caplog.text
    (tmp_path / "clips" / state["held_out"]["audio_video"][0]).unlink()
    train(config)
    assert "now holds out" in caplog.text


def test_in_the_written_config_a_trainers_seed_still_follows_the_runs(make_config):
    written = train(make_config({}, {"seed": 77}, seed=3)).output_dir / "config.yaml"
    assert [trainer.seed for trainer in load_config(written).trainers] == [3, 77]
    assert [trainer.seed for trainer in load_config(written, ["seed=5"]).trainers] == [5, 77]
