"""Guides and given rows, against what ComfyUI's own model and sampler computed."""

import json
from dataclasses import replace

import pytest
import torch
from diffusers import MiniMaxH3Scheduler
from safetensors import safe_open
from safetensors.torch import load_file

from h3core import Sample
from h3core.custom_modules import ConfigurableH3Transformer
from h3core.flow import Noised
from h3core.geometry import Geometry
from h3core.given import with_given
from h3core.mini import MINI_FOLDER
from h3core.packing import Condition, Guide, Text, audio_to_rows, condition_rows, video_to_rows
from h3core.sampling import Given, Latents, Sampler
from h3core.trainers import Example
from tests.support import SHARED, record_calls

FOLDER, PATCH = SHARED / "comfy-guides", (1, 2, 2)
pytestmark = [pytest.mark.skipif(not FOLDER.is_dir(), reason="needs ComfyUI's recorded cases"), pytest.mark.quick]


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).norm() <= 1e-5 * expected.norm()


def read_case(number):
    (path,) = FOLDER.glob(f"{number:02d}_*.safetensors")
    with safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["case"])
    case = load_file(path)
    model = ConfigurableH3Transformer.from_pretrained(MINI_FOLDER, subfolder=about["transformer"], dtype=torch.float32)
    guides = [
        Guide(case.get(f"guide.{index}.video"), case.get(f"guide.{index}.audio"), int(case[f"guide.{index}.frame"]))
        for index in range(len(about["guides"]))
    ]
    masks = case.get("mask.video_offered"), case.get("mask.audio_offered")
    given = Given(case["clean.video"], case["clean.audio"], *masks) if masks != (None, None) else None
    return about, case, model, guides, given


@pytest.mark.parametrize("number", range(12))
def test_a_training_example_has_comfyuis_rows_positions_times_and_velocities(number):
    about, case, model, conditions, given = read_case(number)
    rows = condition_rows(conditions, PATCH, torch.Generator().manual_seed(about["seed"]))
    if "reference.0.video" in case:  # h3core draws a reference's noise as diffusers does
        conditions.append(Condition("image", case["reference.0.video"]))
        rows[0].append(video_to_rows(0.999 * conditions[-1].video + 0.001 * case["reference.0.video_noise"], PATCH))
    text = Text(case["text.embeds"], case["text.tags"])
    sample = Sample("", "", case["clean.video"], case["clean.audio"], text, True, 0, conditions=tuple(conditions))
    to_rows = {"video": lambda latents: video_to_rows(latents, PATCH), "audio": audio_to_rows}
    video, audio = (
        Noised(of(case[f"noisy.{n}"]), of(case[f"clean.{n}"] - case[f"noise.{n}"]), float(1 - case[f"sigma.{n}"]))
        for n, of in to_rows.items()
    )
    example = Example(sample, video, audio, 0.0, rows)
    example = with_given(example, given, PATCH) if given else example
    inputs = example.pack(PATCH, torch.device("cpu"))

    assert_near(inputs["hidden_states"][0], case["rows.video"])
    assert_near(inputs["audio_hidden_states"][0], case["rows.audio"])
    torch.testing.assert_close(inputs["position_ids"], case["rows.position_ids"], atol=1e-9, rtol=0)
    torch.testing.assert_close(inputs["timestep"][inputs["timestep_indices"]], case["rows.times"], atol=1e-6, rtol=0)
    assert inputs["token_tags"].tolist() == case["rows.tags"].tolist()
    for name in ("text", "video", "audio"):
        assert inputs[f"{name}_indices"].tolist() == case[f"rows.{name}_indices"].tolist()
    spans = [[part.in_sequence.start, part.in_sequence.stop] for part in inputs["layout"].segments]
    assert spans == [span for _, *span in about["order"]]
    with torch.no_grad():
        predicted = example.predict(model, inputs)
    for (name, of), velocity, stream in zip(to_rows.items(), predicted, example[1:3], strict=True):
        assert_near(velocity[0], of(case[f"velocity.{name}"]))
        if stream.mask is not None:  # given rows get no loss
            assert stream.mask[:, 0].tolist() == case[f"mask.{name}_rows"].tolist()
            wrong_where_given = stream.target + 5 * (stream.mask == 0)
            assert replace(stream, weight=1).error(wrong_where_given[None]) == 0


@pytest.mark.parametrize("number", [1, 7, 8, 9, 11])
def test_the_sampler_gives_comfyuis_samples(number):
    about, case, model, guides, given = read_case(number)
    schedulers = (MiniMaxH3Scheduler.from_pretrained(MINI_FOLDER / name) for name in ("scheduler", "audio_scheduler"))
    calls = record_calls(model)
    result = Sampler(model, *schedulers, Geometry(), decode=None).denoise(
        Text(case["text.embeds"], case["text.tags"]),
        seed=about["seed"],
        height=about["height"],
        width=about["width"],
        num_frames=about["frames"],
        num_inference_steps=5,
        start=Latents(case["noise.video"], case["noise.audio"]),
        guides=guides,
        given=given,
    )
    assert_near(result.video, case["sample.final_video"])
    assert_near(result.audio, case["sample.final_audio"])
    times = torch.stack([call["timestep"][call["timestep_indices"]] for call in calls])
    torch.testing.assert_close(times, case["sample.times"], atol=1e-6, rtol=0)
    last = video_to_rows(case["sample.last_input_video"], PATCH)
    assert_near(calls[-1]["hidden_states"][0, -len(last) :], last)
