"""The guidance loss, priors, noise levels, the EMA and the health report, against the stock transformer."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from h3core import ConfigError, load_config, preprocess, train
from h3core.data.dataset import Draw
from h3core.trainers.noise import NoiseConfig
from tests.support import assemble, draw_clip, read_metrics, record_calls, stock_only
from tests.trainers.support import assert_same_loss, moved, mse, outputs

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.mark.parametrize(("source", "lora"), [("live", {"rank": 4}), ("base", {"rank": 4}), ("base", None)])
def test_the_guidance_loss_and_its_gradient(make_config, base, source, lora):
    trainer = moved(make_config({"guidance_loss_source": source}, lora=lora))
    noised = trainer.add_noise(sample := trainer.load_dataset()[0])
    with torch.no_grad():
        blank = trainer.pack(noised, trainer.shared_modules.text(" "))
        u = outputs(base if source == "base" else trainer.transformer, blank)
    p = outputs(trainer.transformer, trainer.pack(noised))
    expected = mse((p[0] + 3 * u[0]) / 4, noised.video.target) + mse((p[1] + 3 * u[1]) / 4, noised.audio.target)
    assert_same_loss(trainer, sample, expected)


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, 2),
        ({"trainer_name": "video_only"}, 2),
        ({"trainer_name": "overfit", "file_name": "red.mp4"}, 1),
        ({"guidance_loss_scale": 1}, 1),
        ({"guidance_loss_min_level": 0.15, "noise": {"range": [0, 0.14]}}, 1),
        ({"guidance_loss_min_level": 0.15, "noise": {"range": [0.16, 1]}}, 2),
        ({"caption_dropout": 1}, 1),
    ],
)
def test_the_blank_prompt_is_predicted_only_where_needed(make_config, options, passes):
    trainer = assemble(make_config(options)).trainers[0]
    calls, sample = record_calls(trainer.transformer), trainer.load_dataset()[Draw(0, 1)]
    trainer.forward_step(sample, trainer.shared_modules)
    assert len(calls) == passes
    if passes == 1:  # then it is the plain flow error
        noised = trainer.add_noise(sample)
        torch.testing.assert_close(
            trainer.ext_logs["video_loss"], mse(trainer.predict(noised)[0][0], noised.video.target)
        )


def test_priors_hold_the_prediction_to_the_base(make_config, base):
    trainer = moved(make_config({"prior_preservation": "base"}))
    inputs = trainer.pack(trainer.add_noise(sample := trainer.load_dataset()[0]))
    assert_same_loss(trainer, sample, sum(map(mse, outputs(trainer.transformer, inputs), outputs(base, inputs))))


def test_the_audio_anchor_acts_only_where_sound_has_no_loss(make_config, base):
    trainer = moved(make_config({"audio_anchor_weight": 0.5, "guidance_loss_scale": 1}))
    for index, has_audio in ((0, True), (1, False)):
        noised = trainer.add_noise(sample := trainer.load_dataset()[index])
        video, audio = outputs(trainer.transformer, inputs := trainer.pack(noised))
        sound = mse(audio, noised.audio.target) if has_audio else 0.5 * mse(audio, outputs(base, inputs)[1])
        assert_same_loss(trainer, sample, mse(video, noised.video.target) + sound)


@pytest.mark.parametrize("level", [0.3, 0.8])
def test_the_teacher_is_the_base_with_the_inputs_of_fl2va_up_to_its_level(make_config, base, level):
    noise = {"noise": {"range": [level, level]}}
    trainer = moved(make_config(noise | {"objectives": ["teacher_matching"]}))
    sample, calls = trainer.load_dataset()[Draw(0, 5)], record_calls(trainer.transformer)
    assert sample.conditions == ()
    trainer.forward_step(sample, trainer.shared_modules)
    teacher, student = calls
    plain = assemble(make_config(noise)).trainers[0]
    torch.testing.assert_close(student, stock_only(plain.pack(plain.add_noise(plain.load_dataset()[Draw(0, 5)]))))
    if level > 0.75:
        torch.testing.assert_close(teacher, student)
    else:
        keyed = assemble(make_config(noise | {"task": "fl2va", "keyframes": {"both": 1}})).trainers[0]
        expected = stock_only(keyed.pack(keyed.add_noise(keyed.load_dataset()[Draw(0, 5)])))
        torch.testing.assert_close(teacher, expected, atol=0.01, rtol=0)  # the keyframes' own noise is 0.001
    rows = len(student["hidden_states"][0])
    (video, audio), (base_video, base_audio) = outputs(trainer.transformer, student), outputs(base, teacher)
    assert_same_loss(trainer, sample, mse(video, base_video[-rows:]) + mse(audio, base_audio))


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"task": "fl2va"}, "student of t2va"), ({"num_frames": 1}, "no clip"), ({"guidance_loss_scale": 2}, "no effect")],
)
def test_a_teacher_that_cannot_work_is_refused(make_config, keys, words):
    with pytest.raises(ConfigError, match=words):
        assemble(make_config(keys | {"objectives": ["teacher_matching"]}))


def test_a_class_dataset_is_weighted_and_marked(make_config):
    config = make_config({}, {"name": "people", "prior_preservation": "data", "loss_weight": 0.25})
    line = read_metrics(train(config).output_dir)[0]
    assert line["loss"] == pytest.approx(line["audio_video_0/loss"] + 0.25 * line["regularisation/people/loss"])


@pytest.mark.parametrize(("scale", "prior", "warned"), [(4, "base", True), (2, "base", False), (4, None, False)])
def test_a_high_scale_beside_a_class_dataset_is_warned_of(make_config, caplog, scale, prior, warned):
    train(make_config({"prior_preservation": prior}, {"guidance_loss_scale": scale}, max_train_steps=1))
    assert ("trainers.1.guidance_loss_scale is 4 beside" in caplog.text) == warned
    assert "trainers.0.guidance_loss_scale" not in caplog.text


def test_foreign_parquet_gets_its_blank_prompt(make_config, tmp_path):
    preprocess(make_config(), fastvideo_dir=tmp_path / "rows")
    config = make_config({"dataset_name": tmp_path / "rows"}, cache_dir=tmp_path / "fresh")
    assert len(list(preprocess(config).glob("text/*/*"))) == 3 + 1


def test_noise_levels_follow_their_distribution():
    draws = torch.linspace(0, 1, 2002)[1:-1]
    levels = torch.stack(
        [NoiseConfig(distribution="logit_normal", logit_mean=1, logit_std=0.5).level(u) for u in draws]
    )
    assert (levels.logit().mean().item(), levels.logit().std().item()) == pytest.approx((1, 0.5), abs=0.01)
    for distribution in ("uniform", "logit_normal"):
        cut = NoiseConfig(distribution=distribution, range=(0.2, 0.8))
        assert [cut.level(torch.tensor(u)).item() for u in (0.0, 0.5, 1.0)] == pytest.approx([0.2, 0.5, 0.8])


def test_stills_have_their_own_noise(make_config):
    trainer = assemble(
        make_config({"still_noise": {"range": [0.5, 0.5], "video_shift": 3, "audio_shift": 1}})
    ).trainers[0]
    clip = trainer.load_dataset()[0]
    still = trainer.add_noise(replace(clip, video=clip.video[:, :1]))
    assert (still.video.time, still.audio.time) == (0.25, 0.5)
    assert trainer.add_noise(clip, 0.5).video.time == pytest.approx(1 / 13)


def test_the_ema_is_exported_and_validated_and_leaves_training_alone(make_config, tmp_path):
    options = {"max_train_steps": 3, "checkpointing_steps": 1, "optimizer": {"learning_rate": 0.01}}
    plain, averaged = (
        train(
            make_config(
                {"validation_interval": 1, "health_samples": 1},
                output_dir=tmp_path / str(decay),
                ema_decay=decay,
                **options,
            )
        )
        for decay in (None, 0.2)
    )
    assert [line["loss"] for line in read_metrics(plain.output_dir)] == [
        line["loss"] for line in read_metrics(averaged.output_dir)
    ]
    steps = [load_file(plain.output_dir / f"loras/step-{n}/pytorch_lora_weights.safetensors") for n in (1, 2, 3)]
    for name, weight in load_file(averaged.loras["default"]).items():
        if "lora_B" in name:
            expected = torch.zeros_like(weight)
            for decay, step in zip((1 / 10, 2 / 11, 0.2), steps, strict=True):
                expected = decay * expected + (1 - decay) * step[name]
            torch.testing.assert_close(weight, expected)

    exported = assemble(load_config(averaged.output_dir / "config.yaml"), averaged.output_dir).trainers[0]
    exported.init_train_dataloader(exported.shared_modules)
    exported.transformer.set_attn_config(exported.active_in["validation"])
    logged = read_metrics(averaged.output_dir / "validation")[-1]
    assert logged["audio_video/audio_drift"] == pytest.approx(exported.evaluate()["audio_drift"], rel=1e-5)


def test_the_health_figures_are_the_stock_models(make_config, base, tmp_path):
    draw_clip(tmp_path / "held" / "a.mp4", "red")
    trainer = moved(make_config({"holdout_dataset_name": tmp_path / "held", "health_samples": None}))
    trainer.init_train_dataloader(trainer.shared_modules)
    figures, found = trainer.evaluate(), []
    with torch.no_grad():
        for seed, level in enumerate((0.2, 0.5, 0.8)):
            noised = trainer.add_noise(replace(trainer.test_dataset[0], seed=seed), level)
            texts = (None, noised.sample.blank)
            found.append([outputs(m, trainer.pack(noised, t)) for m in (trainer.transformer, base) for t in texts])
    p, u, base_p, base_u = (
        [torch.cat(stream) for stream in zip(*part, strict=True)] for part in zip(*found, strict=True)
    )
    assert figures["guidance_gap"] == pytest.approx(
        ((p[0] - u[0]).norm() / (base_p[0] - base_u[0]).norm()).item(), 1e-4
    )
    assert figures["audio_drift"] == pytest.approx(((p[1] - base_p[1]).norm() / base_p[1].norm()).item(), 1e-4)
    high = mse((found[2][0][0] + 3 * found[2][1][0]) / 4, noised.video.target)
    assert figures["held_out_video_loss_high"] == pytest.approx(high.item())
    assert len([name for name in figures if name.startswith("held_out")]) == 8


def test_a_lost_gap_is_warned_of_also_after_resuming_a_full_fine_tune(make_config, caplog):
    prompt = '<script>alert("x")</script>'
    trainer = {"trainer_name": "tests.extensions:Deafening", "validation_prompts": [prompt], "health_samples": 1}
    config = make_config(trainer | {"health_prompts": ["red"]}, lora=None, optimizer={"learning_rate": 1e-3})
    train(config)
    folder = train(config, ["max_train_steps=20"]).output_dir
    lines = read_metrics(folder / "validation")
    assert [line["step"] for line in lines] == [0, 2, 20]
    assert (lines[0]["Deafening/guidance_gap"], lines[0]["Deafening/audio_drift"]) == (1, 0)
    assert lines[-1]["Deafening/guidance_gap"] < 0.7
    assert lines[0]["Deafening/prompt_leak"] == 0 < lines[-1]["Deafening/prompt_leak"]
    assert "Deafening/training_data_video_loss_low" in lines[-1]
    page = (folder / "report.html").read_text()
    assert all("picture responds to the prompts of trainer" in text for text in (caplog.text, page))
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert all(f"validation/Deafening/step-{step}/sample-00.mp4" in page for step in (0, 2, 20))
    assert json.loads((folder / "validation" / "last_step.json").read_text()) == 20
