"""Planning for time: the estimates against published steps, and a plan for each size of sample."""

import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from h3core import ConfigError, load_config, sample, train
from h3core.cli import main
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.custom_modules.tuning import tune
from h3core.device import GIB
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.costs.tracing import Cost, StepCosts
from h3core.engine.planning.jobs import plan_from_config, plan_from_samples
from h3core.engine.planning.time.cards import Rates, card_named
from h3core.engine.planning.time.step import call_seconds
from h3core.engine.stages import tuning
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import encode_data, scan_data
from h3core.trainers import AudioVideoTrainer, GuidanceLoss
from tests.support import assemble, draw_clip, read_metrics

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.mark.parametrize(
    ("arguments", "published"),
    [
        ("h100 --resolution 384x672", 5.06),
        ("h100 --resolution 768x1344", 39.78),
        ("rtx4090 --resolution 480x832 memory.quantize=int8_convrot", 35),
    ],
)
def test_the_estimate_holds_the_published_step(capsys, arguments, published):
    assert main(["plan", "--json", "--gpu", *arguments.split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    low, high = plan["step_seconds"]
    assert low <= published <= high <= 2 * low
    assert plan["time_source"] == "estimate"
    assert plan["device_gib"] < {"h100": 73, "rtx4090": 22}[arguments.split()[0]]


def test_cards_go_by_their_usual_spellings():
    assert card_named("RTX 4090") is card_named("4090") is card_named("rtx4090")
    with pytest.raises(ConfigError, match=r"--gpu.*h100"):
        card_named("gtx1080")


def test_a_still_waits_for_the_bus_and_a_long_clip_does_not():
    def slowdown(flops, pageable=0.0):
        costs = StepCosts(Cost(), Cost(), [{"inputs": Cost(flops=flops)}])
        plans = ([BlockPlan("inputs", stream=stream)] for stream in (True, False))
        streamed, resident = (call_seconds(costs, each, [100], Rates(1, 1, 10), pageable) for each in plans)
        return streamed / resident

    assert slowdown(2) == pytest.approx(10, rel=0.02)  # 200 bytes at 10 a second
    assert slowdown(2000) == pytest.approx(1, rel=0.02)


def test_a_run_has_its_hours_and_is_warned_of_long_validations(make_config):
    def time(interval):
        trainer = {"validation_prompts": ["a", "b"], "validation_interval": interval, "health_samples": 2}
        config = load_config(make_config(trainer, max_train_steps=1000))
        return plan_from_config(make_blueprint(config, speed=card_named("a100").speed()), gpu=Budgets(GIB, GIB)).time

    rare, frequent = time(500), time(5)
    assert rare.to_dict()["training_hours"] == pytest.approx([1000 * seconds / 3600 for seconds in rare.step_seconds])
    assert frequent.hours[0].validation == pytest.approx(rare.hours[0].validation * 201 / 3)
    assert all(word in str(rare) for word in ("estimate", "hours in all", "validation", "encoding"))
    assert rare.warning() is None
    assert replace(frequent, hours=[hours._replace(encoding=0) for hours in frequent.hours]).warning()


class NotesPlans(AudioVideoTrainer):
    kept = {}

    def step_needs(self):
        return super().step_needs()

    def forward_step(self, batch, shared_modules):
        self.kept[batch.file] = {plan.keep for plan in self.transformer.block_plans}
        return super().forward_step(batch, shared_modules)


def test_a_still_is_not_recomputed_like_the_longest_clip(make_config, tmp_path):
    draw_clip(tmp_path / "data" / "clip.mp4")
    Image.new("RGB", (64, 64), "red").save(tmp_path / "data" / "still.png")
    trainer = {"trainer_name": "tests.engine.test_time:NotesPlans", "dataset_name": tmp_path / "data"}
    config = make_config(trainer | {"default_caption": "red", "resolution": 128})
    lean = plan_from_samples(encode_data(scan_data(make_blueprint(load_config(config)))))
    sized = train(config, ["memory.keep=auto", f"memory.budget_gib={lean.device_bytes / GIB * 1.0001}"])
    assert NotesPlans.kept["still.png"] == {"all"} != NotesPlans.kept["clip.mp4"]
    uniform = train(config, [f"output_dir={tmp_path / 'uniform'}"])
    torch.testing.assert_close(load_file(sized.loras["default"]), load_file(uniform.loras["default"]))


def test_the_guidance_pass_on_a_share_of_the_samples_keeps_the_expected_gradient(make_config):
    (trainer,) = assemble(make_config({"num_frames": 5})).trainers
    noised = trainer.add_noise(trainer.load_dataset()[0])
    blank, prediction = trainer.consult(noised, blank=True), trainer.consult(noised)[0].requires_grad_()

    def gradient(share, seed):
        drawn = noised._replace(sample=replace(noised.sample, seed=seed))
        video = GuidanceLoss(4, share=share)(drawn, lambda *_, wanted, **__: blank if wanted else None).video
        return video.blank is not None, torch.autograd.grad(video.error(prediction), prediction)[0]

    draws = [gradient(0.25, seed) for seed in range(400)]
    assert 80 < sum(passed for passed, _ in draws) < 120
    torch.testing.assert_close(0.25 * dict(draws)[True] + 0.75 * dict(draws)[False], gradient(1, 0)[1])
    assert not torch.allclose(dict(draws)[False], gradient(1, 0)[1])


def test_a_measured_run_states_its_time_keeps_its_choices_and_survives_a_failed_timing(
    make_config, monkeypatch, tmp_path, caplog
):
    """The CPU stands in for the card."""
    timed = []

    def tune_briefly(job):
        timed.append(job)
        return replace(record := tune(job, seconds=0), chosen=record.trials[-1].setting)

    monkeypatch.setattr(tuning, "is_measured", lambda _: True)
    monkeypatch.setattr(tuning, "tune", tune_briefly)
    monkeypatch.setattr(tuning, "measure_bandwidth", lambda *_: 1e9)
    memory = {"quantize": "int8_convrot", "int8_products": "auto"}
    config = make_config({"num_frames": 5, "resolution": 32}, memory=memory, cache_dir=tmp_path / "cache")
    with caplog.at_level(logging.INFO, "h3core"):
        train(config, callback=lambda progress: progress.save_and_stop())
        train(config, [f"output_dir={tmp_path / 'other'}"])  # from the cache
        shutil.rmtree(tmp_path / "cache" / "v1" / "tuning")
        train(config, ["max_train_steps=3"])  # from the run's folder
    assert len(timed) == 1
    assert caplog.text.count("(chosen)") == caplog.text.count("int8 products: all") == 3
    assert caplog.text.count("from one block measured") == 3

    monkeypatch.setattr(tuning, "tune", lambda _: 1 / 0)
    assert train(config, [f"output_dir={tmp_path / 'untimed'}"]).status == "completed"
    assert "could not be timed" in caplog.text


def test_routing_applies_in_training_only(make_config, tmp_path):
    def run(name, **attn_config):
        trainer = {"attn_config": attn_config, "validation_prompts": ["red"], "health_samples": 1}
        return train(make_config(trainer, output_dir=tmp_path / name, max_train_steps=1)).output_dir

    dense, routed = run("dense"), run("routed", routing={"type": "random", "share": 0.5, "blocks": [0, 1]})
    assert read_metrics(dense)[0]["loss"] != read_metrics(routed)[0]["loss"]
    assert read_metrics(dense / "validation")[0] == read_metrics(routed / "validation")[0]
    assert sample(routed)[0].read_bytes() == (routed / "validation/audio_video/step-1/sample-00.mp4").read_bytes()


def test_routing_spares_conditions_and_leaves_a_loss_mask_in_its_place(make_config, tmp_path):
    draw_clip(tmp_path / "data" / "clip.mp4")
    mask = Image.new("L", (64, 64))
    mask.paste(255, (0, 0, 32, 64))
    mask.save(tmp_path / "data" / "clip-mask.png")
    options = {"dataset_name": tmp_path / "data", "task": "fl2va", "keyframes": {"both": 1}, "mask_suffix": "-mask"}
    options |= {"guidance_loss_scale": 1, "attn_config": {"routing": {"share": 0.5, "blocks": [0, 0]}}}
    (trainer,) = assemble(make_config(options)).trainers
    noised, rows = trainer.add_noise(trainer.load_dataset()[0]), []
    for block in trainer.transformer.transformer_blocks:
        block.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    with trainer.transformer.activate(trainer.active_in["training"]):
        video, audio = trainer.predict(noised)
    assert rows[1] == trainer.pack(noised)["layout"].num_rows == rows[0] + 7 * 4 // 2
    (gradient,) = torch.autograd.grad(trainer.compute_loss(noised, video, audio), video)
    assert gradient[0].any(dim=1).tolist() == [True, False] * 14  # the left half of 7 frames of 2 x 2 rows
