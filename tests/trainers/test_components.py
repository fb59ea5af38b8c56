"""A method is a component, and an example is one value that training, validation and sampling all pack alike."""

import ast
import importlib
import inspect
import json
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3SetTimestepsStep
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from h3core import ConfigError, TrainingError, load_config, train
from h3core.cli import main
from h3core.config.schema import to_plain
from h3core.config.text import to_yaml
from h3core.custom_modules import DenseAttention
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.validation import evaluating
from h3core.packing import Condition, Text, condition_rows, pack
from h3core.trainers import AudioVideoTrainer, Component, Preservation, StepNeeds
from h3core.trainers.components import BaseClip
from tests.support import ROOT, assemble, read_metrics, record_calls
from tests.trainers.support import assert_same_loss, moved, outputs

pytestmark = pytest.mark.usefixtures("shared_cache")
PATCH, CPU = (1, 2, 2), torch.device("cpu")
VALIDATED = {"num_frames": 5, "validation_prompts": ["red"], "validation_guidance_scales": [1, 2]}


def test_a_copy_of_preservation_outside_the_package_trains_the_same_lora_with_the_same_plan(
    make_config, tmp_path, monkeypatch, capsys
):
    source = Path(inspect.getfile(Preservation)).read_text()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("h3core"):
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
    (tmp_path / "my_copy.py").write_text(source.replace("class Preservation", "class Mine"))
    monkeypatch.syspath_prepend(tmp_path)
    options = {"prompts": ["circle"], "class_word": "shape", "num_inference_steps": 2, "share": 0.5}
    shared = {"num_frames": 5, "trigger_word": "zorb", "health_samples": 1}

    def run(name, keys):
        config = make_config(
            shared | keys, max_train_steps=6, output_dir=tmp_path / name, cache_dir=tmp_path / f"{name}s"
        )
        (path := tmp_path / f"{name}.yaml").write_text(to_yaml(to_plain(config)))
        capsys.readouterr()
        assert main(["plan", "--config", str(path), "--gpu", "rtx4090", "--json"]) == 0
        plan, result = json.loads(capsys.readouterr().out), train(config)
        assert sum("audio_video/preservation_video_loss" in line for line in read_metrics(result.output_dir)) == 3
        return plan, read_metrics(result.output_dir / "validation"), load_file(result.loras["default"])

    *built_in, lora = run("built_in", {"preservation": options})
    *copied, copied_lora = run("copy", {"objectives": [{"type": "my_copy:Mine", **options}]})
    assert built_in == copied
    assert built_in[0]["generated_clips"] == 17
    torch.testing.assert_close(copied_lora, lora, atol=0, rtol=0)


@pytest.mark.quick
def test_only_a_trainer_itself_touches_its_private_members_and_sets_its_attributes():
    found = []
    for path in (
        *ROOT.glob("h3core/engine/**/*.py"),
        *ROOT.glob("h3core/evaluation/*.py"),
        *ROOT.glob("trainers/**/*.py"),
    ):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value).rpartition(".")[2] == "trainer":
                found.append((path, node))
    assert len(found) > 300
    configs = ROOT / "h3core" / "engine" / "config.py", ROOT / "h3core" / "engine" / "sample_requests.py"
    touched = [(path, node) for path, node in found if node.attr[0] == "_" or isinstance(node.ctx, ast.Store)]
    # In these files a `trainer` is a trainer's config.
    assert [
        f"{path}:{node.lineno}" for path, node in touched if path not in configs and path.name != "recorded.py"
    ] == []


class Swapper(Component):
    stage, needs = "sample", StepNeeds(swapped_share=0.5)


class LateSwapper(Swapper):
    stage = "target"


class Forgetful(AudioVideoTrainer):
    def objectives(self):
        return [Preservation()]


class AsksForClips(AudioVideoTrainer):
    def step_needs(self):
        return StepNeeds(gradient_passes=1, clips=(BaseClip("a", 5, 32, 32, 2),))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"preservation_share": 0.2, "objectives": [f"{__name__}:Swapper"]}, "both swap samples"),
        ({"objectives": [f"{__name__}:LateSwapper"]}, 'Give it the stage "sample"'),
        ({"trainer_name": f"{__name__}:Forgetful"}, "builds a new one each time"),
        ({"trainer_name": f"{__name__}:AsksForClips"}, "only a Component"),
        ({"preservation_share": 0.2, "objectives": ["preservation"]}, "preservation_share: has no effect"),
        ({"objectives": [{"type": "preservation", "class_word": "a"}]}, r"objectives\.0\.class_word: replaces"),
    ],
)
def test_components_that_would_be_ignored_are_refused(make_config, keys, words):
    with pytest.raises(ConfigError, match=words):
        make_blueprint(load_config(make_config(keys)))


def condition(kind, frames):
    video = None if kind == "audio" else torch.randn(24, frames if kind == "video" else 1, 2, 4)
    return Condition(kind, video, torch.randn(2, 32, frames) if kind == "audio" or frames == 7 else None)


REFERENCES = st.lists(st.tuples(st.sampled_from(["image", "video", "audio"]), st.sampled_from([2, 7])), max_size=4)
KEYFRAMES = st.sampled_from([[("first", 1)], [("last", 1)], [("first", 1), ("last", 1)]])


@pytest.mark.quick
@given(REFERENCES | KEYFRAMES, st.sampled_from([0.0, 0.3, 0.9995]))
def test_each_segment_lies_where_the_stock_indices_put_it_and_has_the_stock_times(kinds, time):
    conditions = [condition(kind, 2 if kind == "image" else frames) for kind, frames in kinds]
    if kinds and kinds[0][0] in ("first", "last"):
        conditions = [each._replace(video=torch.randn(24, 1, 4, 4)) for each in conditions]
    given_video, given_audio = condition_rows(conditions, PATCH, torch.Generator())
    video, audio = [*given_video, torch.randn(8, 96)], [*given_audio, torch.randn(6, 32)]
    text = Text(torch.randn(3, 8), torch.ones(3, dtype=torch.long))
    options = {"latent_shape": (2, 4, 4), "patch_size": PATCH, "device": CPU, "conditions": conditions}
    inputs = pack(text, torch.cat(video), torch.cat(audio), video_time=time, audio_time=0.6, **options)

    segments = inputs["layout"].segments
    assert [row for part in segments for row in part.in_sequence] == list(range(len(inputs["position_ids"])))
    for name, parts, rows in (("video", video, "hidden_states"), ("audio", audio, "audio_hidden_states")):
        own = [part for part in segments if part.modality == name]
        assert [part.role for part in own] == [c.kind for c in conditions if getattr(c, name) is not None] + ["target"]
        for part, expected in zip(own, parts, strict=True):
            assert inputs[f"{name}_indices"][part.in_modality].tolist() == list(part.in_sequence)
            assert torch.equal(inputs[rows][0, part.in_modality], expected)
    counts = sum(map(len, given_video)), sum(map(len, given_audio)), 3
    stock = MiniMaxH3SetTimestepsStep.build_row_timesteps(
        inputs["video_indices"], inputs["audio_indices"], *counts, time, 0.6, max(time, 0.999), 1.0
    )
    torch.testing.assert_close((inputs["timestep"], inputs["timestep_indices"]), stock, atol=0, rtol=0)


class LastFrameGiven(Component):
    """The last latent frame is clean and has no loss."""

    stage, in_sampling = "condition", False

    def __call__(self, noised, consult):
        video = noised.video
        given = torch.arange(len(video.rows))[:, None] >= len(video.rows) - 4
        rows = torch.where(given, video.rows + (1 - video.time) * video.target, video.rows)
        times = torch.where(given[:, 0], 1.0, video.time)
        return noised._replace(video=replace(video, rows=rows, row_times=times, mask=(~given).float()))


class NotesTimes(DenseAttention):
    seen = []

    def attend(self, query, key, value, layout):
        self.seen.append((float(self.current_pass.video_time), float(self.current_pass.audio_time), layout.video_rows))
        return super().attend(query, key, value, layout)


def test_rows_with_their_own_times_and_weights_train_as_on_the_stock_model(make_config, base):
    keys = {"task": "fl2va", "guidance_loss_scale": 1, "objectives": [f"{__name__}:LastFrameGiven"]}
    trainer = moved(make_config(keys | {"attn_config": {"attention": f"{__name__}:NotesTimes"}}))
    sample = trainer.load_dataset()[0]
    noised = trainer.add_noise(sample)
    inputs = {name: value.clone() for name, value in trainer.pack(noised).items() if name != "layout"}
    inputs["hidden_states"][0, -4:] += (1 - noised.video.time) * noised.video.target[-4:]
    inputs["timestep_indices"][-4:] = len(inputs["timestep"])
    inputs["timestep"] = torch.cat([inputs["timestep"], torch.ones(1)])
    video, audio = outputs(trainer.transformer, inputs)
    expected = (video[-28:-4] - noised.video.target[:-4]).square().mean() + (
        audio - noised.audio.target
    ).square().mean()
    NotesTimes.seen.clear()
    assert_same_loss(trainer, sample, expected)
    assert set(NotesTimes.seen) == {(noised.video.time, noised.audio.time, 28)}
    with trainer.frozen_base():
        predicted, _ = trainer.predict(trainer.apply_objectives(noised))
    torch.testing.assert_close(predicted[0], outputs(base, inputs)[0][-28:], atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match=r"row_times have the shape \(3,\)"):
        trainer.pack(noised._replace(video=replace(noised.video, row_times=torch.ones(3))))


class ForgetsItsStage(LastFrameGiven):
    stage = Component.stage


def test_a_component_that_changes_the_inputs_too_late_is_refused(make_config):
    trainer = moved(make_config({"objectives": [f"{__name__}:ForgetsItsStage"]}))
    with pytest.raises(TrainingError, match=r'ForgetsItsStage changes .* stage = "condition"'):
        trainer.forward_step(trainer.load_dataset()[0], trainer.shared_modules)


class ShiftsText(AudioVideoTrainer):
    def pack(self, noised, text=None):
        inputs = super().pack(noised, text)
        self.ext_logs["for_training_only"] = torch.ones(2)
        return inputs | {"encoder_hidden_states": inputs["encoder_hidden_states"] + 1000}


class NeedsAColumn(AudioVideoTrainer):
    def predict(self, noised, text=None):
        return noised.sample.columns["strength"]


@dataclass
class LoudRows(Component):
    in_sampling: bool | None = None
    stage = "condition"

    def __call__(self, noised, consult):
        return noised._replace(video=replace(noised.video, rows=noised.video.rows + 1000))


@pytest.mark.parametrize(
    ("keys", "changed", "words"),
    [
        ({"trainer_name": f"{__name__}:ShiftsText", "health_samples": 0}, "encoder_hidden_states", ""),
        ({"objectives": [{"type": f"{__name__}:LoudRows", "in_sampling": True}]}, "hidden_states", ""),
        ({"objectives": [{"type": f"{__name__}:LoudRows", "in_sampling": False}]}, None, ""),
        ({"objectives": [f"{__name__}:LoudRows"]}, None, "conditioning of LoudRows, but validation samples without"),
        ({"trainer_name": f"{__name__}:NeedsAColumn"}, None, "without the own conditioning"),
    ],
)
def test_validation_samples_with_a_trainers_own_conditioning_or_says_that_it_does_not(
    make_config, caplog, keys, changed, words
):
    (trainer,) = assemble(make_config(VALIDATED | keys)).trainers
    calls = record_calls(trainer.transformer)
    with evaluating(trainer):
        trainer.do_validation(0)
    assert len(calls) == 2 + 4
    for name in ("hidden_states", "encoder_hidden_states"):
        assert [call[name].mean() > 500 for call in calls] == [name == changed] * 6
    warnings = [record.getMessage() for record in caplog.records if "conditioning" in record.getMessage()]
    assert [words in warning for warning in warnings] == [True] * bool(words)


def test_the_health_report_measures_with_a_trainers_own_conditioning(make_config):
    assembly = assemble(make_config({"num_frames": 5, "health_samples": 1, "objectives": [f"{__name__}:LoudRows"]}))
    (runner,), calls = assembly.blueprint.runners, record_calls(assembly.transformer)
    runner.open_data(0, 0)
    runner.trainer.do_validation(0)
    assert [call["hidden_states"].mean() > 500 for call in calls] == [True] * 6
