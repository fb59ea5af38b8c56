"""What a run says before it downloads or encodes anything, and what it advises when nothing fits."""

import json
import logging
import re
import shutil
from dataclasses import replace

import pytest
import torch

from benchmarks import machines
from h3core import ConfigError, load_config, train
from h3core.cli import main
from h3core.device import GIB
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.jobs import plan_from_config
from h3core.engine.stages.blueprint import make_blueprint
from h3core.trainers import health
from tests.support import assemble, record_calls

pytestmark = pytest.mark.usefixtures("shared_cache")


def encoded_files(cache):
    return list(cache.rglob("*.parquet"))


def test_a_run_names_its_device_plans_and_states_its_disk_before_it_encodes(make_config, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "h3core"):
        folder = train(make_config({"num_frames": 5}, memory={}, cache_dir=tmp_path / "cache")).output_dir
    said = [record.message for record in caplog.records if record.name.endswith("preflight")]
    assert [line.split()[0] for line in said] == ["Device:", "By", "Nothing", "By"]
    stored = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
    assert float(re.search(r"Disk: (\S+) GiB", said[2])[1]) * GIB == pytest.approx(stored, rel=0.35)


def test_a_run_that_cannot_fit_encodes_nothing_but_smaller_clips_than_configured_may(make_config, tmp_path):
    config = make_config({"num_frames": 243, "resolution": 128}, cache_dir=tmp_path / "cache")
    with pytest.raises(ConfigError, match=r"(?s)Nothing fits.*It fits with memory\.budget_gib"):
        train(config, ["memory.budget_gib=0.001"])
    assert not encoded_files(tmp_path / "cache")
    configured = plan_from_config(make_blueprint(load_config(config))).device_bytes / GIB
    assert train(config, [f"memory.budget_gib={configured / 2}"]).status == "completed"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_released_size_without_a_gpu_is_said_loudly(make_config, checkpoint, tmp_path, caplog, monkeypatch):
    shutil.copytree(checkpoint, tmp_path / "large", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "large/transformer/config.json").write_text(json.dumps({"text_dim": 40}))
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr("h3core.engine.planning.jobs.advise", lambda *_: ())
    config = make_config({"num_frames": 5}, pretrained_model_name_or_path=tmp_path / "large")
    with pytest.raises(ConfigError, match=r"(?s)Nothing fits.*built without CUDA"):
        train(config, ["memory.budget_gib=20"])
    assert "NO USABLE GPU" in caplog.text


def test_all_advice_applies_and_fits_when_followed(make_config):
    config = make_config({"num_frames": 124, "resolution": 256}, memory={"keep": "all"})

    def plan(*overrides, **options):
        return plan_from_config(make_blueprint(load_config(config, overrides)), **options)

    budget = f"memory.budget_gib={0.7 * plan().device_bytes / GIB}"
    follow = {
        r"memory\.budget_gib: ([\d.]+)\.": "memory.budget_gib={}",
        r"memory\.keep set to (auto)\.": "memory.keep={}",
        r"attn_config\.mlp: (chunked)": "trainers.0.attn_config.mlp={}",
        r"num_frames of (\d+)": "trainers.0.num_frames={}",
        r"resolution of (\[.*\])": "trainers.0.resolution={}",
    }
    advice = plan(budget).advice
    assert len(advice) >= 4
    for line in advice:
        (override,) = [text.format(found[1]) for pattern, text in follow.items() if (found := re.search(pattern, line))]
        assert plan(budget, override, advice=False).fits, line


def test_only_pinned_bytes_count_against_the_pinning_limit(make_config):
    memory = {"keep": "inputs", "stream_blocks": True}
    plan = plan_from_config(make_blueprint(load_config(make_config(memory=memory))), gpu=Budgets(GIB, GIB, 1000))
    assert plan.fits
    assert plan.host_bytes > plan.pinned_bytes == 1000
    assert "can be pinned" in str(plan)


@pytest.mark.parametrize("job", machines.JOBS, ids=lambda job: job.recipe)
def test_the_recipes_fit_the_pcs_that_people_have(job, tmp_path):
    ((_, plan),) = machines.plans(replace(job, systems=job.systems[-1:]), tmp_path)  # the one with the least RAM left
    assert plan.fits
    assert plan.time.validation_share < 0.1


def test_plan_states_the_released_models_download(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert main(["plan", "--json", "--budget-gib", "80", "--frames", "1", "trainers.0.attn_config.mlp=plain"]) == 0
    assert 110 < json.loads(capsys.readouterr().out)["download_gib"] < 140


def test_a_fresh_lora_is_not_measured_twice_and_every_pass_moves_a_bar(make_config, monkeypatch):
    bars, progress = [], health.progress

    def visible(title, total, **_):
        bars.append(progress(title, total))
        return bars[-1]

    monkeypatch.setattr(health, "progress", visible)
    trainer = {"health_samples": 1, "validation_prompts": ["red"], "validation_guidance_scales": [1, 2]}
    assembly = assemble(make_config(trainer | {"num_frames": 5}))
    calls, (trainer,) = record_calls(assembly.transformer), assembly.trainers
    (runner,) = assembly.blueprint.runners
    runner.open_data(0, 0)
    trainer.do_validation(0)
    assert [(bar.n, bar.total) for bar in bars] == [(6, 6), (6, 6)]
    assert len(calls) == 12

    del runner.health
    with torch.no_grad():
        for weight in assembly.trained_weights().values():
            weight.add_(0.1)
    with assembly.transformer.activate(trainer.active_in["validation"]):
        assert trainer.evaluate()["audio_drift"] > 0
