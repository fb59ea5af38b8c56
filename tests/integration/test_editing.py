"""Editing LoRAs from end to end: what a step is given, what the commands sample, and what a run shows."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from examples.research.draw_data import draw_paths
from h3core import Clip, ConfigError, TrainingError, load_config, sample, train
from h3core.cli import main
from h3core.data.cache import Cache
from h3core.data.dataset import Draw
from h3core.data.scan.prompts import inspect_prompts, read_prompts
from h3core.engine.planning.sizes import sample_sizes
from h3core.engine.runner.batches import media_rows
from h3core.geometry import Geometry
from h3core.media.write import write_mp4
from h3core.mini import draw_scene, scorer, world
from h3core.packing import audio_to_rows, video_to_rows
from h3core.sampling import Sampler
from tests.integration.test_tasks import picture, voice
from tests.support import assemble, read_metrics, record_calls, stock_only, stock_pipeline
from tests.trainers.support import assert_same_loss, moved, mse, outputs

pytestmark = pytest.mark.usefixtures("shared_cache")
PATCH, CALLS = (1, 2, 2), []


def grey(frames):
    CALLS.append(len(frames))
    return frames.mean(axis=-1, keepdims=True).astype(np.uint8).repeat(3, axis=-1)


def flat(frames):
    return frames[..., 0]


def test_guides_are_made_from_the_clip_by_their_shares_cached_and_planned_for(
    make_config, caplog, monkeypatch, tmp_path
):
    CALLS.clear()
    monkeypatch.setenv("H3CORE_CACHE", str(tmp_path / "cache"))
    shares = {"start": 0.2, "frame": 0.3, "sound": 0.1, f"{__name__}:grey": 0.2}
    config = make_config({"guide_from": shares, "guide_start_frames": 5, "guide_dropout": 0.5})
    (trainer,) = assemble(config).trainers
    assert "No guide `sound` can be made of mute.mp4" in caplog.text
    dataset, seen = trainer.load_dataset(), Counter()
    for seed in range(600):
        drawn = dataset[Draw(0, seed)]
        for guide in drawn.conditions:
            frames = 0 if guide.video is None else guide.video.shape[1]
            seen[frames, 0 if guide.audio is None else guide.audio.shape[-1], guide.frame > 0] += 1
            assert guide.audio is None or torch.equal(guide.audio, drawn.audio[..., : guide.audio.shape[-1]])
        assert torch.equal(drawn.text.embeds, dataset[0].text.embeds)  # the text encoder never sees a guide
    expected = {(2, 8, False): 60, (1, 0, True): 90, (0, 37, False): 30, (7, 0, False): 60}
    assert seen == pytest.approx(expected, abs=22)
    size = next(iter(sample_sizes(trainer, "encoded", 0)))
    largest = max(media_rows(dataset[Draw(0, seed)], Geometry()) for seed in range(100))
    assert size.media_rows(Geometry()) == media_rows(size.blank_sample(Geometry()), Geometry()) == largest
    assert CALLS.count(22) == 3
    assemble(config)
    assert CALLS.count(22) == 3


@pytest.mark.parametrize("part", ["start", "end", "box", "mask", "sound", "picture"])
def test_given_rows_are_clean_and_get_no_loss_also_under_the_guidance_loss(make_config, tmp_path, part):
    keys = {f"given_{part}": 1.0, "guidance_loss_scale": 2, "audio_anchor_weight": 1}
    if part == "mask":
        (tmp_path / "masks").mkdir()
        Image.fromarray(np.tile(np.uint8([0, 255]).repeat(32), (64, 1))).save(tmp_path / "masks" / "blue.png")
        keys["inpaint_mask_dir"] = tmp_path / "masks"
    trainer = moved(make_config(keys))
    drawn, calls = trainer.load_dataset()[0], record_calls(trainer.transformer)
    trainer.forward_step(drawn, trainer.shared_modules)
    blank, own = list(calls)
    assert torch.equal(blank["hidden_states"], own["hidden_states"])
    times = own["timestep"][own["timestep_indices"]]
    video, audio = times[own["video_indices"]] > 0.9989, times[own["audio_indices"]] == 1
    frames, sound = video.view(7, 4), audio.view(2, 37)
    if part == "box":
        assert (frames == frames[0]).all()
        assert frames[0].sum() == 3
    else:
        expected = {"start": frames[:2], "end": frames[-2:], "mask": frames[:, ::2], "sound": frames[:0]}.get(
            part, frames
        )
        assert expected.all()
        assert expected.numel() == video.sum()
    expected = {"start": sound[:, :8], "end": sound[:, 28:], "picture": sound[:, :0]}.get(part, sound)
    assert expected.all()
    assert expected.numel() == audio.sum()
    clean = video_to_rows(drawn.video, PATCH), audio_to_rows(drawn.audio)
    torch.testing.assert_close(own["hidden_states"][0, video], clean[0][video], atol=0.01, rtol=0)
    assert torch.equal(own["audio_hidden_states"][0, audio], clean[1][audio])

    with torch.no_grad():
        unprompted = outputs(trainer.transformer, blank)
    streams = zip(
        outputs(trainer.transformer, own), unprompted, trainer.add_noise(drawn)[1:3], (video, audio), strict=True
    )
    expected = sum(mse((p + u)[~given] / 2, x.target[~given]) for p, u, x, given in streams if not given.all())
    assert_same_loss(trainer, drawn, expected)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"given_start": 0.6, "given_box": 0.6}, "add up to at most 1"),
        ({"given_mask": 0.5}, "given_mask: needs an inpaint mask"),
        ({"given_picture": 0.5, "trainer_name": "video_only"}, "a trainer with an audio loss"),
        ({"given_start": 0.5, "given_frames": [22]}, "longer than one of given_frames"),
        ({"given_start": 0.5, "given_frames": [7]}, r"given_frames: must be 17n \+ 5"),
        ({"inpaint_mask_dir": "."}, "For loss masks, use mask_dir"),
        ({"guide_from": {"strat": 0.5}}, "Did you mean 'start'"),
        ({"guide_from": {"start": 0.5}}, "no clip can give this guide"),
        ({"guide_from": {"absent:edges": 0.5}}, "cannot import 'absent'"),
        ({"guide_dropout": 0.1}, "no clip has a guide"),
        ({"guide_column": "source"}, "no clip has a guide"),
        ({"validation_held_out": 1}, "needs held-out clips"),
        ({"validation_prompts": [{"prompt": "a", "inpaint": "a.mp4"}]}, "go together"),
        ({"validation_prompts": [{"prompt": "a", "audio": "a.wav", "video": "a.mp4"}]}, "cannot be combined"),
    ],
)
def test_keys_that_cannot_work_are_refused_by_train_and_by_check(make_config, tmp_path, capsys, keys, words):
    with pytest.raises(ConfigError, match=words):
        assemble(make_config(keys))
    (tmp_path / "run.yaml").write_text(json.dumps(make_config(keys), default=str))
    assert main(["check", "--config", str(tmp_path / "run.yaml")]) == 2
    assert re.search(words.removeprefix("given_mask: ").removeprefix("given_frames: "), capsys.readouterr().err)


def test_check_lists_and_previews_the_guides_that_are_made_from_a_clip(make_config, tmp_path, capsys):
    (path := tmp_path / "run.yaml").write_text(
        json.dumps(make_config({"guide_from": {f"{__name__}:grey": 1}}), default=str)
    )
    assert main(["check", "--config", str(path), "--preview", str(tmp_path / "seen")]) == 0
    assert "3 at 64x64x22 (130 rows)" in capsys.readouterr().out
    assert np.ptp(scorer.load_clip(tmp_path / "seen" / "red-guide.mp4").frames, axis=-1).max() < 4


def test_a_guide_unlike_its_clip_does_not_make_the_base_look_broken(tmp_path, caplog):
    draw_paths(tmp_path, 2)
    trainer = {"trainer_name": "examples.from_scratch:PlainFlowTrainer", "dataset_name": tmp_path / "target"}
    trainer |= {"resolution": 64, "num_frames": 22, "guide_from": {"tests.parallel_worker:inverted": 1}}
    run = {
        "pretrained_model_name_or_path": "mini",
        "output_dir": tmp_path / "run",
        "max_train_steps": 2,
        "report_to": [],
    }
    train(run | {"trainers": [trainer]})
    assert "BROKEN" not in caplog.text
    assert caplog.text.count("have conditions (guide), but its forward_step shows the model none") == 1


def test_a_sample_whose_loss_mask_lies_within_what_is_given_is_trained_whole(make_config):
    trainer = moved(make_config({"given_box": 1.0, "guidance_loss_scale": 1}))
    corner = torch.zeros(1, 4, 4)
    corner[:, :2, :2] = 1
    examples = [
        trainer.apply_objectives(trainer.add_noise(replace(trainer.load_dataset()[0], mask=corner, seed=seed)))
        for seed in range(12)
    ]
    assert all(example.video.mask.any() for example in examples)
    assert {example.video.row_times is None for example in examples} == {True, False}


def test_what_a_prompts_files_lose_is_named(tmp_path, caplog):
    def inspect(**files):
        caplog.clear()
        inspect_prompts(read_prompts([{"prompt": "a", **files}]), (39, 64, 64), Geometry(), Cache(None))
        return caplog.text

    draw_scene(short := tmp_path / "short.mp4", SCENE, num_frames=21)
    write_mp4(cut_off := tmp_path / "cut.mp4", Clip(world.draw_frames(SCENE, 39), world.draw_sound(SCENE, 24)))
    for name, rows in (("thin", 6), ("wide", 32)):
        Image.fromarray(np.tile(np.uint8(np.arange(64) < rows)[:, None] * 255, 64)).save(tmp_path / f"{name}.png")
    assert "Only the first 5 of the 21 frames of the guide" in inspect(guides=[short])
    assert "only its last 5 frames are given" in inspect(extend=short)
    assert "all of the sound is generated" in inspect(inpaint=cut_off, mask=tmp_path / "wide.png")
    with pytest.raises(ConfigError, match="its white is too thin"):
        inspect(inpaint=short, mask=tmp_path / "thin.png")


def test_a_function_that_returns_other_frames_and_a_trainer_that_gives_nothing_are_named(make_config, tmp_path):
    with pytest.raises(Exception, match=r"flat must return a uint8 array of the shape that it gets"):
        assemble(make_config({"guide_from": {f"{__name__}:flat": 1}}))
    with pytest.raises(ConfigError, match="given_box: would be ignored"):
        train(make_config({"given_box": 0.5, "trainer_name": "examples.from_scratch:PlainFlowTrainer"}))
    (tmp_path / "p.txt").write_text("red")
    keys = {"media": "prompts", "dataset_name": tmp_path / "p.txt"}
    with pytest.raises(TrainingError, match="A prompt alone has nothing to train toward"):
        train(make_config(keys, output_dir=tmp_path / "prompts"))


def test_preservation_in_ref2va_beside_guides_is_the_stock_base_with_references(make_config, tmp_path, checkpoint):
    for name in ("red", "blue", "mute"):
        picture(tmp_path / "faces" / f"{name}.png", 32, 32 + len(name))
    keys = {"task": "ref2va", "reference_dirs": [tmp_path / "faces"], "reference_sizes": "comfyui", "num_frames": 5}
    keys |= {
        "preservation": {"share": 0.5, "prompts": ["circle"], "num_inference_steps": 2},
        "guide_from": {"frame": 1},
    }
    config = make_config(keys, optimizer={"learning_rate": 0.01})
    lines = read_metrics(train(config).output_dir)
    assert ["audio_video/preservation_video_loss" in line for line in lines] == [False, True]

    trainer = moved(config)
    own, (preservation,) = trainer.load_dataset()[0], [c for c in trainer.keyed_components if c.stage == "sample"]
    assert [condition.kind for condition in own.conditions] == ["guide", "image"]
    preservation.start([])
    swapped = replace(preservation.swap(own, 0), swapped=True)
    assert [condition.kind for condition in swapped.conditions] == ["image"]
    assert (swapped.text.tags == 0).any()  # the text encoder has seen the reference
    inputs, base = trainer.pack(trainer.add_noise(swapped)), stock_pipeline(checkpoint, "ref2va").transformer_ref
    ours, theirs = outputs(trainer.transformer, inputs), base(**stock_only(inputs), return_dict=False)
    expected = mse(ours[0][-8:], theirs[0][0, -8:].detach()) + mse(ours[1], theirs[1][0].detach())
    assert_same_loss(trainer, swapped, 2 * expected)


def test_the_samplers_steps_are_examples_that_lead_to_its_result(make_config):
    trainer = moved(make_config({"num_frames": 5}))
    drawn, sampler = trainer.load_dataset()[0], trainer.shared_modules.sampler(trainer.transformer)
    reached, size = [], {"height": 64, "width": 64, "num_frames": 5, "num_inference_steps": 4}
    result = sampler.denoise(drawn.text, seed=drawn.seed, callback=lambda _, latents: reached.append(latents), **size)
    examples = list(sampler.examples(drawn, 4))
    assert [example.level for example in examples] == pytest.approx([1, 2 / 3, 1 / 3])
    for example, latents in zip(examples[1:], reached, strict=False):
        assert torch.equal(example.video.rows.cpu(), video_to_rows(latents.video, PATCH))
        assert example.video.rows.device == trainer.transformer.device
        assert trainer.compute_loss(example, *trainer.predict(example)) < 1e-10
    torch.testing.assert_close(vars(sampler.denoise_like(drawn, 4)), vars(result), atol=1e-5, rtol=0)


SCENE = world.Scene("green", "triangle", "sideways", "high", lane=9, phase=5)


def test_sample_gives_the_model_each_kind_of_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    draw_scene("clip.mp4", SCENE, num_frames=30)
    Image.fromarray(np.tile(np.uint8([0, 255]).repeat(32), (64, 1)).T).save("lower.png")
    trainer = {"trainer_name": "audio_video", "dataset_name": "none", "resolution": 64, "num_frames": 22}
    config = {"pretrained_model_name_or_path": "mini", "output_dir": "run"}
    Path("run.yaml").write_text(json.dumps(config | {"trainers": [trainer | {"validation_num_inference_steps": 3}]}))
    asked, denoise = [], Sampler.denoise

    def noting(*arguments, **named):
        asked.append(named | {"result": denoise(*arguments, **named)})
        return asked[-1]["result"]

    monkeypatch.setattr(Sampler, "denoise", noting)

    def run(*flags):
        assert main(["sample", "--config", "run.yaml", "--step", "0", "--prompt", "a red circle", *flags]) == 0
        source, result = (scorer.load_clip(name) for name in capsys.readouterr().out.split() if name.endswith(".mp4"))
        return source.frames.astype(float), result

    def first_frame_of(frames):
        return min(range(26), key=lambda first: np.abs(frames[:5] - drawn[first : first + 5].astype(float)).mean())

    drawn = world.draw_frames(SCENE, 30)
    source, result = run("--extend", "clip.mp4", "--extend-frames", "5")
    assert first_frame_of(source) == first_frame_of(result.frames) == 25
    assert source[5:].mean() < 2
    source, result = run("--inpaint", "clip.mp4", "--mask", "lower.png")
    kept = torch.isclose(asked[-1]["result"].video, asked[-1]["given"].video, atol=1e-5, rtol=0).all(dim=0)
    assert (kept[:, :2].all(), kept[:, 2:].any(), first_frame_of(source)) == (True, False, 0)
    assert source[:, 36:].mean() < 2
    assert scorer.read_clip(result).pitch == "high"
    assert scorer.read_clip(run("--video", "clip.mp4")[1]).shows(colour="green", shape="triangle")
    assert asked[-1]["given"].audio_mask is None
    assert scorer.read_clip(run("--audio", voice(Path("high.wav"), 22))[1]).pitch == "high"
    assert asked[-1]["given"].video_mask is None
    source, _ = run("--guide", "clip.mp4", "--guide-frame", "-12", "--guide", "lower.png")
    found = [
        (guide.frame, guide.video.shape[1], guide.audio is not None and guide.audio.shape[-1])
        for guide in asked[-1]["guides"]
    ]
    assert found == [(10, 2, 20), (0, 1, False)]
    assert first_frame_of(source[10:]) == 0
    with pytest.raises(ConfigError, match="frame 22 lies outside"):
        sample("run.yaml", step=0, prompts=[{"prompt": "a", "guides": [{"path": "clip.mp4", "frame": 22}]}])
    with pytest.raises(SystemExit):
        main(["sample", "--config", "run.yaml", "--guide-frame", "3"])


@pytest.mark.parametrize(
    ("recipe", "node"), [("edit_lora", "MiniMaxH3AddGuide"), ("extend_lora", "SetLatentNoiseMask")]
)
def test_from_a_folder_to_a_run_that_shows_source_result_and_target(tmp_path, monkeypatch, recipe, node):
    monkeypatch.chdir(tmp_path)
    draw_paths(Path("my pairs"), 10)
    dataset = "my pairs" if recipe == "edit_lora" else "my pairs/target"
    assert main(["init", dataset, "--recipe", recipe, "--model", "mini"]) == 0
    small = ["resolution=64", "num_frames=22", "validation_num_inference_steps=2", "health_samples=1"]
    result = train("run.yaml", ["max_train_steps=2", "report_to=[]", *(f"trainers.0.{key}" for key in small)])
    folder = result.output_dir / "validation" / "audio_video" / "step-2"
    (title,) = json.loads((folder / "titles.json").read_text()).values()
    name = title.removeprefix("source, result, target of ").partition(",")[0]
    assert "validation/audio_video/step-2/sample-00.mp4" in (result.output_dir / "report.html").read_text()
    assert node in (result.output_dir / "README.md").read_text()

    with av.open(folder / "sample-00.mp4") as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    source, _, target = np.split(frames.astype(float), 3, axis=2)
    real = scorer.load_clip(f"my pairs/target/{name}").frames
    shown = scorer.load_clip(f"my pairs/source/{name}").frames if recipe == "edit_lora" else real
    assert np.abs(target - real).mean() < 5
    assert np.abs(source - shown)[:4].mean() < 5
    assert len([file for file in sample(result.output_dir) if file.suffix == ".mp4"]) == 1


def test_init_says_how_to_lay_out_pairs(clips, tmp_path, capsys):
    assert main(["init", str(clips), "--recipe", "edit_lora", "--output", str(tmp_path / "run.yaml")]) == 2
    assert "neither the folders source/ and target/" in capsys.readouterr().err
    assert load_config({"extends": "edit_lora"}).trainers[0].guide_dir.endswith("source")
