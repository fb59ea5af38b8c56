"""`sample` plays a result as it was trained, whatever has become of the config and the files it started from."""

import json
import shutil

import pytest

from h3core import ConfigError, sample, train
from h3core.weights.shards import read_tensors, write_tensors
from tests.footage import beep, write_sound

pytestmark = pytest.mark.usefixtures("shared_cache")

PROMPTED = {"validation_prompts": ["red"]}
SPARSE = {"attn_config": {"attention": {"type": "frames", "frames": ["first"], "window": 0}}}
FAST = {"learning_rate": 0.05}


def validated(result, step=2):
    return (result.output_dir / f"validation/audio_video/step-{step}/sample-00.mp4").read_bytes()


@pytest.mark.parametrize(("trained", "edited"), [(SPARSE, {}), ({}, SPARSE)], ids=["sparse", "dense"])
def test_the_saved_lora_goes_before_an_edited_config(make_config, trained, edited):
    lora = {"rank": 2, "alpha": 7, "target_modules": ["to_v", "proj_out"], "blocks": 1}
    result = train(make_config(PROMPTED | trained, lora=lora, optimizer=FAST))
    assert sample(make_config(PROMPTED | edited))[0].read_bytes() == validated(result) != validated(result, 0)


def test_a_further_lora_brings_its_processors_but_no_import(make_config, caplog):
    result = train(make_config(PROMPTED | SPARSE, optimizer=FAST))
    path = result.loras["default"]
    assert sample(make_config(PROMPTED), step=0, loras=[str(path)])[0].read_bytes() == validated(result)
    tensors, metadata = read_tensors(path)
    about = {"attn_configs": {"audio_video": {"attention": {"type": "no.such:Module"}}}}
    write_tensors(path, tensors, metadata | {"h3core": json.dumps(about)})
    assert sample(make_config(PROMPTED), step=0, loras=[str(path)])[0].read_bytes() != validated(result)
    assert "was trained with no.such:Module" in caplog.text


def test_the_files_that_training_started_from_are_not_needed(make_config, tmp_path):
    first = train(make_config(PROMPTED, output_dir=tmp_path / "first", optimizer=FAST))
    base, start = validated(first, 0), first.loras["default"]
    helper = [{"path": start, "use": "training"}]
    result = train(make_config(PROMPTED, lora={"rank": 4, "path": start}, frozen_adapters=helper))
    shutil.rmtree(first.output_dir)
    assert sample(result.output_dir)[0].read_bytes() == validated(result)
    assert sample(result.output_dir, step=0)[0].read_bytes() == base != validated(result, 0)


def test_earlier_samples_in_the_chosen_folder_stay(make_config, tmp_path):
    first = sample(make_config(), prompts=["red"], step=0, output_dir=tmp_path / "out")[0]
    before = first.read_bytes()
    second = sample(make_config(), prompts=["blue"], step=0, output_dir=tmp_path / "out")[0]
    assert first.read_bytes() == before != second.read_bytes()


def test_sound_alone_cannot_be_edited(make_config, tmp_path):
    write_sound(tmp_path / "voice.wav", beep(0.3, 1), "pcm_s16le")
    with pytest.raises(ConfigError, match=r"voice\.wav: it is sound alone"):
        sample(make_config(), prompts=[{"prompt": "red", "edit": tmp_path / "voice.wav"}], step=0)
