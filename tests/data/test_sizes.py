"""Mixed sizes and the late steps: each form against the footage, and what a run draws."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from safetensors.torch import load_file

from h3core import ConfigError, load_config, train
from h3core.cli import main
from h3core.config.schema import to_plain
from h3core.config.text import to_yaml
from h3core.data.items import decode
from h3core.data.sizes import without_sound
from h3core.engine.planning.sizes import sample_sizes
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import scan_data
from h3core.media.clip import Clip
from h3core.media.write import write_mp4
from h3core.mini import world
from h3core.trainers import AudioVideoTrainer
from h3core.trainers.components.varied_prompts import VARIED_PROMPTS
from tests.support import assemble, draw_clip, read_metrics

pytestmark = pytest.mark.usefixtures("shared_cache")

SMALL = {"share": 1, "resolution": 32}
ROUTED = {"routing": {"share": 0.5, "blocks": [0, 1]}}
OTHER = {"trainer_name": "audio_video", "max_train_steps": -1}
SPEECH = "a man (S1) says: <d>[English] Hello.</d>"


def scanned(config):
    return scan_data(make_blueprint(load_config(config))).blueprint.trainers[0]


class Notes(AudioVideoTrainer):
    """Notes each sample's step, file and latent shape, and whether it is routed."""

    seen = []

    def step_needs(self):
        return super().step_needs()

    def forward_step(self, batch, shared_modules):
        routed = self.transformer.attn_config.routing is not None
        self.seen.append((self.global_step, batch.file, tuple(batch.video.shape[1:]), routed))
        return super().forward_step(batch, shared_modules)


@pytest.fixture
def noted(make_config):
    Notes.seen.clear()
    trainer = {"trainer_name": "tests.data.test_sizes:Notes", "guidance_loss_scale": 1}
    return lambda keys, **run: make_config(trainer | keys, **run)


def test_the_shares_are_met_and_every_clip_keeps_its_turn(make_config):
    sizes = [{"share": 0.5, "resolution": 32}, {"share": 0.2, "num_frames": 5}, {"share": 0.1, "take": "sound"}]
    trainer = assemble(make_config({"mixed_sizes": sizes})).trainers[0]
    dataset = trainer.load_dataset()
    stream = trainer.make_dataloader(dataset).batch_sampler.stream(0)
    drawn = [trainer.survey.train[dataset.form_of(next(stream))] for _ in range(3000)]
    assert set(Counter(item.file for item in drawn).values()) == {1000}

    def shares(file):
        forms = Counter((item.cut.shape, item.has_video) for item in drawn if item.file == file)
        return {form: count / 1000 for form, count in forms.items()}

    pictures = {((22, 64, 64), True): 0.2, ((22, 32, 32), True): 0.5, ((5, 64, 64), True): 0.2}
    assert shares("red.mp4") == pytest.approx(pictures | {((22, 64, 64), False): 0.1}, abs=0.04)
    assert shares("mute.mp4") == pytest.approx({form: share / 0.9 for form, share in pictures.items()}, abs=0.04)


@pytest.mark.parametrize("change", [{"resolution": 32}, {"num_frames": 5}])
def test_a_form_has_the_frames_sound_and_mask_of_a_run_at_that_size(make_config, tmp_path, change):
    draw_clip(tmp_path / "data" / "clip.mp4")
    draw_clip(tmp_path / "masks" / "clip.mp4", None, colour="white")
    keys = {"dataset_name": tmp_path / "data", "mask_dir": tmp_path / "masks"}
    mixed, plain = (
        assemble(make_config(keys | own)).trainers[0] for own in ({"mixed_sizes": [{"share": 1, **change}]}, change)
    )
    ours, theirs = (decode(trainer.survey.train[0], trainer.shared_modules.geometry) for trainer in (mixed, plain))
    assert np.array_equal(ours.frames, theirs.frames)
    ours, theirs = mixed.load_dataset()[0], plain.load_dataset()[0]
    torch.testing.assert_close((ours.audio, ours.mask), (theirs.audio, theirs.mask))


def test_keyframes_and_guides_follow_the_size_and_keep_the_clip_whole(make_config, tmp_path):
    draw_clip(tmp_path / "data" / "clip.mp4")
    draw_clip(tmp_path / "guides" / "clip.mp4", None, colour="white")
    keys = {"dataset_name": tmp_path / "data", "guide_dir": tmp_path / "guides", "task": "fl2va"}
    keys |= {"mixed_sizes": [SMALL | {"num_frames": 5}], "guide_from": {"frame": 1}, "keyframes": {"both": 1}}
    trainer = assemble(make_config(keys)).trainers[0]
    sample = trainer.load_dataset()[0]
    assert sample.video.shape[1:] == (7, 2, 2)
    assert [part.video.shape[2:] for part in sample.conditions] == [(2, 2)] * 4
    assert trainer.forward_step(sample, trainer.shared_modules).isfinite()


def test_speech_and_timed_shots_are_never_cut(make_config, tmp_path, caplog):
    captions = {"a": SPEECH, "b": 'she says "no"', "c": "[Shot 1] A. [Shot 2] At 00:00.500, B.", "d": "[Shot 1] A."}
    for name, caption in captions.items():
        draw_clip(tmp_path / "data" / f"{name}.mp4", caption)
    with caplog.at_level("INFO", "h3core"):
        trainer = scanned(make_config({"dataset_name": tmp_path / "data", "mixed_sizes": [SMALL | {"num_frames": 5}]}))
    assert [item.cut.shape for item in trainer.survey.train] == [(22, 32, 32)] * 3 + [(5, 32, 32)]
    assert "a.mp4, b.mp4, c.mp4: not shortened" in caplog.text


def test_the_still_is_the_sharpest_frame_and_the_sound_is_the_clips_own(make_config, tmp_path):
    scene = world.Scene("white", "square", "sideways", "high")
    sharp = world.draw_frames(scene, 22)
    frames = np.stack([np.asarray(Image.fromarray(frame).filter(ImageFilter.GaussianBlur(3))) for frame in sharp])
    frames[13] = sharp[13]
    write_mp4(tmp_path / "data" / "clip.mp4", Clip(frames, world.draw_sound(scene, 22)))
    keys = {"dataset_name": tmp_path / "data", "default_caption": SPEECH}
    keys["mixed_sizes"] = [{"share": 0.3, "take": "sharpest_frame"}, {"share": 0.3, "take": "sound"}]
    trainer = scanned(make_config(keys))
    clip, still, sound = (decode(item, trainer.shared_modules.geometry) for item in trainer.survey.train)
    assert np.array_equal(still.frames[0], clip.frames[13])
    assert still.sound is None
    assert np.array_equal(sound.sound, clip.sound)
    assert not sound.frames.any()
    assert [item.captions[0] for item in trainer.survey.train] == [SPEECH, "a man speaks.", SPEECH]

    (tmp_path / "data" / "clip.txt").write_text(SPEECH)
    config = make_config(keys, max_train_steps=6)
    logged = {
        tuple(name for name in line if name.endswith("o_loss")) for line in read_metrics(train(config).output_dir)
    }
    video, audio = "audio_video/video_loss", "audio_video/audio_loss"
    assert logged == {(video, audio), (video,), (audio,)}
    (tmp_path / "data" / "clip.mp4").unlink()  # the cache alone is enough
    (tmp_path / "data" / "clip.txt").unlink()
    assert train(config, ["max_train_steps=7"]).step == 7


@pytest.mark.quick
def test_a_stills_caption_loses_only_what_is_marked_as_sound():
    assert without_sound('A sign says "Open". Hello: all.') == 'A sign says "Open". Hello: all.'
    assert without_sound("m4ren sits and (S1) says: <d>[English] Hi. Bye.</d> A dog runs.") == (
        "m4ren sits and speaks. A dog runs."
    )
    assert without_sound("She whispers: <d>[French] Oui.</d>") == "She speaks."
    for prompt in VARIED_PROMPTS:
        caption = without_sound(prompt)
        assert caption.endswith("\n\noverall_soundscape: N/A\n\nnon_diegetic_music: N/A")
        assert caption.startswith(prompt.partition(" (S1)")[0].partition("\n")[0])
        assert not any(mark in caption for mark in ("<d>", "</d>", "(S"))


@given(st.text().filter(lambda text: "<d>" not in text and text.strip() == text and text))
def test_a_caption_without_marks_stays_as_it_is(caption):
    assert without_sound(caption) == caption


def test_the_late_steps_are_full_and_dense_also_after_a_resume(noted, tmp_path):
    keys = {"mixed_sizes": [SMALL], "late": {"share": 0.4, "clips": 1}, "attn_config": ROUTED}
    config = noted(keys, max_train_steps=10, optimizer={"learning_rate": 0.01}, memory={"keep": "auto"})
    whole = train(config)
    assert [seen[2:] for seen in Notes.seen] == [((7, 2, 2), True)] * 6 + [((7, 4, 4), False)] * 4
    assert {file for _, file, *_ in Notes.seen[6:]} == {"blue.mp4"}
    assert len({file for _, file, *_ in Notes.seen[:6]}) == 3

    again = config | {"output_dir": tmp_path / "again"}
    for stop in (5, 8):
        train(again, callback=lambda progress, stop=stop: progress.step == stop and progress.save_and_stop())
    torch.testing.assert_close(
        load_file(train(again).loras["default"]), load_file(whole.loras["default"]), atol=0, rtol=0
    )
    assert Notes.seen[10:] == Notes.seen[:10]


def test_the_plan_has_each_size_with_its_share_and_only_drawn_sizes_are_encoded(make_config, tmp_path, capsys):
    trainer = scanned(make_config({"mixed_sizes": [SMALL], "late": {"share": 0.25, "clips": 1}, "attn_config": ROUTED}))
    for known in ("config", "scanned"):
        shares = {(size.shape, size.routed): share for size, share in sample_sizes(trainer, known, 8).items()}
        assert shares == pytest.approx({((22, 64, 64), False): 0.25, ((22, 32, 32), True): 0.75})
    (path := tmp_path / "run.yaml").write_text(to_yaml(to_plain(make_config({"mixed_sizes": [SMALL]}))))
    assert main(["check", "--config", str(path), "--json"]) == 0
    assert [item["height"] for item in json.loads(capsys.readouterr().out)["items"]] == [32] * 3


def test_a_rare_form_that_all_clips_share_is_not_the_size_to_preserve(make_config, tmp_path):
    for index, frames in enumerate((22, 22, 39)):
        draw_clip(tmp_path / "data" / f"{index}.mp4", num_frames=frames)
    keys = {"dataset_name": tmp_path / "data", "num_frames": 39, "preservation_prompts": ["red"]}
    trainer = scanned(make_config(keys | {"mixed_sizes": [{"share": 0.6, "take": "sharpest_frame"}]}))
    assert [clip.shape for clip in trainer.total_step_needs().clips] == [(22, 64, 64)]


def test_a_trainer_that_ends_early_has_late_steps_of_its_own(noted):
    config = noted({"mixed_sizes": [SMALL], "late_share": 0.5, "max_train_steps": 2}, max_train_steps=3)
    train(config | {"trainers": [*config["trainers"], config["trainers"][0] | OTHER]})
    assert [shape for _, _, shape, _ in Notes.seen] == [(7, 2, 2), (7, 4, 4)]


def test_a_pair_draws_one_size_even_if_it_is_one_file_twice(make_config, tmp_path):
    draw_clip(tmp_path / "data" / "a.mp4", None)
    rows = (json.dumps({"video": "a.mp4", "caption": caption}) for caption in ("good", "bad"))
    (tmp_path / "data" / "metadata.jsonl").write_text("\n".join(rows))
    keys = {"dataset_name": tmp_path / "data", "pair_sampler_group_size": 2, "mixed_sizes": [SMALL | {"share": 0.5}]}
    trainer = assemble(make_config(keys)).trainers[0]
    trainer.takes_groups = True
    batches = iter(trainer.make_dataloader(trainer.load_dataset()))
    shapes = {tuple(sample.video.shape[-1] for sample in next(batches)[0]) for _ in range(8)}
    assert shapes == {(2, 2), (4, 4)}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"mixed_sizes": [SMALL, SMALL]}, "mixed_sizes: the shares must add up to at most 1"),
        ({"mixed_sizes": [{"resolution": 32}]}, r"mixed_sizes\.0\.share: is required"),
        ({"mixed_sizes": [{"share": 1, "resolution": 40}]}, r"mixed_sizes\.0\.resolution: sides must be multiples"),
        ({"mixed_sizes": [{"share": 1, "num_frames": 39}]}, "is more than num_frames"),
        ({"mixed_sizes": [{"share": 1, "resolution": 96}]}, "is larger than resolution"),
        ({"mixed_sizes": [SMALL | {"take": "sound"}]}, "has no effect beside"),
        ({"mixed_sizes": [{"share": 1, "take": "sound"}], "trainer_name": "video_only"}, "no audio loss"),
        ({"mixed_sizes": [{"share": 1, "take": "sound"}], "frame_stride": 2}, "needs a clip with sound"),
        ({"mixed_sizes": [SMALL], "trainer_name": "overfit"}, "one sample as it is"),
        ({"late": {"share": 0.1}}, "late.share: changes nothing"),
        ({"late": {"sizes": [SMALL]}}, "late.sizes: has no effect without"),
        ({"late": {"share": 0.1, "clips": 2}, "attn_config": ROUTED}, "saves nothing"),
        ({"late": {"share": 0.1, "routing": True}, "mixed_sizes": [SMALL]}, "without attn_config.routing"),
    ],
)
def test_keys_that_cannot_work_are_refused(make_config, keys, words):
    with pytest.raises(ConfigError, match=words):
        scanned(make_config(keys))
