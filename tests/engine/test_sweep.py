"""Sweeps, and the page that compares runs."""

import html
import json
import re
import shutil
from urllib.parse import unquote

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from h3core import ConfigError, compare, sweep, train
from h3core.cli import main
from h3core.cli.train import split_values
from h3core.config.text import to_yaml
from h3core.engine.sweep import configs_of

pytestmark = pytest.mark.usefixtures("shared_cache")

SMALL = {"num_frames": 5, "resolution": 32, "guidance_loss_scale": 1, "health_samples": 1}
SMALL |= {"validation_prompts": ["red <b>", "blue"]}
RATES = {"optimizer.learning_rate": [1e-3, 1e-2, 3e-2]}


def rows_of(page):
    """For each prompt on the page, the videos that stand side by side."""
    strips = page.read_text().split('<p class="title">')[1:]
    videos = (re.findall(r'<video src="([^"#]*)', strip) for strip in strips)
    return {
        html.unescape(s.partition("</p>")[0]): list(map(unquote, own)) for s, own in zip(strips, videos, strict=True)
    }


def test_a_sweep_stops_resumes_and_ends_with_the_runs_side_by_side(make_config, tmp_path):
    config, steps = make_config(SMALL, report_to=["tensorboard"]), []

    def stop_once(progress):
        steps.append(progress.step)
        if len(steps) == 3:
            progress.save_and_stop()

    first = sweep(config, RATES, callback=stop_once)
    assert (first.stopped, [run.status for run in first.runs.values()]) == (True, ["completed", "stopped"])
    result = sweep(config, RATES, callback=stop_once)
    assert (steps, result.stopped, result.errors) == ([1, 2] * 3, False, {})
    assert list(result.runs) == ["learning_rate-0.001", "learning_rate-0.01", "learning_rate-0.03"]
    alone = train(config, ["optimizer.learning_rate=0.01", f"output_dir={tmp_path / 'alone'}"])
    swept = result.runs["learning_rate-0.01"]
    torch.testing.assert_close(*(load_file(run.loras["default"]) for run in (alone, swept)), rtol=0, atol=0)

    page = result.page.read_text()
    assert re.findall(r'<tr class="setting">\s*<th>([^<]*)', page) == ["optimizer.learning_rate"]
    assert {chart.count("<polyline") for chart in page.split("<svg")[1:]} == {3}
    assert "<b>," not in page
    row = rows_of(result.page)["seed 0, guidance 1: blue"]
    assert [video.split("/")[0] for video in row[1:]] == list(result.runs)
    assert all(video.endswith("sample-01.mp4") and (result.page.parent / video).is_file() for video in row)

    shutil.copytree(alone.output_dir, result.page.parent, dirs_exist_ok=True)  # as if it had been trained first
    assert "A comparison of 4 runs" in compare([result.page.parent], result.page).read_text()

    events = EventAccumulator(str(alone.output_dir / "logs" / "h3core")).Reload()
    start = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    logged = metadata.parse_session_start_info_plugin_data(start).hparams
    assert (logged["optimizer.learning_rate"].number_value, logged["trainers.0.num_frames"].number_value) == (0.01, 5)


def test_a_run_that_fails_does_not_end_the_sweep_but_its_exit_code(make_config, tmp_path, capsys):
    (file := tmp_path / "run.yaml").write_text(
        to_yaml(make_config(SMALL | {"validation_prompts": []}, max_train_steps=5))
    )
    assert main(["train", "--config", str(file), "--sweep", "optimizer.learning_rate=1e12,1e-4"]) == 1
    said = capsys.readouterr().out
    assert "learning_rate-1000000000000.0: failed" in said
    assert "learning_rate-0.0001: completed at step 5. The best step is 5" in said
    assert "failed at step" in (tmp_path / "run" / "compare.html").read_text()


def test_samples_are_matched_by_prompt_and_seed_also_in_a_run_of_an_earlier_version(make_config, tmp_path):
    other = SMALL | {"trainer_name": "video_only", "validation_prompts": ["blue", "own"], "holdout_fraction": 0.3}
    runs = [
        train(make_config(own, output_dir=tmp_path / name / "run")).output_dir
        for name, own in (("a", SMALL), ("b", other))
    ]
    for file in (runs[1] / "results.json", *runs[1].rglob("samples.json")):
        file.unlink()
    rows = rows_of(page := compare(runs, tmp_path / "page.html"))
    assert next(iter(rows)) == "seed 0, guidance 1: blue"
    assert rows["seed 0, guidance 1: blue"][1:] == [
        "a/run/validation/audio_video/step-2/sample-01.mp4",
        "b/run/validation/video_only/step-2/sample-00.mp4",
    ]
    assert all(words in page.read_text() for words in ("a/run</span>", "trainers.0.holdout_fraction", "no such sample"))
    assert compare(runs, page) == page
    for output, words in ((runs[0] / "report.html", "is not a comparison"), (tmp_path, "must be the name")):
        with pytest.raises(ConfigError, match=words):
            compare(runs, output)
    with pytest.raises(ConfigError, match="is not the folder of a run"):
        compare([runs[0], runs[0] / "loras"], page)


def test_losses_on_different_held_out_clips_come_with_a_warning(make_config, clips, tmp_path):
    held = [shutil.copy(clips / f"{name}.mp4", tmp_path) for name in ("red", "blue")]
    config = make_config(SMALL | {"validation_prompts": [], "default_caption": "x"}, max_train_steps=1)
    result = sweep(config, {"trainers.0.holdout_dataset_name": held})
    assert "differ in the held-out samples" in result.page.read_text()
    assert json.loads((next(iter(result.runs.values())).output_dir / "results.json").read_text())["best_step"] == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"seed": [1]}, "at least two"),
        ({"output_dir": ["a", "b"]}, "cannot be swept"),
        ({"optimizer.learning_rate": ["1e-4", "0.0001"]}, "give the same run"),
        ({"lora.rank": [4, 0]}, "lora.rank"),
        ({"lora.rnak": [4, 8]}, "Did you mean 'rank'"),
        ({"max_train_steps": [4, 8]}, "also set by an override"),
        ({"seed": range(11), "lora.rank": range(1, 11)}, "110 runs"),
    ],
)
def test_a_sweep_is_checked_whole_before_it_starts(make_config, tmp_path, values, words):
    with pytest.raises(ConfigError, match=words):
        sweep(make_config(), values, ["max_train_steps=1"])
    assert not (tmp_path / "run").exists()


@pytest.mark.quick
def test_any_value_gets_a_folder_of_its_own_inside_the_sweeps(make_config, tmp_path):
    words = ["../up", "..\\up", "Zorb", "zorb", "a" * 99, "a" * 100, "猫", "犬"]
    configs = configs_of(make_config(), {"trainers.0.trigger_word": words, "lora.blocks": [[0, 0], [0, 1]]}, ())
    assert len({name.casefold() for name in configs}) == 16
    assert all(re.fullmatch(r"[\w.+-]{1,99}", name) for name in configs)
    assert [config.trainers[0].trigger_word for config in configs.values()][::2] == words
    assert split_values("""[0, 1],{a: 1, b: 2}, "x,y",it's,o'k""") == ["[0, 1]", "{a: 1, b: 2}", '"x,y"', "it's", "o'k"]
