"""Keyframes, references, masks and sound alone. The stock pipeline says what the transformer must be handed."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import references as stock
from PIL import Image

from h3core import Clip, ConfigError, DataError, load_config, preprocess, sample, train
from h3core.cli import main
from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.dataset import Draw
from h3core.data.items import decode
from h3core.data.scan.prompts import ValidationPrompt, inspect_prompts
from h3core.data.scan.survey import survey
from h3core.engine.planning.sizes import sample_sizes
from h3core.geometry import Geometry
from h3core.media.write import wav_bytes, write_mp4
from h3core.mini import world
from tests.support import assemble, draw_clip, random_inputs, read_metrics, record_calls, stock_only, stock_pipeline

PROMPT = "a red circle"
SCENE = world.Scene("blue", "square", "vertically", "high")


def noise(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, (*shape, 3), dtype=np.uint8)


def picture(path, height=50, width=70):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(height, width)).save(path)
    return str(path)


def voice(path, frames=30):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(wav_bytes(world.draw_sound(SCENE, frames), 32_000))
    return str(path)


def film(path, frames=73, sound=True):
    write_mp4(path, Clip(noise(frames, 48, 80), world.draw_sound(SCENE, frames) if sound else None), lossless=True)
    return str(path)


def stock_references(paths):
    classes = {"png": stock.MiniMaxH3ImageReference, "mp4": stock.MiniMaxH3VideoReference}
    return [classes.get(path[-3:], stock.MiniMaxH3AudioReference).from_file(path) for path in paths]


def survey_of(make_config, **trainer):
    return survey(load_config(make_config(trainer)).trainers[0], Geometry(), Cache(None))


def assert_same_step(trainer, drawn, pipeline, transformer, **request):
    """At the base level 0.75, which is the second of 5 steps. Noise aside, every input must be the stock one."""
    ours, theirs = record_calls(trainer.transformer), record_calls(transformer)
    noised = trainer.add_noise(drawn, level=0.75)
    trainer.predict(noised)
    trainer.consult(noised, blank=True)
    for call, prompt in zip(ours, (PROMPT, " "), strict=True):
        pipeline(prompt=prompt, height=64, width=64, num_frames=124, num_inference_steps=5, output=[], **request)
        expected = theirs[-3]
        for name, stream, slack in (("hidden_states", noised.video, 0.01), ("audio_hidden_states", noised.audio, 1e-5)):
            mine, given = (inputs.pop(name)[:, : -len(stream.rows)] for inputs in (call, expected))
            torch.testing.assert_close(mine, given, atol=slack, rtol=0)  # two draws of 0.001 x noise
            assert name != "hidden_states" or (mine - given).std().item() == pytest.approx(2**0.5 / 1000, rel=0.2)
        torch.testing.assert_close(call, expected)


@pytest.mark.parametrize("choice", ["first", "last", "both"])
def test_a_keyframe_step_builds_the_stock_inputs(make_config, checkpoint, tmp_path, choice):
    draw_clip(tmp_path / "data" / "a.mp4", PROMPT, 130)
    options = {"dataset_name": tmp_path / "data", "num_frames": 124, "task": "fl2va", "keyframes": {choice: 1}}
    trainer = assemble(make_config(options)).trainers[0]
    frames = decode(trainer.survey.train[0], trainer.shared_modules.geometry).frames
    images = {
        "image": frames[0] if choice != "last" else None,
        "last_image": frames[123] if choice != "first" else None,
    }
    pipeline = stock_pipeline(checkpoint, "fl2va")
    request = {name: Image.fromarray(frame) for name, frame in images.items() if frame is not None}
    assert_same_step(trainer, trainer.load_dataset()[Draw(0, 5)], pipeline, pipeline.transformer, **request)


def test_a_reference_step_builds_the_stock_inputs_in_the_manifests_order(make_config, checkpoint, tmp_path):
    draw_clip(tmp_path / "a.mp4", None, 124)
    files = [voice(tmp_path / "v.wav"), film(tmp_path / "long.mp4", 130), picture(tmp_path / "p.png")]
    files += [film(tmp_path / "mute.mp4", 30, sound=False), picture(tmp_path / "q.png", 200, 64)]
    (tmp_path / "m.jsonl").write_text(json.dumps({"video": "a.mp4", "caption": PROMPT, "references": files}))
    options = {"dataset_name": tmp_path / "m.jsonl", "num_frames": 124, "task": "ref2va"}
    trainer, pipeline = assemble(make_config(options)).trainers[0], stock_pipeline(checkpoint, "ref2va")
    drawn = trainer.load_dataset()[0]
    assert_same_step(trainer, drawn, pipeline, pipeline.transformer_ref, references=stock_references(files))
    rows = trainer.pack(trainer.add_noise(drawn))["layout"].num_rows
    assert next(iter(sample_sizes(trainer, "encoded", 0))).rows(trainer.shared_modules.geometry) == rows


@pytest.mark.parametrize("task", ["fl2va", "ref2va"])
def test_validation_with_files_equals_the_stock_pipeline(make_config, checkpoint, tmp_path, task):
    files = {"first_frame": picture(tmp_path / "a.png"), "last_frame": picture(tmp_path / "b.png", 90, 41)}
    theirs = {"image": Image.open(files["first_frame"]), "last_image": Image.open(files["last_frame"])}
    if task == "ref2va":
        files = {"references": [film(tmp_path / "r.mp4", 73), files["first_frame"], voice(tmp_path / "v.wav")]}
        theirs = {"references": stock_references(files["references"])}
    options = {"task": task, "validation_prompts": [{"prompt": PROMPT, **files}], "validation_num_frames": 124}
    trainer = assemble(make_config(options | {"validation_guidance_scales": [2]}), trains=False).trainers[0]
    sampler, pipeline = (
        trainer.construct_pipeline(trainer.shared_modules, trainer.transformer),
        stock_pipeline(checkpoint, task),
    )
    shape = {"height": 64, "width": 64, "num_frames": 124, "num_inference_steps": 2}
    prompted, blank = (
        pipeline(prompt=text, generator=torch.Generator().manual_seed(3), **shape, **theirs) for text in (PROMPT, " ")
    )
    for scale in (1, 2):  # one step, so linear in the scale
        ours = trainer.generate(sampler, PROMPT, scale, trainer.requests[0].conditions, seed=3, **shape)
        for name, latents in (("latents", ours.video[None]), ("audio_latents", ours.audio)):
            torch.testing.assert_close(latents, blank.get(name).lerp(prompted.get(name), scale), atol=1e-4, rtol=0)


@pytest.mark.parametrize("frames", [1, 5, 22, 124])
def test_a_73_frame_reference_stays_whole_however_short_the_preview(make_config, tmp_path, frames):
    prompt = {"prompt": PROMPT, "references": [film(tmp_path / "r.mp4", 73)]}
    config = make_config({"task": "ref2va", "validation_prompts": [prompt], "validation_num_frames": frames})
    for _ in ("with the file", "from the cache alone"):
        trainer = assemble(config, trains=False).trainers[0]
        (reference,) = trainer.shared_modules.conditions(trainer.requests[0].conditions)
        assert (reference.video.shape[1], reference.audio.shape[2]) == (22, 122)
        (tmp_path / "r.mp4").unlink(missing_ok=True)


@pytest.mark.parametrize("lora", [{"rank": 4}, None])
def test_ref2va_trains_the_other_partition_and_stock_loads_it(make_config, checkpoint, tmp_path, lora):
    for name in ("red", "blue", "mute"):
        reference = picture(tmp_path / "refs" / f"{name}.png")
    options = {"task": "ref2va", "reference_dirs": [tmp_path / "refs"]}
    config = make_config(options, lora=lora, optimizer={"learning_rate": 0.01}, memory={})
    result, pipeline, inputs = train(config), stock_pipeline(checkpoint, "ref2va"), random_inputs()
    before = pipeline.transformer_ref(**stock_only(inputs)).sample
    if lora:
        pipeline.load_lora_weights(str(result.output_dir), use_safetensors=True)
        theirs, ours = pipeline.transformer_ref, assemble(config, result.output_dir).transformer
        torch.testing.assert_close(theirs(**stock_only(inputs)).sample, ours(**inputs).sample)
    else:
        assert result.transformer == result.output_dir / "transformer_ref"
        theirs = type(pipeline.transformer_ref).from_pretrained(result.transformer)
        assert (theirs.proj_in.weight - pipeline.transformer_ref.proj_in.weight).abs().max() < 0.021  # two steps
    assert not torch.allclose(theirs(**stock_only(inputs)).sample, before, atol=1e-3)
    assert main(["sample", str(result.output_dir), "--prompt", "red", "--reference", reference]) == 0
    assert "image mute.png 64x96x1" in next(result.output_dir.glob("samples/**/titles.json")).read_text()


def test_keyframes_are_mixed_by_their_shares_and_files_replace_the_clips_own(make_config, tmp_path):
    picture(tmp_path / "firsts" / "blue.png", 128, 256)
    options = {"task": "fl2va", "keyframes": {"first": 0.5, "both": 0.2}, "first_frame_dir": tmp_path / "firsts"}
    trainer = assemble(make_config(options)).trainers[0]
    dataset = trainer.load_dataset()
    drawn = Counter(tuple(c.kind for c in dataset[Draw(0, seed)].conditions) for seed in range(300))
    assert {kinds: n / 300 for kinds, n in drawn.items()} == pytest.approx(
        {("first",): 0.5, ("first", "last"): 0.2, (): 0.3}, abs=0.06
    )
    assert [[s.path[-8:] for s in item.conditions] for item in trainer.survey.train[:2]] == [
        ["blue.png", "blue.mp4"],
        ["mute.mp4", "mute.mp4"],
    ]


def test_references_are_found_by_name_and_kept_to_the_limits(make_config, tmp_path):
    data = tmp_path / "data"
    for name in ("ok", "none", "many", "sound", "short"):
        draw_clip(data / f"{name}.mp4")
    for name in ("ok/10", "ok/2", "ok", *(f"many/{n}" for n in range(10))):
        picture(data / "faces" / f"{name}.png")
    film(data / "faces" / "short.mp4", 12)
    for name in ("ok", "sound"):
        voice(tmp_path / "voices" / f"{name}.wav")
    found = survey_of(
        make_config, dataset_name=data, task="ref2va", reference_dirs=[tmp_path / "voices", data / "faces"]
    )
    (item,) = found.train
    assert [source.path.rpartition("/")[2] for source in item.conditions] == ["ok.wav", "ok.png", "2.png", "10.png"]
    assert item.conditions[1].size == (2048, 2880)
    reasons = dict(found.skipped)
    expected = {
        "none": "no reference",
        "many": "H3 takes at most 9",
        "sound": "only references are sound",
        "short": "needs 22",
    }
    assert len(reasons) == 4
    assert all(text in reasons[f"{name}.mp4"] for name, text in expected.items())


@pytest.mark.parametrize("cell", ["p.png|v.wav", '"[""p.png"", ""v.wav""]"', '"p.png\n v.wav"'])
def test_a_csv_cell_lists_references(make_config, tmp_path, cell):
    draw_clip(tmp_path / "a.mp4"), picture(tmp_path / "p.png"), voice(tmp_path / "v.wav")
    (tmp_path / "m.csv").write_text(f"video,references\na.mp4,{cell}\n")
    (item,) = survey_of(make_config, dataset_name=tmp_path / "m.csv", task="ref2va").train
    assert [source.kind for source in item.conditions] == ["image", "audio"]


@pytest.mark.parametrize(
    ("trainers", "key"),
    [
        ([{"reference_dirs": ["x"]}], "trainers.0.reference_dirs"),
        ([{"task": "fl2va", "keyframes": {"first": 0.8, "last": 0.3}}], "trainers.0.keyframes"),
        ([{"task": "fl2va", "keyframes": {"frist": 1}}], "trainers.0.keyframes.frist"),
        ([{}, {"task": "ref2va"}], "trainers.1.task"),
        ([{"task": "ref2va", "validation_prompts": ["text alone"]}], "trainers.0.validation_prompts.0"),
        ([{"validation_prompts": [{"prompt": "a", "first_frame": "absent.png"}]}], "trainers.0.validation_prompts.0"),
        ([{"validation_prompts": [{"first_frame": "a.png"}]}], "trainers.0.validation_prompts.0.prompt"),
        ([{"mask_dir": "absent"}], "trainers.0.mask_dir"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(make_config, trainers, key):
    with pytest.raises(ConfigError) as caught:
        train(make_config(*trainers))
    assert caught.value.key == key


def test_masks_follow_the_latents_in_space_and_time(make_config, tmp_path):
    moving = np.zeros((22, 128, 128, 3), np.uint8)
    moving[0, :32], moving[5:9, :, 96:], moving[18:20] = 255, 255, 255
    write_mp4(tmp_path / "masks" / "blue.mp4", Clip(moving), lossless=True)
    Image.fromarray(moving[5]).save(tmp_path / "masks" / "red.png")
    trainer = assemble(make_config({"mask_dir": tmp_path / "masks"})).trainers[0]
    blue, mute, red = (trainer.load_dataset()[index] for index in range(3))
    expected = torch.zeros(7, 4, 4)
    expected[0, 0], expected[2, :, 3], expected[6] = 1, 1, 0.5
    torch.testing.assert_close(blue.mask, expected, atol=0.02, rtol=0)
    assert mute.mask is None

    noised = trainer.add_noise(red)
    wrong = torch.zeros_like(red.video)
    wrong[..., :3], wrong[..., 3] = 100, 2
    prediction = noised.video.target + wrong.view(24, 7, 2, 2, 2, 2).permute(1, 2, 4, 0, 3, 5).reshape(-1, 96)
    assert noised.video.error(prediction[None]).item() == pytest.approx(4)


def test_masks_that_would_mislead_are_refused(make_config, clips, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    Image.new("L", (64, 64)).save(masks / "red.png")
    Image.new("RGBA", (64, 64), (255, 255, 255, 0)).save(masks / "blue.png")
    Image.new("L", (64, 32), 255).save(masks / "mute.png")
    reasons = dict(survey_of(make_config, mask_dir=masks).skipped)
    assert all(
        text in reasons[f"{name}.mp4"] for name, text in {"red": "black", "blue": "transp", "mute": "shape"}.items()
    )


def test_sound_alone_trains_the_sound_alone(make_config, tmp_path):
    data = tmp_path / "data"
    voice(data / "talk.wav", 50), (data / "talk.txt").write_text("a voice")
    draw_clip(data / "dubbed.mp4", sound=False), voice(data / "dubbed.wav")
    found = survey_of(make_config, dataset_name=data, long_clips="windows")
    assert [(item.file, item.has_video) for item in found.train] == [("dubbed.mp4", True), *[("talk.wav", False)] * 2]
    clip = decode(found.train[2], Geometry())
    np.testing.assert_allclose(clip.sound[:, :9000], world.draw_sound(SCENE, 50)[:, 29333:38333], atol=1e-3)
    assert not clip.frames.any()

    (tmp_path / "m.csv").write_text("audio,caption\ndata/talk.wav,a voice\n")
    line = read_metrics(train(make_config({"dataset_name": tmp_path / "m.csv"})).output_dir)[0]
    assert line["loss"] == line["audio_video/audio_loss"]
    assert "audio_video/video_loss" not in line
    with pytest.raises(DataError, match="no audio loss"):
        preprocess(make_config({"trainer_name": "video_only", "dataset_name": data / "talk.wav"}))


def test_an_edit_shows_its_source_first(make_config, clips):
    prompt = {"prompt": "blue", "edit": str(clips / "red.mp4"), "strength": 0.5}
    files = sample(make_config({"validation_num_frames": 39}), prompts=[prompt], step=0)
    titles = list(json.loads(files[0].with_name("titles.json").read_text()).values())
    assert titles == ["source red.mp4: a red circle bounces", "seed 0, guidance 1, edited at strength 0.5: blue"]


def test_inversion_retraces_the_samplers_steps(make_config):
    trainer = assemble(make_config({"task": "fl2va"})).trainers[0]
    sampler, clip = trainer.construct_pipeline(trainer.shared_modules, trainer.transformer), trainer.load_dataset()[0]
    shared = {"seed": 0, "num_inference_steps": 9, "strength": 0.5}

    def miss(passes):
        start = sampler.invert(clip, clip.text, passes=passes, conditions=clip.conditions, **shared)
        assert (start.video - clip.video).std() > 0.2
        back = trainer.generate(sampler, clip, start=start, height=64, width=64, num_frames=22, **shared)
        return max((back.video - clip.video).abs().max(), (back.audio - clip.audio).abs().max())

    assert miss(1) > 0.05
    assert miss(12) < 0.005


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [
        ({}, [(2048, 2048), (2048, 2048), (2048, 6144), (768, 960), (768, 1344)]),
        ({"reference_sizes": "comfyui"}, [(512, 512), (640, 640), (352, 1088), (256, 320), (768, 1344)]),
        (
            {"reference_sizes": "comfyui", "reference_image_short_edge": 1024},
            [(512, 512), (1024, 1024), (512, 1504), (256, 320), (768, 1344)],
        ),
    ],
    ids=["diffusers", "ComfyUI's match", "ComfyUI's max"],
)
def test_references_get_the_sizes_of_the_program_that_plays_them(tmp_path, keys, sizes):
    """The first, second and fourth of ComfyUI's sizes were measured in ComfyUI itself, beside a clip of 480x832."""
    files = [tmp_path / "refs" / "a" / name for name in ("1.png", "2.png", "3.png", "4.mp4", "5.mp4")]
    files[0].parent.mkdir(parents=True)
    for file, (height, width) in zip(files, [(512, 512), (2048, 2048), (500, 1500)], strict=False):
        Image.new("RGB", (width, height)).save(file)
    for file, size in zip(files[3:], [(256, 320), (816, 1428)], strict=True):
        write_mp4(file, Clip(np.zeros((22, *size, 3), np.uint8)))
    draw_clip(tmp_path / "clips" / "a.mp4")
    keys = keys | {"task": "ref2va", "reference_dirs": [str(tmp_path / "refs")], "aspect_buckets": False}
    config = DataConfig(dataset_name=str(tmp_path / "clips"), num_frames=22, **keys)
    (item,) = survey(config, Geometry(), Cache(None)).train
    prompt = ValidationPrompt(prompt="", references=list(map(str, files)))
    (request,) = inspect_prompts([prompt], (22, 480, 832), config.reference_geometry(Geometry()), Cache(None))
    assert [source.size for source in item.conditions] == [source.size for source in request.conditions] == sizes


def test_references_smaller_than_the_text_encoders_least_size_train_and_sample(make_config, tmp_path):
    draw_clip(tmp_path / "clips" / "a.mp4")
    (tmp_path / "refs").mkdir()
    Image.new("RGB", (40, 20), "red").save(face := tmp_path / "refs" / "a.png")
    trainer = {"dataset_name": tmp_path / "clips", "task": "ref2va", "reference_dirs": [face.parent]}
    trainer |= {"reference_sizes": "comfyui", "validation_prompts": [{"prompt": "red", "references": [face]}]}
    titles = train(make_config(trainer, max_train_steps=1)).output_dir / "validation/audio_video/step-1/titles.json"
    assert "image a.png 32x32x1" in titles.read_text()
