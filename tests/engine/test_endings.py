"""However a run ends, it saves first, and its files say truly what has happened."""

import json
import logging
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from h3core import CheckpointError, ConfigError, DataError, TrainingError, export, train
from h3core.cli import main
from h3core.config.text import to_yaml
from h3core.data.cache.leases import live_leases
from h3core.data.cache.store import Cache
from h3core.engine.optim.optimization import Optimization
from h3core.trainers import AudioVideoTrainer
from tests.support import draw_clip, read_metrics

SMALL = {"num_frames": 5, "resolution": 32, "guidance_loss_scale": 1}
WATCHED = {"health_samples": 1, "validation_interval": 1}


@pytest.fixture
def config(make_config, shared_cache):
    return lambda *trainers, **run: make_config(*(SMALL | own for own in trainers or [{}]), **run)


def raising(error, step):
    def callback(progress):
        if progress.step == step:
            raise error

    return callback


def results_in(folder):
    return json.loads(Path(folder, "results.json").read_text())


def checkpoints_in(folder):
    return sorted(path.name for path in Path(folder).glob("checkpoints/*"))


def assert_same_lora(*results):
    torch.testing.assert_close(*(load_file(result.loras["default"]) for result in results), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("error", "status"),
    [(RuntimeError("mine"), "failed"), (KeyboardInterrupt(), "stopped"), (SystemExit(3), "stopped")],
)
def test_a_callback_that_raises_loses_no_step(config, tmp_path, error, status):
    with pytest.raises(type(error)):
        train(config(max_train_steps=4), callback=raising(error, 2))
    results = results_in(tmp_path / "run")
    assert (results["status"], results["step"], results["files"]["checkpoint"]) == (status, 2, "checkpoints/step-2")
    assert results["error"] == ("RuntimeError: mine" if status == "failed" else None)
    assert type(error).__name__ in (tmp_path / "run" / "train.log").read_text()
    steps = []
    resumed = train(config(max_train_steps=4), callback=lambda progress: steps.append(progress.step))
    assert (steps, checkpoints_in(resumed.output_dir)) == ([3, 4], ["step-4"])
    assert_same_lora(resumed, train(config(max_train_steps=4, output_dir=tmp_path / "calm")))


def test_a_step_that_fails_in_its_second_trainer_is_done_again_whole(config, tmp_path, monkeypatch):
    both, forward_step = config({}, {"seed": 5}, max_train_steps=4), AudioVideoTrainer.forward_step

    def failing(self, *arguments):
        if (self.index, self.global_step) == (1, 3):
            raise torch.OutOfMemoryError("simulated")
        return forward_step(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="simulated"):  # noqa: PT012
        patch.setattr(AudioVideoTrainer, "forward_step", failing)
        train(both)
    assert checkpoints_in(tmp_path / "run") == ["step-2"]
    assert_same_lora(train(both), train(both | {"output_dir": tmp_path / "calm"}))


def test_a_hook_that_fails_after_the_update_loses_no_step(config, tmp_path, monkeypatch):
    monkeypatch.setattr(AudioVideoTrainer, "after_optimizer_step", lambda _, step: 1 / (step - 2))
    with pytest.raises(ZeroDivisionError):
        train(config(max_train_steps=3))
    assert checkpoints_in(tmp_path / "run") == ["step-2"]


def test_weights_that_are_half_updated_are_not_saved(config, tmp_path, monkeypatch):
    def torn(self, step, position):
        update(self, step, position)
        if step == 2:
            raise KeyboardInterrupt

    update = Optimization.step
    monkeypatch.setattr(Optimization, "step", torn)
    with pytest.raises(KeyboardInterrupt):
        train(config(max_train_steps=3))
    assert checkpoints_in(tmp_path / "run") == []


def test_a_cache_that_vanishes_costs_no_finished_step(config, tmp_path):
    own = config(max_train_steps=4, cache_dir=tmp_path / "cache")
    with pytest.raises(TrainingError, match="cannot be read"):
        train(own, callback=lambda progress: progress.step == 2 and shutil.rmtree(tmp_path / "cache"))
    assert checkpoints_in(tmp_path / "run") == ["step-2"]
    assert [line["step"] for line in read_metrics(train(own).output_dir)] == [1, 2, 3, 4]


def test_other_settings_go_on_from_the_last_regular_checkpoint_and_not_from_the_failure(config, tmp_path, caplog):
    own, steps = config(max_train_steps=5, checkpointing_steps=2, checkpoints_total_limit=1), []
    with pytest.raises(RuntimeError):
        train(own, callback=raising(RuntimeError(), 3))
    assert checkpoints_in(tmp_path / "run") == ["step-2", "step-3"]
    train(own, ["optimizer.learning_rate=1e-5"], callback=lambda progress: steps.append(progress.step))
    assert steps == [3, 4, 5]
    assert "is set aside, because optimizer.learning_rate was" in caplog.text
    assert (tmp_path / "run" / "earlier-checkpoints-1" / "step-3" / "state.json").is_file()


def test_a_change_that_answers_a_lack_of_memory_keeps_the_rescued_steps(config):
    own, steps = config({"train_batch_size": 2}, max_train_steps=4), []
    with pytest.raises(RuntimeError):
        train(own, callback=raising(torch.OutOfMemoryError(), 3))
    train(own, ["trainers.0.train_batch_size=1"], callback=lambda progress: steps.append(progress.step))
    assert steps == [4]


def test_a_finished_run_names_the_changes_to_its_output_that_come_too_late(config, caplog):
    train(config())
    assert train(config(), ["comfyui_dtype=bf16", "checkpoints_total_limit=9"]).status == "completed"
    assert "these changes have no effect: comfyui_dtype." in caplog.text


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs SIGHUP")
def test_a_closed_terminal_saves_but_not_under_nohup(config, tmp_path, monkeypatch):
    monkeypatch.setattr(AudioVideoTrainer, "after_optimizer_step", lambda *_: os.kill(os.getpid(), signal.SIGHUP))
    (file := tmp_path / "run.yaml").write_text(to_yaml(config(max_train_steps=3)))
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert main(["train", "--config", str(file)]) == 128 + signal.SIGHUP
        assert checkpoints_in(tmp_path / "run") == ["step-1"]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert main(["train", "--config", str(file)]) == 0
    finally:
        signal.signal(signal.SIGHUP, before)


def test_removal_from_the_cache_spares_a_live_run_until_it_ends(config, tmp_path, capsys):
    draw_clip(tmp_path / "other" / "a.mp4", "other", colour="yellow")
    cache = {"cache_dir": tmp_path / "cache"}
    (other := tmp_path / "other.yaml").write_text(to_yaml(config({"dataset_name": tmp_path / "other"}, **cache)))
    removal = ["cache", "--keep", str(other), "--delete"]
    assert train(config(max_train_steps=3, **cache), callback=lambda _: main(removal)).status == "completed"
    assert f"The run in {tmp_path / 'run'} is using" in capsys.readouterr().out
    (tmp_path / "cache/v1/locks/lease-dead.json").write_text('{"user": "killed", "entries": ["video"]}')
    assert main(removal) == 0
    assert list((tmp_path / "cache").rglob("video/*/*.parquet")) == live_leases(Cache(cache["cache_dir"])) == []


@pytest.mark.parametrize("change", ["optimizer.learning_rate=0.01", "trainers.0.caption_dropout=0.5", "ema_decay=0.9"])
def test_a_finished_run_refuses_a_change_by_name(config, change):
    folder = train(config()).output_dir
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match=rf"has finished.*\n  {change.partition('=')[0]} was"):
        train(config(), [change])
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert train(config(), [change, "max_train_steps=3"]).step == 3


def test_a_run_with_no_step_left_refuses_new_data_but_may_be_ended_early(config, clips, tmp_path):
    own = config({"dataset_name": shutil.copytree(clips, tmp_path / "data")}, max_train_steps=9)
    stopped = train(own, callback=lambda progress: progress.save_and_stop())
    branch = ["max_train_steps=1", f"resume_from_checkpoint={stopped.checkpoint}", f"output_dir={tmp_path / 'branch'}"]
    with pytest.raises(ConfigError, match="learning_rate was"):
        train(own, [*branch, "optimizer.learning_rate=0.1"])
    assert train(own, ["max_train_steps=1", "trainers.0.validation_interval=5"]).status == "completed"
    (tmp_path / "data" / "red.txt").write_text("changed")
    with pytest.raises(ConfigError, match=r"re-captioned: red\.mp4"):
        train(own, ["max_train_steps=1"])


def test_the_report_and_export_know_nothing_of_an_abandoned_attempt(config, tmp_path):
    first = config(WATCHED | {"validation_prompts": ["red OLD"], "name": "old"}, max_train_steps=5)
    with pytest.raises(RuntimeError):
        train(first, callback=raising(RuntimeError(), 4))
    folder = train(config(WATCHED | {"validation_prompts": ["red new"]}, lora={"rank": 2})).output_dir
    page = (folder / "report.html").read_text()
    assert (sorted(set(re.findall(r"step-(\d+)/", page))), "OLD" in page) == (["0", "1", "2"], False)
    assert (folder / "earlier-validation-1" / "old" / "step-3" / "sample-00.mp4").is_file()
    with pytest.raises(CheckpointError, match=r"Choose a step from: 1, 2\."):
        export(folder, 3)


def test_after_the_held_out_clips_change_the_curve_is_cut_and_only_later_steps_count(config, clips, tmp_path):
    draw_clip(tmp_path / "held" / "a.mp4", "red", colour="white")
    own = config(WATCHED | {"holdout_dataset_name": tmp_path / "held"})
    folder = train(own).output_dir
    assert "changed" not in results_in(train(own, ["max_train_steps=3"]).output_dir)["best_step_reason"]
    draw_clip(tmp_path / "held" / "a.mp4", "red", colour="cyan")
    assert train(own, ["max_train_steps=4"]).best_step == 4
    assert "the held-out samples changed after step 3" in results_in(folder)["best_step_reason"]
    chart = (folder / "report.html").read_text().partition("<b>audio_video/held_out_video_loss")[2].partition("</g>")[0]
    assert [len(points.split()) for points in re.findall(r'points="([^"]*)"', chart)] == [4, 1]


def test_a_run_whose_steps_are_all_ruined_says_so_everywhere(config, tmp_path, capsys):
    (file := tmp_path / "run.yaml").write_text(
        to_yaml(
            config(
                WATCHED | {"resolution": 64, "num_frames": 22},
                optimizer={"learning_rate": 3},
                pretrained_model_name_or_path="mini",
            )
        )
    )
    assert main(["train", "--config", str(file)]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("No step is usable.")
    results = results_in(tmp_path / "run")
    assert results["best_step"] is train(file).best_step is None
    assert "lower optimizer.learning_rate" in results["warnings"][0]
    assert "No step is usable" in (tmp_path / "run" / "report.html").read_text()
    with pytest.raises(CheckpointError, match="No step is usable"):
        export(file, "best")


def test_the_results_name_files_that_exist_and_the_log_has_what_the_console_lacks(config, caplog):
    logger = logging.getLogger("h3core")
    with caplog.at_level(logging.WARNING, "h3core"):
        before = list(logger.handlers), logger.level, logger.propagate
        caplog.handler.setLevel(0)
        result = train(config(WATCHED))
        assert (logger.handlers, logger.level, logger.propagate) == before
    assert {record.levelname for record in caplog.records} == {"WARNING"}
    log, results = (result.output_dir / "train.log").read_text(), results_in(result.output_dir)
    assert all(words in log for words in ("Device: ", "Step 2: loss ", "warning: At step", "The best step is"))
    assert (results["status"], results["best_step"]) == ("completed", result.best_step)
    assert result.best_step in (1, 2)
    paths = re.findall(r'": "([^"]*)"', json.dumps(results["files"]))
    assert len(paths) > 10
    assert [path for path in paths if not (result.output_dir / path).exists()] == []


def test_a_failure_before_the_first_step_is_recorded_and_blocks_nothing(config, tmp_path, monkeypatch):
    def fail(_):
        raise DataError("the encoder broke")

    with monkeypatch.context() as patch, pytest.raises(DataError):  # noqa: PT012
        patch.setattr("h3core.engine.run.encode_data", fail)
        train(config())
    assert [results_in(tmp_path / "run")[key] for key in ("status", "error")] == ["failed", "the encoder broke"]
    assert results_in(train(config()).output_dir)["status"] == "completed"


def test_somebody_elses_results_file_stays(config, tmp_path, caplog):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "results.json").write_text('{"mine": 1}')
    assert results_in(train(config()).output_dir) == {"mine": 1}
    assert caplog.text.count("results.json cannot be written") == 1
