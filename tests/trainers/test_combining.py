"""Objectives, preservation and subclasses combine without training a wrong target in silence."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from h3core import ConfigError, TrainingError, load_config, train
from h3core.data.order import StreamSampler, Swaps
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import scan_data
from h3core.flow import add_noise
from h3core.packing import audio_to_rows
from h3core.trainers import AudioVideoTrainer, Component, StepNeeds, setting
from h3core.trainers.components.sharing import SharedPredictions
from h3core.trainers.components.varied_prompts import VARIED_PROMPTS
from tests.support import assemble, read_metrics, record_calls
from tests.trainers.support import assert_same_loss, moved, mse, outputs

pytestmark = pytest.mark.usefixtures("shared_cache")
SMALL = {"num_frames": 5, "health_samples": 0}


def losses_of(trainer, index=0):
    torch.manual_seed(0)
    trainer.ext_logs = {}
    noised = trainer.apply_objectives(trainer.add_noise(trainer.load_dataset()[index], 0.6))
    trainer.compute_loss(noised, *trainer.predict(noised))
    return {name: value.item() for name, value in trainer.ext_logs.items()}


@pytest.mark.parametrize(
    ("keys", "zero"),
    [
        ({"audio_anchor_weight": 1, "objectives": ["guidance_loss"]}, ["audio_anchor"]),
        ({"objectives": ["audio_anchor", "guidance_loss"]}, ["audio_anchor"]),
        ({"audio_anchor_weight": 1, "objectives": ["teacher_matching"]}, ["audio_anchor"]),
        ({"prior_preservation": "base", "objectives": ["guidance_loss"]}, ["video_loss"]),
    ],
)
def test_a_fresh_lora_has_no_loss_where_the_base_is_the_target(make_config, keys, zero):
    (trainer,) = assemble(make_config({"trainer_name": "video_only"} | keys)).trainers
    trainer.transformer.set_attn_config(trainer.active_in["training"])
    assert [name for name, loss in losses_of(trainer).items() if loss == 0] == zero


def clean_audio(noised, consult=None):
    rows = audio_to_rows(noised.sample.audio) + 0.1 * torch.randn(noised.audio.rows.shape)
    return noised._replace(audio=replace(noised.audio, rows=rows, time=1.0))


def clean_audio_in_place(noised, consult):
    noised.audio.rows.copy_(clean_audio(noised).audio.rows)
    return noised._replace(audio=replace(noised.audio, time=1.0))


class StagedCleanAudio:
    stage, needs = "condition", StepNeeds()
    __call__ = staticmethod(clean_audio)


class CleanAudio(AudioVideoTrainer):
    def add_noise(self, sample, level=None):
        return clean_audio(super().add_noise(sample, level))


def unrepeatable(noised, consult):
    return noised._replace(audio=replace(noised.audio, time=random.SystemRandom().random()))


@pytest.mark.parametrize(("name", "passes"), [("clean_audio", 5), ("clean_audio_in_place", 5), ("StagedCleanAudio", 3)])
def test_guidance_and_the_anchor_see_the_rows_that_an_objective_changed(make_config, caplog, name, passes):
    keys = {"audio_loss_weight": 0, "audio_anchor_weight": 1}
    expected = losses_of(moved(make_config(keys | {"trainer_name": f"{__name__}:CleanAudio"})))
    for order in itertools.permutations([f"{__name__}:{name}", "guidance_loss"]):
        trainer = moved(make_config(keys | {"objectives": list(order)}))
        calls = record_calls(trainer.transformer)
        assert losses_of(trainer) == pytest.approx(expected)
        assert len(calls) == passes
    assert ("run twice" in caplog.text) == (passes == 5)


def test_a_late_change_that_cannot_be_repeated_is_refused(make_config):
    with pytest.raises(TrainingError, match='stage = "condition"'):
        losses_of(moved(make_config({"objectives": [f"{__name__}:unrepeatable"]})))


@given(st.integers(1, 10), st.integers(1, 4), st.sampled_from([0.1, 0.25, 1 / 3, 0.375, 0.4999, 0.5, 0.75, 0.9]))
def test_preservation_starves_no_file(size, groups, share):
    count, epochs = size * groups, 300
    sampler = StreamSampler([index // size for index in range(count)], [1] * count, seed=0, batch_size=1)
    swaps, draws = Swaps(share, sampler.units), itertools.islice(sampler.stream(0), count * epochs)
    trained = Counter(draw.item if swaps.number_at(place) is None else None for place, draw in enumerate(draws))
    assert trained.pop(None) / (count * epochs) == pytest.approx(share, abs=0.02)
    assert min(trained[index] for index in range(count)) > 0.4 * (1 - share) * epochs
    assert size > 1 or not swaps.shifts  # single files keep the released order


def test_no_preserved_prompt_has_a_trigger_word_of_the_run(make_config, caplog):
    first = {
        "trigger_word": "anime",
        "preservation_builtin_prompts": True,
        "preservation_prompts": ["a robot", "a cat"],
    }
    blueprint = make_blueprint(load_config(make_config(first, {"trigger_word": "robot"})))
    scan_data(blueprint)
    expected = [prompt for prompt in VARIED_PROMPTS if "Anime" not in prompt and "robot" not in prompt]
    assert blueprint.trainers[0].held_prompts == ["a cat", *expected]
    assert len(expected) == len(VARIED_PROMPTS) - 2
    assert "are not preserved, such as 'a robot'" in caplog.text
    with pytest.raises(ConfigError, match="every prompt to preserve has a trigger word"):
        scan_data(make_blueprint(load_config(make_config({"trigger_word": "Shot", "preservation_share": 0.5}))))


@pytest.mark.parametrize("shape", [(28, 1), (1, 96), (1, 28, 1), (1, 1)])
def test_a_mask_that_broadcasts_counts_as_the_whole_one(shape):
    generator = torch.Generator().manual_seed(0)
    noised = add_noise(torch.randn(28, 96, generator=generator), torch.tensor(0.5), generator)
    prediction, mask = torch.randn(1, 28, 96, generator=generator), torch.rand(shape, generator=generator)
    whole = mask.expand(1, 28, 96)[0]
    expected = ((prediction[0] - noised.target).square() * whole).sum() / whole.sum()
    torch.testing.assert_close(replace(noised, mask=mask).error(prediction), expected)
    for wrong in ((96,), (28,), (2, 28, 96), (27, 1)):
        with pytest.raises(ValueError, match=r"Give that, or \(rows, 1\)"):
            replace(noised, mask=torch.ones(wrong)).error(prediction)


class Early(AudioVideoTrainer):
    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        keep_prob: float = setting(0.5, "Its name starts like one of our keys that leave the weights alone.")

    def is_train_finished(self):
        return self.steps_taken >= 2


def test_steps_without_a_trainer_log_nothing_and_a_subclasss_changed_key_is_reported(make_config, caplog):
    early = SMALL | {"trainer_name": f"{__name__}:Early"}
    result = train(make_config(early, max_train_steps=10**6))
    assert (result.status, [line["step"] for line in read_metrics(result.output_dir)]) == ("completed", [1, 2])
    assert result.loras["default"].is_file()
    train(make_config(early | {"keep_prob": 0.9, "debug": True}, max_train_steps=10**6 + 1))
    assert "trainers.0.keep_prob was 0.5, and is 0.9" in caplog.text
    assert "debug was" not in caplog.text


def test_other_trainers_go_on_past_a_finished_ones_turns(make_config):
    early = SMALL | {"trainer_name": f"{__name__}:Early", "training_step_interval": 2, "training_step_offset": 1}
    result = train(make_config(early, SMALL | {"training_step_interval": 2}, max_train_steps=7))
    assert [line["step"] for line in read_metrics(result.output_dir)] == [1, 2, 3, 4, 6]


class Watched(AudioVideoTrainer):
    """Makes `more` further passes than it inherits a declaration for."""

    keeps, more = [], 0

    def compute_loss(self, noised, video, audio):
        with torch.no_grad():
            [self.predict(noised) for _ in range(self.more)]
        return super().compute_loss(noised, video, audio) + sum(self.predict(noised)[0].sum() for _ in range(self.more))

    def predict(self, noised, text=None):
        prediction = super().predict(noised, text)
        if torch.is_grad_enabled():
            self.keeps.append({plan.keep for plan in self.transformer.block_plans})
        return prediction


@pytest.mark.parametrize("more", [0, 1])
def test_needs_are_inherited_and_a_step_that_makes_more_passes_goes_on_safely(make_config, caplog, monkeypatch, more):
    monkeypatch.setattr(Watched, "keeps", [])
    monkeypatch.setattr(Watched, "more", more)
    train(make_config(SMALL | {"trainer_name": f"{__name__}:Watched"}, max_train_steps=2, memory={"keep": "auto"}))
    assert Watched.keeps == ([{"all"}, {"inputs"}, {"inputs"}, {"inputs"}] if more else [{"all"}] * 2)
    assert [caplog.text.count(f"Raise {key}") for key in ("gradient_passes", "no_grad_passes")] == [more, more]


class Asks(Component):
    """Asks for the base's prediction, under these side inputs."""

    needs = StepNeeds(no_grad_passes=1, base=True)

    def __init__(self, carried: int = 0, shares: bool = True):
        self.carried, self.shares_predictions = carried, shares

    def setup(self, trainer, trainers):
        self.transformer = trainer.transformer

    def __call__(self, noised, consult):
        with self.transformer.carrying(**({"control": torch.ones(2)} if self.carried else {})):
            consult(noised, base=True)[1].zero_()
        return noised


def test_a_prediction_within_frozen_base_is_not_taken_for_the_trained_models(make_config):
    trainer = moved(make_config({"audio_anchor_weight": 1}, lora=None, trainable_modules=[".to_q"]))
    shared = SharedPredictions(trainer.consult, trainer.transformer, trainer.base)
    noised = trainer.add_noise(trainer.load_dataset()[0])
    with trainer.transformer.activate(replace(trainer.transformer.attn_config, adapters=())):
        shared.for_component(Asks())(noised)
        with trainer.frozen_base():
            found = shared.for_component(Asks())(noised)
    torch.testing.assert_close(found, trainer.consult(noised, base=True))


@pytest.mark.parametrize(("options", "passes"), [({}, 2), ({"carried": 1}, 3), ({"shares": False}, 3)])
def test_a_prediction_that_two_components_ask_for_is_made_once(make_config, base, options, passes):
    objectives = [{"type": "tests.trainers.test_combining:Asks", **options}, "audio_anchor"]
    trainer = moved(make_config({"trainer_name": "video_only", "guidance_loss_scale": 1, "objectives": objectives}))
    sample = trainer.load_dataset()[0]
    noised = trainer.add_noise(sample)
    (video, audio), inputs = outputs(trainer.transformer, trainer.pack(noised)), trainer.pack(noised)
    expected = mse(video, noised.video.target) + mse(audio, outputs(base, inputs)[1].detach())
    calls = record_calls(trainer.transformer)
    assert_same_loss(trainer, sample, expected)
    assert len(calls) == passes
