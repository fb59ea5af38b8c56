"""Preservation and the prompt leak, against the stock transformer and pipeline."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from hypothesis import given
from hypothesis import strategies as st

from h3core import ConfigError, load_config, preprocess, train
from h3core.cli import main
from h3core.config.schema import to_plain
from h3core.config.text import to_yaml
from h3core.data.items import Item
from h3core.data.order import Swaps
from h3core.data.scan.review import misfits
from h3core.data.scan.survey import Survey
from h3core.engine.config import given_values
from h3core.engine.stages import base_clips
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import scan_data
from h3core.engine.stages.start import start_training
from h3core.evaluation.damage import MOST_LEAK, Protection
from h3core.evaluation.health import Health
from h3core.evaluation.leak import leak_prompts
from h3core.files import derive_seed
from h3core.media.clip import Cut
from h3core.mini import draw_clips
from h3core.trainers import AudioVideoTrainer, Preservation
from h3core.trainers.components import BaseClip
from h3core.trainers.components.varied_prompts import VARIED_PROMPTS
from tests.support import assemble, read_metrics, record_calls, stock_pipeline
from tests.trainers.support import assert_same_loss, moved, mse, outputs

pytestmark = pytest.mark.usefixtures("shared_cache")

HELD = {"preservation_prompts": ["circle", "red bounces"], "preservation_num_inference_steps": 3, "num_frames": 5}

STORED = {"preservation_targets": "stored"}


def item(*captions):
    return Item("a", "a", Cut(0.0, 22, 64, 64), "video", "audio", captions=captions)


def set_up(config, *items):
    """The config's preservation, on a trainer whose samples are their own prompts."""
    shared = SimpleNamespace(with_prompt=lambda sample, prompt, references: prompt)
    trainer = SimpleNamespace(cfg=config, shared_modules=shared)
    (preservation,) = config.preservation_from_keys() or [Preservation(share=0)]
    preservation.setup(trainer, [trainer])
    preservation.select_data(Survey(list(items)))
    preservation.start([])
    return preservation


def trainer_config(**keys):
    return AudioVideoTrainer.TrainerConfig(trainer_name="audio_video", dataset_name="a", **keys)


@given(st.floats(0.05, 0.9), st.integers(1, 7))
def test_the_share_is_exact_and_every_prompt_and_the_blank_get_their_turn(share, count):
    prompts = list(map(str, range(count)))
    preservation = set_up(trainer_config(preservation_share=share, preservation_prompts=prompts), item("own"))
    numbers = [number for number in map(Swaps(share, [[0]]).number_at, range(2000)) if number is not None]
    held = [preservation.swap(None, number) for number in numbers]
    assert numbers == list(range(len(numbers)))
    assert abs(len(held) - 2000 * share) <= 1
    assert set(held) == {" ", *prompts}
    assert held.count(" ") == len(held) // 3


def test_the_three_sources_of_prompts():
    def prompts(trigger="m4ren", **keys):
        items = item("m4ren meets m4rena", "m4ren, m4ren"), item("m4ren, m4ren")
        return [text for text, _ in set_up(trainer_config(trigger_word=trigger, **keys), *items).needs.prompts[1:]]

    assert prompts() == prompts(preservation_share=0, preservation_prompts=["a"]) == []
    assert prompts(preservation_share=0.2) == list(VARIED_PROMPTS)
    assert prompts(preservation_class_word=r"a \1") == [r"a \1 meets m4rena", r"a \1, a \1"]
    assert prompts(preservation_class_word="a man", trigger="M4RENA") == ["m4ren meets a man", "m4ren, m4ren"]
    subjects = [{"word": "m4ren", "class_word": "a cat"}, "m4rena"]
    assert prompts(preservation_class_word="a man", trigger=None, subjects=subjects)[0] == "a cat meets a man"
    assert prompts(preservation_prompts=["a"], preservation_builtin_prompts=True) == ["a", *VARIED_PROMPTS]
    assert list(misfits(item(*VARIED_PROMPTS))) == []


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"preservation_class_word": "a dog"}, "preservation_class_word: replaces the trigger"),
        ({"preservation_prompts": ["a", "a zorb"], "trigger_word": "zorb"}, r"prompts\.1: contains the trigger word"),
        ({"health_prompts": ["[trigger]"], "health_samples": 1}, r"health_prompts\.0: contains the trigger word"),
        ({"health_prompts": ["a"]}, "health_prompts: has no effect"),
        ({"preservation_prompts": [" "]}, "is empty"),
        ({"preservation_prompts": ["a"] * 1001}, "over the limit"),
        ({"preservation_share": 0.2, "preservation_builtin_prompts": False}, "leaves no prompt"),
        ({"preservation_latents": "own", "preservation_num_inference_steps": 4}, "has no effect"),
        ({"preservation_latents": "own", "preservation_targets": "stored"}, "preservation_targets: has no effect"),
        ({"preservation_share": 0.2, "prior_preservation": "base"}, "has a class dataset"),
    ],
)
def test_keys_that_cannot_work_are_refused(make_config, keys, words):
    with pytest.raises(ConfigError, match=words):
        load_config(make_config(keys))


def test_an_unset_guidance_scale_is_lowered_beside_preservation_only(make_config):
    def scales(*trainers):
        config = load_config(load_config(make_config(*trainers)))
        assert "guidance_loss_scale" in to_yaml(to_plain(config))
        return [trainer.guidance_loss_scale for trainer in config.trainers]

    assert scales({}, {"prior_preservation": "base"}) == [4, 4]
    assert scales(HELD, {}, {"guidance_loss_scale": 4}, {"trainer_name": "overfit"}) == [2, 2, 4, 1]
    assert scales(HELD | {"objectives": ["teacher_matching"]}) == [4]


@pytest.mark.parametrize(("name", "lora"), [("audio_video", {"rank": 4}), ("video_only", None)])
def test_a_preserved_sample_has_the_bases_prediction_as_its_only_target(make_config, base, name, lora):
    trainer = moved(make_config(HELD | {"trainer_name": name, "preservation_weight": 2}, lora=lora))
    own = trainer.load_dataset()[0]
    sample = replace(trainer.shared_modules.with_prompt(own, "circle"), preserved=True)  # by its released name
    inputs = trainer.pack(trainer.add_noise(own), trainer.shared_modules.text("circle"))
    expected = 2 * sum(map(mse, outputs(trainer.transformer, inputs), outputs(base, inputs)))
    calls = record_calls(trainer.transformer)
    assert_same_loss(trainer, sample, expected)
    assert len(calls) == 2  # as many as under the guidance loss


def test_a_generated_clip_is_the_stock_pipelines_whatever_was_learned(make_config, checkpoint):
    trainer = moved(make_config(HELD))
    generator = torch.Generator().manual_seed(derive_seed("preservation", "circle"))
    options = {"height": 32, "width": 32, "num_frames": 124, "num_inference_steps": 3, "generator": generator}
    expected = stock_pipeline(checkpoint)(prompt="circle", **options).get("latents")[0]
    generated = base_clips.generate(trainer, BaseClip("circle", 124, 32, 32, 3))
    torch.testing.assert_close(generated["video"], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("task", ["t2va", "ref2va"])
def test_stored_steps_have_the_stock_models_predictions_and_need_no_pass(make_config, checkpoint, clips, task):
    keys = HELD | STORED | {"preservation_num_inference_steps": 4, "preservation_resolution": 32, "task": task}
    if task == "ref2va":
        keys |= {"reference_dirs": [clips], "reference_video_short_edge": 32}
    assembly = assemble(make_config(keys | {"num_frames": 22, "preservation_num_frames": 39}))
    training, (trainer,) = start_training(assembly), assembly.trainers
    (preservation,) = (part for part in trainer.keyed_components if isinstance(part, Preservation))
    base = MiniMaxH3Transformer3DModel.from_pretrained(checkpoint / training.config.partition)
    for weight in assembly.trained_weights().values():
        weight.data += 0.03 * torch.randn(weight.shape)
    own, calls, seen = trainer.load_dataset()[0], record_calls(trainer.transformer), set()
    for number in range(12):
        sample = replace(preservation.swap(replace(own, seed=number), number), swapped=True)
        example = trainer.apply_objectives(trainer.add_noise(sample))
        with torch.no_grad():
            video, audio = example.predict(base, trainer.pack(example))
        torch.testing.assert_close([example.video.target, example.audio.target], [video[0], audio[0]])
        seen.add((sample.caption, round(3 * example.level)))
    assert not calls
    assert sample.video.shape[1:] == (7, 2, 2)
    assert ({text for text, _ in seen}, {level for _, level in seen}) == (
        {" ", *HELD["preservation_prompts"]},
        {1, 2, 3},
    )
    plain = base_clips.generate(trainer, preservation.needs.clips[0]._replace(stores_steps=False))
    torch.testing.assert_close([preservation.clips[0].video, preservation.clips[0].audio], list(plain.values()))


def test_stored_targets_are_met_without_routing_and_refused_under_a_training_adapter(make_config, tmp_path):
    routed = {"attn_config": {"routing": {"share": 0.5, "blocks": [0, 1]}}, "preservation_share": 0.5}
    config = make_config(HELD | STORED | routed, optimizer={"learning_rate": 1e-12}, memory={"keep": "auto"})
    result = train(config)
    assert read_metrics(result.output_dir)[1]["audio_video/preservation_video_loss"] < 1e-9
    frozen = [{"path": result.loras["default"], "use": "training"}]
    with pytest.raises(ConfigError, match="targets to predicted"):
        make_blueprint(load_config(config | {"frozen_adapters": frozen}))


def test_the_miniatures_recipe_protects_colours_and_shapes_that_it_never_names(tmp_path):
    """The two runs swap the same samples, and differ only in whether those count."""
    unseen = [f"a {look} bounces vertically with a low tone" for look in ("blue triangle", "yellow triangle")]

    def leak(weight):
        run = given_values({"extends": "miniature", "memory": {"keep": "all"}, "check_base": False, "report_to": []})
        run |= {"output_dir": tmp_path / str(weight), "max_train_steps": 70}
        run["trainers"][0] |= {"dataset_name": draw_clips(tmp_path / "clips")[0].parent, "preservation_weight": weight}
        run["trainers"][0] |= {"validation_prompts": [], "health_samples": 1, "health_prompts": unseen}
        prompts = run["trainers"][0]["preservation_prompts"]
        assert not any(word in prompt for prompt in prompts for word in ("blue", "yellow", "triangle"))
        return read_metrics(train(run).output_dir / "validation")[-1]["audio_video/prompt_leak"]

    assert leak(4) < MOST_LEAK < leak(1e-9)


def test_clips_are_generated_once_planned_kept_and_resumed_exactly(make_config, tmp_path, monkeypatch, capsys):
    made, generate = [], base_clips.generate
    monkeypatch.setattr(base_clips, "generate", lambda *given: made.append(given[1].prompt) or generate(*given))
    config = make_config(HELD, max_train_steps=8, cache_dir=tmp_path / "cache", optimizer={"learning_rate": 0.01})
    (path := tmp_path / "run.yaml").write_text(to_yaml(to_plain(config)))
    assert main(["plan", "--config", str(path), "--gpu", "h100", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["generated_clips"], plan["generation_passes"]) == (2, 4)
    assert min(plan["generation_hours"]) > 0

    whole = read_metrics(train(config).output_dir)
    assert [line["step"] for line in whole if "audio_video/preservation_video_loss" in line] == [3, 6, 8]
    assert [line["step"] for line in whole if "audio_video/video_loss" in line] == [1, 2, 4, 5, 7]
    assert main(["cache", "--keep", str(path), "--delete"]) == 0
    again = config | {"output_dir": tmp_path / "again"}
    train(again, callback=lambda progress: progress.step == 4 and progress.save_and_stop())
    assert [line["loss"] for line in read_metrics(train(again).output_dir)] == [line["loss"] for line in whole]
    assert made == HELD["preservation_prompts"]
    train(config | {"output_dir": tmp_path / "other", "max_train_steps": 1}, ["trainers.0.resolution=32"])
    assert len(made) == 4


def test_a_trainer_that_would_ignore_preservation_is_refused(make_config, monkeypatch):
    def plain(self, batch, shared):
        noised = self.add_noise(batch)
        return self.compute_loss(noised, *self.predict(noised))

    monkeypatch.setattr("h3core.trainers.AudioVideoTrainer.forward_step", plain)
    with pytest.raises(ConfigError, match="preservation_prompts: would be ignored"):
        train(make_config(HELD))


def test_the_leak_is_the_distance_from_the_stock_model_as_a_share_of_its_gap(make_config, base):
    trainer = moved(make_config({"health_samples": 1, "health_prompts": ["circle", "red"], "num_frames": 5}))
    trainer.init_train_dataloader(trainer.shared_modules)
    text, moves, gaps = trainer.shared_modules.text, 0, 0
    with torch.no_grad():
        for prompt in ("circle", "red"):
            noised = trainer.add_noise(replace(trainer.load_dataset()[0], seed=derive_seed("leak", prompt)), 1.0)
            inputs, blank = trainer.pack(noised, text(prompt)), trainer.pack(noised, text(" "))
            moves += mse(outputs(trainer.transformer, inputs)[0], outputs(base, inputs)[0])
            gaps += mse(outputs(base, inputs)[0], outputs(base, blank)[0])
    leak = Health(trainer, ["circle", "red"], Protection()).measure()["prompt_leak"]
    assert leak == pytest.approx((moves / gaps).sqrt().item(), rel=1e-4)


def test_the_leak_is_measured_on_prompts_without_the_concept(make_config):
    def prompts(first, *others):
        config = load_config(make_config(first | {"health_samples": 1}, *others))
        blueprint = scan_data(make_blueprint(config)).blueprint
        return leak_prompts(blueprint.trainers[0], blueprint.trainers)

    validated = {"validation_prompts": ["a zorb", "a dog"]}
    assert prompts(validated) == list(VARIED_PROMPTS[::6])  # without a trigger word, any of them may be the concept
    assert prompts(validated | HELD | {"trigger_word": "zorb"}) == ["a dog", "circle", "red bounces"]
    assert prompts({}, {"prior_preservation": "base"}) == ["blue", "green and mute", "a red circle bounces"]


def test_the_leak_alone_does_not_load_the_text_encoder(make_config, tmp_path, monkeypatch):
    options = {"cache_dir": tmp_path / "cache", "max_train_steps": 1}
    preprocess(make_config({"num_frames": 5}, **options))
    monkeypatch.setattr("h3core.data.encoders.fill.TextEncoder", None)
    folder = train(make_config({"num_frames": 5, "health_samples": 1}, **options)).output_dir
    assert "audio_video/prompt_leak" not in read_metrics(folder / "validation")[-1]
