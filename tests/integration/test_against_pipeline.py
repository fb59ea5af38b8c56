"""Training against the stock pipeline: the same inputs go in, and what comes out plays there."""

import numpy as np
import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import load_file

from h3core import train
from h3core.data.items import decode
from tests.support import assemble, draw_clip, random_inputs, read_metrics, record_calls, stock_only, stock_pipeline

PROMPT = "a red circle <d>bounces</d>"


@pytest.mark.parametrize("num_frames", [124, 141])  # 141 frames need the sound padded to whole latents
def test_a_training_step_builds_the_stock_pipelines_inputs(make_config, checkpoint, tmp_path, num_frames):
    draw_clip(tmp_path / "data" / "a.mp4", PROMPT, num_frames)
    shape = {"resolution": [64, 96], "aspect_buckets": False, "num_frames": num_frames}
    assembly = assemble(make_config({"dataset_name": tmp_path / "data", **shape}))
    trainer = assembly.trainers[0]
    sample = trainer.load_dataset()[0]
    ours = record_calls(assembly.transformer)
    noised = trainer.add_noise(sample, level=0.75)
    trainer.predict(noised)

    # The stock pipeline starts from the same noise, and its transformer is made to predict our target. Its second
    # call is then at the base level 0.75, on rows that only its own scheduler has moved.
    pipeline = stock_pipeline(checkpoint)
    theirs = record_calls(pipeline.transformer)
    pipeline.transformer.register_forward_hook(lambda *_: (noised.video.target[None], noised.audio.target[None]))
    generator = torch.Generator().manual_seed(sample.seed)
    torch.rand((), generator=generator)
    video_noise, audio_noise = (
        torch.randn(part.rows.shape, generator=generator) for part in (noised.video, noised.audio)
    )
    frames, height, width = sample.video.shape[1:]
    video_noise = video_noise.view(frames, height // 2, width // 2, 24, 2, 2).permute(3, 0, 1, 4, 2, 5)
    state = pipeline(
        prompt=PROMPT,
        height=64,
        width=96,
        num_frames=num_frames,
        num_inference_steps=5,
        latents=video_noise.reshape(1, *sample.video.shape),
        audio_latents=audio_noise.view(2, -1, 32).transpose(1, 2),
    )
    torch.testing.assert_close(ours[0], theirs[1])
    torch.testing.assert_close(state.get("latents")[0], sample.video, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(state.get("audio_latents"), sample.audio, atol=1e-4, rtol=1e-4)


def test_cached_latents_are_the_vaes_own(make_config, checkpoint, tmp_path):
    draw_clip(tmp_path / "data" / "a.mp4", num_frames=56)  # 93.3 latents' worth of sound
    draw_clip(tmp_path / "data" / "b.mp4", num_frames=56, sound=False)
    trainer = assemble(make_config({"dataset_name": tmp_path / "data", "num_frames": 56})).trainers[0]
    pipeline, (sounding, mute) = stock_pipeline(checkpoint), (trainer.load_dataset()[index] for index in (0, 1))
    clip = decode(trainer.survey.train[0], trainer.shared_modules.geometry)

    def denormalised(latents, vae):
        shape = (-1, 1) if latents.ndim == 3 else (-1, 1, 1, 1)
        return latents * torch.tensor(vae.config.latents_std).view(shape) + torch.tensor(vae.config.latents_mean).view(
            shape
        )

    pixels = (torch.from_numpy(clip.frames) / 255 - torch.tensor(pipeline.pixel_mean)) / torch.tensor(
        pipeline.pixel_std
    )
    posterior = pipeline.vae.encode(pixels.permute(3, 0, 1, 2)[None]).latent_dist
    deviations = (denormalised(sounding.video, pipeline.vae) - posterior.mean[0]) / posterior.std[0]
    assert deviations.std().item() == pytest.approx(1, abs=0.03)
    assert deviations.mean().item() == pytest.approx(0, abs=0.04)
    for sample, sound in ((sounding, torch.from_numpy(clip.sound)), (mute, torch.zeros(2, 93 * 800))):
        mode = pipeline.audio_vae.encode(sound[:, None]).latent_dist.mode()
        assert mode.shape == (2, 32, 93)
        torch.testing.assert_close(denormalised(sample.audio, pipeline.audio_vae), mode)
    assert (sounding.has_audio, mute.has_audio) == (True, False)


def test_validation_equals_the_stock_pipeline_and_guidance_uses_the_blank_prompt(make_config, checkpoint):
    trainer = assemble(make_config({"validation_prompts": [PROMPT], "validation_guidance_scales": [3]})).trainers[0]
    sampler, pipeline = (
        trainer.construct_pipeline(trainer.shared_modules, trainer.transformer),
        stock_pipeline(checkpoint),
    )
    request = {"height": 32, "width": 64, "num_frames": 124, "num_inference_steps": 2}

    def stock(prompt):
        return pipeline(prompt=prompt, generator=torch.Generator().manual_seed(7), output_type="np", **request)

    prompted, blank = stock(PROMPT), stock(" ")
    clip = trainer.pipeline_forward(sampler, prompt=PROMPT, seed=7, **request)
    np.testing.assert_allclose(clip.frames, prompted.get("videos")[0] * 255, atol=0.51)
    np.testing.assert_allclose(clip.sound, prompted.get("audio")[0], atol=1e-5)
    guided = trainer.generate(sampler, PROMPT, seed=7, guidance_scale=3, **request)  # one step, so linear in the scale
    torch.testing.assert_close(
        guided.video[None], 3 * prompted.get("latents") - 2 * blank.get("latents"), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        guided.audio, 3 * prompted.get("audio_latents") - 2 * blank.get("audio_latents"), atol=1e-4, rtol=0
    )


def test_stock_classes_sample_an_overfitted_clip(make_config, checkpoint):
    config = make_config(
        {
            "trainer_name": "overfit",
            "file_name": "red.mp4",
            "validation_interval": 600,
            "validation_num_inference_steps": 20,
        },
        lora=None,
        max_train_steps=600,
        checkpointing_steps=600,
        gradient_checkpointing=False,
        memory={},
        optimizer={"learning_rate": 2e-3},
    )
    result = train(config)
    target = assemble(config).trainers[0].load_dataset()[0]

    pipeline = stock_pipeline(checkpoint)
    type(pipeline).min_duration, original = 0.0, type(pipeline).min_duration  # 22 frames are under its 5 s
    try:
        pipeline.update_components(transformer=MiniMaxH3Transformer3DModel.from_pretrained(result.transformer))
        request = {"height": 64, "width": 64, "num_frames": 22, "num_inference_steps": 20}
        state = pipeline(prompt=target.caption, generator=torch.Generator().manual_seed(5), **request)
    finally:
        type(pipeline).min_duration = original
    assert torch.cosine_similarity(state.get("latents").flatten(), target.video.flatten(), dim=0) >= 0.9
    assert torch.cosine_similarity(state.get("audio_latents").flatten(), target.audio.flatten(), dim=0) >= 0.9
    before, after = read_metrics(result.output_dir / "validation")
    assert max(before["overfit/video_cosine"], before["overfit/audio_cosine"]) < 0.3
    assert min(after["overfit/video_cosine"], after["overfit/audio_cosine"]) >= 0.9


def test_the_stock_pipeline_loads_our_lora_with_its_alpha(make_config, checkpoint):
    config = make_config(lora={"rank": 4, "alpha": 10, "blocks": [1, 1]}, optimizer={"learning_rate": 0.02})
    result = train(config)
    inputs, pipeline = random_inputs(), stock_pipeline(checkpoint)
    base = pipeline.transformer(**stock_only(inputs))
    pipeline.load_lora_weights(str(result.output_dir), use_safetensors=True)
    ours, theirs = assemble(config, result.output_dir).transformer(**inputs), pipeline.transformer(**stock_only(inputs))
    torch.testing.assert_close(dict(theirs), dict(ours))
    assert (theirs.sample - base.sample).abs().max() > 0.01
    assert len(load_file(result.loras["default"])) == 12
