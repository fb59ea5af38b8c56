"""What a run shows: files, TensorBoard and wandb."""

import io
import json
import math
import wave
import weakref
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
import wandb
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from h3core import CheckpointError, Clip, ConfigError, sample, train
from h3core.reporting.pictures import frame_grid
from h3core.trainers import AudioVideoTrainer
from h3core.weights.components import load_audio_vae
from h3core.weights.pretrained import Pretrained
from tests.support import read_metrics

pytestmark = pytest.mark.usefixtures("shared_cache")


def describe(path):
    with av.open(str(path)) as container:
        video, audio = container.streams.video[0], container.streams.audio[0]
        return video.frames, video.height, video.width, video.average_rate, audio.channels, audio.rate


def test_prompts_by_seeds_by_scales_at_the_start_the_interval_and_the_end(make_config):
    trainer = {
        "validation_prompts": ["red", "../../${up"],
        "validation_seeds": [1, 2],
        "validation_guidance_scales": [1, 2.5],
        "validation_interval": 2,
        "validation_resolution": [32, 96],
        "validation_num_frames": 5,
    }
    folder = train(make_config(trainer, max_train_steps=3)).output_dir / "validation" / "audio_video"
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["step-0", "step-2", "step-3", "training_clips.png"]
    titles = json.loads((folder / "step-3" / "titles.json").read_text())
    assert list(titles.values()) == [
        f"seed {s}, guidance {g}: {p}" for p in ("red", "../../${up") for s in (1, 2) for g in (1, 2.5)
    ]
    assert {describe(folder / "step-3" / name) for name in titles} == {(5, 32, 96, 24, 2, 32000)}
    assert len({(folder / "step-3" / name).read_bytes() for name in titles}) == 8
    assert Image.open(folder / "step-3" / "grid.png").height > 8 * 96


def test_stills_train_and_validate(make_config):
    folder = train(
        make_config({"num_frames": 1, "validation_prompts": ["red"], "validation_guidance_scales": [2]})
    ).output_dir
    assert describe(folder / "validation/audio_video/step-2/sample-00.mp4")[:3] == (1, 64, 64)
    assert not any("audio_video/audio_loss" in line for line in read_metrics(folder))


def test_without_prompts_only_the_held_out_loss_is_measured(make_config):
    config = make_config({"health_samples": None, "holdout_fraction": 0.3}, optimizer={"learning_rate": 0.01})
    folder = train(config).output_dir / "validation"
    before, after = (line["audio_video/held_out_video_loss"] for line in read_metrics(folder))
    assert after < before
    assert list(folder.rglob("*.mp4")) == []


def test_tensorboard_and_wandb_get_figures_grids_video_and_sound(make_config):
    labels = {"name": "own-name", "entity": "own-team", "group": "own-group", "tags": ["own-tag"]}
    folder = train(
        make_config({"validation_prompts": ["red"]}, report_to=["tensorboard", "wandb"], wandb=labels)
    ).output_dir

    events = EventAccumulator(str(folder / "logs" / "h3core"), size_guidance={"images": 0, "audio": 0}).Reload()
    losses = [line["loss"] for line in read_metrics(folder)]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
    assert [event.step for event in events.Images("audio_video/validation_grid")] == [0, 2]
    assert [event.step for event in events.Images("audio_video/training_clips")] == [0]
    assert Image.open(io.BytesIO(events.Images("audio_video/sample-00/video")[-1].encoded_image_string)).n_frames == 22
    with wave.open(io.BytesIO(events.Audio("audio_video/sample-00/audio")[-1].encoded_audio_string)) as sound:
        assert (sound.getnchannels(), sound.getframerate(), sound.getnframes()) == (2, 32000, 37 * 800)

    (run,) = (folder / "wandb").glob("offline-run-*")
    assert (
        sorted(path.suffix for path in (run / "files" / "media").rglob("*.*"))
        == [".mp4"] * 2 + [".png"] * 3 + [".wav"] * 2
    )
    logged = next(run.glob("*.wandb")).read_bytes()
    assert b"audio_video/video_loss" in logged
    assert b"trainers.0.num_frames" in logged
    assert all(
        logged.count(f"own-{part}".encode()) > 1 for part in ("name", "team", "group", "tag")
    )  # one is the config


def test_sample_plays_a_full_fine_tune_with_new_prompts_and_keeps_earlier_samples(make_config):
    folder = train(
        make_config({"validation_prompts": ["red"]}, lora=None, optimizer={"learning_rate": 0.01})
    ).output_dir
    first, second = sample(folder / "config.yaml"), sample(folder, prompts=["never seen", "red"])
    expected = (folder / "validation/audio_video/step-2/sample-00.mp4").read_bytes()
    assert first[0].read_bytes() == second[1].read_bytes() == expected != second[0].read_bytes()


def test_sample_names_the_steps_there_are(make_config):
    with pytest.raises(CheckpointError, match="Choose a step from: 2"):
        sample(train(make_config()).output_dir, prompts=["red"], step=7)


def test_the_audio_vae_holds_no_tensor_that_would_stay_on_the_gpu(checkpoint):
    vae = load_audio_vae(Pretrained(str(checkpoint)))
    assert not any(torch.is_tensor(value) for module in vae.modules() for value in vars(module).values())


def test_few_decoded_clips_are_in_memory_at_once_and_the_grid_gets_each_exactly(make_config, monkeypatch):
    alive, counts, made, shown = [], [], [], []
    forward, draw = AudioVideoTrainer.pipeline_forward, AudioVideoTrainer.make_image_into_grid

    def watched(*arguments, **options):
        clip = forward(*arguments, **options)
        alive.append(weakref.ref(clip.frames))
        counts.append(sum(frames() is not None for frames in alive))
        made.append(hash((clip.frames.tobytes(), clip.sound.tobytes())))
        return clip

    def drawn(trainer, titles, clips):
        shown.extend(hash((clip.frames.tobytes(), clip.sound.tobytes())) for clip in [clips[0], *clips[1:]])
        return draw(trainer, titles, clips)

    monkeypatch.setattr(AudioVideoTrainer, "pipeline_forward", watched)
    monkeypatch.setattr(AudioVideoTrainer, "make_image_into_grid", drawn)
    trainer = {"validation_prompts": ["red"], "validation_seeds": list(range(6)), "validation_num_frames": 5}
    written = sample(make_config(trainer), step=0)
    assert (max(counts), len(set(made)), shown) == (2, 6, made)
    assert [path.name for path in written[0].parent.parent.glob("[!.]*")] == ["step-0"]


def test_a_grid_of_many_clips_is_hardly_larger_than_one_of_a_few():
    clip = Clip(np.zeros((8, 480, 832, 3), np.uint8))
    few, many = (math.prod(frame_grid(["red"] * count, [clip] * count).size) for count in (16, 200))
    assert many < 1.5 * few


@pytest.mark.parametrize(("mode", "asks"), [("online", True), ("offline", False)])
def test_wandb_asks_for_its_login_before_any_data_is_read(make_config, monkeypatch, caplog, mode, asks):
    def no_terminal():
        raise wandb.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=SimpleNamespace(mode=mode)))
    monkeypatch.setattr(wandb, "login", no_terminal)
    with pytest.raises(ConfigError, match="does not exist"):
        train(make_config({"dataset_name": "/absent/clips"}, report_to=["wandb"]))
    assert ("run `wandb login` or set WANDB_API_KEY" in caplog.text) == asks
