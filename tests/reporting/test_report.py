"""report.html in a real browser, and the files that it links."""

import json
import os
import shutil
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from h3core import ConfigError, TrainingError, train
from h3core.evaluation.best_step import BestStep
from h3core.evaluation.likeness import FrameEmbedder, Likeness
from h3core.mini import world
from h3core.reporting import report
from h3core.reporting.samples import read_samples
from h3core.weights.remote import cached_snapshot
from tests.support import draw_clip, read_metrics

pytestmark = pytest.mark.usefixtures("shared_cache")

PROMPT = '<img src=x onerror="document.title=1"> {{ 7 * 7 }}'
VALIDATED = {"validation_prompts": [PROMPT], "validation_interval": 1, "num_frames": 5}
VALIDATED |= {"health_samples": 1, "health_prompts": ["circle"]}
DINO = "facebook/dinov2-small"
needs_dino = pytest.mark.skipif(not cached_snapshot(DINO, None), reason=f"needs {DINO}, which .ci/run downloads")


@pytest.fixture
def page():
    browser = shutil.which("chromium")
    if not browser:
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser).new_page()


def linked_files(page):
    links = page.eval_on_selector_all("a[href], video", "all => all.flatMap(e => [e.href, e.src, e.poster])")
    return [Path(url2pathname(urlparse(link).path)) for link in links if link]


def test_a_runs_report_answers_in_order_and_its_players_and_links_work(make_config, tmp_path, page):
    folder, live = tmp_path / "my <run> #1 é", []
    config = make_config(VALIDATED, output_dir=folder, max_train_steps=3, optimizer={"learning_rate": 0.05})
    train(config, callback=lambda _: live.append((folder / "report.html").read_text()))
    assert all('http-equiv="refresh"' in text for text in live)
    assert "step 2 of 3, with about 1 min left" in live[-1]

    page.goto((folder / "report.html").as_uri())
    assert page.title() == folder.name
    assert page.locator("meta[http-equiv], script, img").count() == 0
    assert PROMPT in page.inner_text("body")
    assert "Finished: step 3 of 3" in page.inner_text("#progress")
    parts = ("#progress", ".warning", "#best", "video", "svg")
    tops = [page.locator(part).first.bounding_box()["y"] for part in parts]
    assert tops == sorted(tops)
    page.set_viewport_size({"width": 1366, "height": 700})
    first, last = (video.bounding_box() for video in (page.locator("video").first, page.locator("video").last))
    assert first["y"] + first["height"] < 700
    assert last["x"] + last["width"] > 1300
    assert "optimizer.learning_rate\n0.05" in page.inner_text("#settings")
    assert page.locator("#best a").first.inner_text().startswith(f"{folder.name}-step-")
    assert page.locator("video[poster]").count() == 4
    assert [path for path in linked_files(page) if not path.exists()] == []
    assert min(page.eval_on_selector_all("svg", "all => all.map(e => e.querySelectorAll('.tick').length)")) >= 4
    page.locator("video").first.evaluate("video => { video.muted = true; return video.play() }")
    page.wait_for_function("document.querySelector('video').played.length > 0")


def test_a_live_page_of_a_thousand_validations_stays_light_and_reloads(tmp_path, page, monkeypatch):
    clip, lines = draw_clip(tmp_path / "clip.mp4", None, num_frames=5), []
    for step in range(1000):
        (folder := tmp_path / "validation" / "a" / f"step-{step}").mkdir(parents=True)
        os.link(clip, folder / "sample-00.mp4")  # without a poster, as the release wrote them
        (folder / "titles.json").write_text('{"sample-00.mp4": "red"}')
        lines.append(json.dumps({"step": step, "a/prompt_leak": step / 1000}))
    (tmp_path / "validation" / "metrics.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr(report, "REFRESH_SECONDS", 1)
    running = {"step": 999, "last_step": 2000, "best": BestStep(123, "")}
    report.write_report(tmp_path, report.Status(state="training", **running))
    page.goto((tmp_path / "report.html").as_uri())
    report.write_report(tmp_path, report.Status(state="stopped", **running))
    page.get_by_text("Stopped:").wait_for()
    page.wait_for_function("[...document.querySelectorAll('video')].every(video => video.readyState >= 2)")
    assert page.locator("video").count() == report.MOST_SHOWN_STEPS + 1
    assert "step 123, the best" in page.inner_text(".strip")
    assert page.locator("#steps a").count() == 1000
    assert (tmp_path / "report.html").stat().st_size < 300_000


@pytest.mark.parametrize("changes", [[], ["optimizer.learning_rate=0.01"]], ids=["same", "changed"])
def test_validated_steps_have_loras_which_do_not_block_a_restart(make_config, changes):
    def crash(progress):
        if progress.step == 2:
            raise TrainingError("crash")

    config = make_config(VALIDATED | {"validation_prompts": []}, max_train_steps=3, comfyui_dtype="bf16")
    folder = Path(config["output_dir"])
    with pytest.raises(TrainingError):
        train(config, callback=crash)
    assert "Failed:" in (folder / "report.html").read_text()
    train(config, changes)
    assert (folder / "earlier-loras-1" / "step-1").is_dir() == bool(changes)
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-3"]
    for step in (1, 2, 3):
        whole = load_file(folder / f"loras/step-{step}/lora_comfyui.safetensors")
        named = load_file(folder / f"loras/step-{step}/run-step-00000{step}.safetensors")
        assert {weight.dtype for weight in whole.values()} == {torch.float32}
        torch.testing.assert_close(named, {name: weight.bfloat16() for name, weight in whole.items()}, rtol=0, atol=0)


@needs_dino
def test_likeness_is_highest_for_the_same_subject_elsewhere():
    def frames(colour, shape, phase):
        return world.draw_frames(world.Scene(colour, shape, "sideways", "low", phase=phase), 1)

    likeness = Likeness(FrameEmbedder(DINO), lambda: [frames("magenta", "ring", phase) for phase in (2, 11)])
    looks = [("magenta", "ring"), ("magenta", "circle"), ("red", "ring")]
    same, *others = (likeness([frames(*look, 7)]) for look in looks)
    assert same > max(others)


@needs_dino
def test_likeness_scores_the_samples_of_the_concept(make_config, monkeypatch):
    scored, score = [], Likeness.__call__

    def counting(self, clips):
        scored.append(len(clips := list(clips)))
        return score(self, clips)

    monkeypatch.setattr(Likeness, "__call__", counting)
    trainer = {"validation_prompts": ["red", "a zorb", "zorb"], "trigger_word": "zorb", "num_frames": 1}
    folder = train(make_config(trainer | {"likeness_model": DINO}, max_train_steps=1)).output_dir
    assert scored == [2, 2]
    assert all(0 < line["audio_video/likeness"] < 1 for line in read_metrics(folder / "validation"))
    assert "whose likeness" in (folder / "report.html").read_text()


@needs_dino
def test_each_subject_is_sampled_and_scored_on_its_own(make_config, tmp_path):
    for word, colour in (("anna", "red"), ("bert", "blue")):
        (tmp_path / "people" / word).mkdir(parents=True)
        Image.new("RGB", (64, 64), colour).save(tmp_path / "people" / word / "a.png")
    subjects = [{"word": "anna", "class_word": "a woman"}, "bert"]
    trainer = {"dataset_name": str(tmp_path / "people"), "subjects": subjects, "default_caption": "[trigger] sits"}
    trainer |= {"preservation_class_word": "a person", "preservation_latents": "own", "num_frames": 1}
    trainer |= {"validation_prompts": ["a [trigger] ring"], "likeness_model": DINO}
    folder = train(make_config(trainer, max_train_steps=1)).output_dir
    samples = read_samples(folder / "validation" / "audio_video" / "step-1")
    assert [sample.record["prompt"] for sample in samples] == ["a anna ring", "a bert ring"]
    line = read_metrics(folder / "validation")[-1]
    anna, bert = (line[f"audio_video/likeness_{word}"] for word in ("anna", "bert"))
    assert anna != bert
    assert line["audio_video/likeness"] == pytest.approx((anna + bert) / 2)


@pytest.mark.parametrize(("prompts", "words"), [([], "has no effect"), (["red"], "no model.safetensors")])
def test_a_likeness_model_that_cannot_work_is_refused_at_the_start(make_config, tmp_path, prompts, words):
    with pytest.raises(ConfigError, match=rf"trainers\.0\.likeness_model: .*{words}"):
        train(make_config({"likeness_model": tmp_path, "validation_prompts": prompts}))
