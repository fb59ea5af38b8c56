"""Sampling with a few-step LoRA's shifts, levels and kind of step."""

import pytest
import torch
from diffusers import MiniMaxH3Scheduler

from h3core import ConfigError, load_config
from h3core.cli.main import main
from h3core.config.text import to_yaml
from h3core.engine.runner.validation_samples import passes_for
from h3core.engine.sample_requests import assign_prompts
from h3core.geometry import Geometry
from h3core.packing import Text, audio_to_rows, video_to_rows
from h3core.sampling import OWN_PREDICT, Sampler, set_to
from tests.support import assemble, record_calls, stock_pipeline

pytestmark = pytest.mark.usefixtures("shared_cache")

FLEX = [1, 0.75, 0.5, 0.25, 0.1, 0.04]
SHAPE = {"height": 32, "width": 32, "num_frames": 5}
TEXT = Text(torch.zeros(2, 8), torch.ones(2, dtype=torch.long))


def toy_sampler():
    return Sampler(None, MiniMaxH3Scheduler(shift=12), MiniMaxH3Scheduler(shift=3), Geometry(), None)


def denoised(sampler, seed=3, **schedule):
    """Sample with a model whose velocity is minus half its input. Returns the latents, and each pass's example."""
    seen = []

    def predict(example, _):
        seen.append(example)
        return -example.video.rows[None] / 2, -example.audio.rows[None] / 2

    with set_to(OWN_PREDICT, (None, predict)):
        return sampler.denoise(TEXT, seed=seed, **SHAPE, **schedule), seen


@pytest.mark.parametrize(
    ("schedule", "video", "audio"),
    [
        ({"num_inference_steps": 5}, [1, 0.9730, 0.9231, 0.8], [1, 0.9, 0.75, 0.5]),
        ({"levels": FLEX[:4]}, [1, 0.9730, 0.9231, 0.8], [1, 0.9, 0.75, 0.5]),
        ({"num_inference_steps": 5, "video_shift": 6}, [1, 18 / 19, 6 / 7, 2 / 3], [1, 0.9, 0.75, 0.5]),
        ({"levels": FLEX, "audio_shift": 1}, [1, 0.9730, 0.9231, 0.8, 4 / 7, 1 / 3], FLEX),
    ],
)
def test_each_pass_is_at_the_published_noise_level(schedule, video, audio):
    _, seen = denoised(sampler := toy_sampler(), **schedule)
    assert [1 - example.video.time for example in seen] == pytest.approx(video, abs=5e-5)
    assert [1 - example.audio.time for example in seen] == pytest.approx(audio, abs=5e-5)
    assert [example.level for example in seen] == FLEX[: len(video)]
    assert len(seen) == passes_for(schedule) == passes_for(schedule | {"guidance_scales": [3]}) / 2
    assert [scheduler.shift for scheduler in sampler.schedulers] == [12, 3]  # training reads these


def test_a_renoising_step_adds_fresh_noise_to_the_clean_prediction():
    latents, seen = denoised(toy_sampler(), levels=[1, 0.25], step_kind="renoise")
    generator = torch.Generator().manual_seed(3)
    torch.randn(latents.video.shape, generator=generator)
    torch.randn(seen[0].audio.rows.shape, generator=generator)
    results = video_to_rows(latents.video, (1, 2, 2)), audio_to_rows(latents.audio)
    for start, sigma, result in zip((seen[0].video.rows, seen[0].audio.rows), (0.8, 0.5), results, strict=True):
        renoised = (1 - sigma) * start / 2 + sigma * torch.randn(start.shape, generator=generator)
        torch.testing.assert_close(result, renoised * (1 - sigma / 2))


def test_validation_equals_the_stock_pipeline_with_the_same_schedulers(make_config, checkpoint, monkeypatch):
    keys = {"levels": [1, 0.5, 0.1], "video_shift": 6, "audio_shift": 2, "step_kind": "renoise", "num_frames": 124}
    own = {"validation_num_inference_steps": 30, "validation": keys | {"prompts": ["red"], "resolution": 32}}
    trainer = assemble(make_config(own)).trainers[0]
    (request,), calls = trainer.validation_requests(), record_calls(trainer.transformer)
    assert passes_for(request) == trainer.cfg.validation_sampling_steps - 1 == 3
    del request["guidance_scales"]
    ours = trainer.generate(trainer.construct_pipeline(trainer.shared_modules, trainer.transformer), **request)
    assert len(calls) == 3

    pipeline, generator = stock_pipeline(checkpoint), torch.Generator().manual_seed(0)

    class Stock(MiniMaxH3Scheduler):
        """The stock pipeline passes on neither a list of levels nor its generator."""

        def set_timesteps(self, *_, **__):
            super().set_timesteps(sigmas=[1, 0.5, 0.1, 0])

        def step(self, *arguments, **options):
            return super().step(*arguments, generator=generator, **options)

    for name, shift in (("scheduler", 6), ("audio_scheduler", 2)):
        monkeypatch.setattr(pipeline, name, Stock(shift, stochastic_sampling=True, shift_provided_sigmas=True))
    state = pipeline(prompt="red", height=32, width=32, num_frames=124, num_inference_steps=4, generator=generator)
    torch.testing.assert_close((ours.video, ours.audio), (state.get("latents")[0], state.get("audio_latents")))


def test_an_edit_is_inverted_along_the_schedule_that_samples_it(make_config, clips):
    prompts = [{"prompt": "blue", "edit": clips / "red.mp4", "strength": 0.7}]
    keys = {"validation_prompts": prompts, "validation_levels": [1, 0.1], "validation_video_shift": 2}
    trainer = assemble(make_config(keys)).trainers[0]
    (request,), calls = trainer.validation_requests(), record_calls(trainer.transformer)
    trainer.batched_validation_forward(trainer.shared_modules.sampler(trainer.transformer), **request)
    assert [1 - call["timestep"].max().item() for call in calls] == pytest.approx([2 / 11] * passes_for(request))


def test_hooks_get_only_the_keys_that_are_set(make_config):
    plain, shifted = load_config(make_config({}, {"name": "b", "validation": {"audio_shift": 2}})).trainers
    assert plain.validation_schedule() == {"num_inference_steps": 3}
    assert shifted.validation_schedule() == {"num_inference_steps": 3, "audio_shift": 2}


def test_sample_does_not_take_two_schedules_for_the_same(make_config):
    prompted = {"validation_prompts": ["red"]}
    run = load_config(make_config(prompted, prompted | {"name": "b", "validation_video_shift": 6}))
    assign_prompts(run, [])
    assert [trainer.validation_prompts for trainer in run.trainers] == [["red"], ["red"]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"levels": []}, "levels: must start at 1"),
        ({"levels": [0.9, 0.5]}, "levels: must start at 1"),
        ({"levels": [1, 0]}, "levels: must not end with 0"),
        ({"levels": [1, 1]}, "levels: must fall"),
        ({"levels": [1, -1]}, "levels: must fall"),
        ({"levels": FLEX}, "num_inference_steps: does not fit the levels.*set it to 7"),
        ({"video_shift": 0}, "video_shift: must be at least"),
        ({"step_kind": "lcm"}, "step_kind: 'lcm' is not a choice"),
        ({"step_kind": "renoise", "prompts": [{"prompt": "a", "edit": "a.mp4"}]}, "step_kind: .*cannot be retraced"),
    ],
)
def test_a_wrong_schedule_names_its_key(make_config, keys, message):
    with pytest.raises(ConfigError, match=rf"trainers\.0\.validation.{message}"):
        load_config(make_config({"validation": keys}))


@pytest.mark.parametrize(
    "schedule",
    [
        {},
        {"levels": [0.5]},
        {"levels": [1], "num_inference_steps": 3},
        {"levels": [1], "video_shift": 0},
        {"levels": [1], "step_kind": "lcm"},
    ],
)
def test_the_sampler_refuses_a_wrong_schedule(schedule):
    with pytest.raises(ValueError, match=r"levels|shift|step_kind"):
        denoised(toy_sampler(), **schedule)


def test_samples_flags_replace_the_runs_schedule(make_config, tmp_path, monkeypatch):
    own = {"validation_prompts": ["red"], "validation_levels": [1, 0.1], "validation_audio_shift": 2, "num_frames": 5}
    (tmp_path / "run.yaml").write_text(to_yaml(make_config(own)))
    command, seen, denoise = ["sample", "--config", str(tmp_path / "run.yaml"), "--step", "0"], [], Sampler.denoise

    def noting(self, text, **options):
        seen.append(options)
        return denoise(self, text, **options)

    monkeypatch.setattr(Sampler, "denoise", noting)
    assert main([*command, "--levels", "1,0.5,1e-05", "--video-shift", "6", "--step-kind", "renoise"]) == 0
    wanted = {"levels": [1, 0.5, 1e-5], "video_shift": 6, "audio_shift": 2, "step_kind": "renoise"}
    assert seen[0].items() >= wanted.items()
    assert main([*command, "--passes", "1", "--audio-shift", "4"]) == 0
    assert (seen[1]["num_inference_steps"], seen[1]["audio_shift"], "levels" in seen[1]) == (2, 4, False)
    assert main([*command, "--passes", "0"]) == main([*command, "--levels", "0.5"]) == 2
