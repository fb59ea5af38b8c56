"""What a user hands to others: the exports' metadata, the model card, and LoRAs for the other partition."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from h3core import ConfigError, export, load_config, sample, train
from h3core.cli.init import recipes
from h3core.engine.output.model_card import task_tag
from h3core.engine.partitions import switch_partition
from h3core.engine.stages.blueprint import make_blueprint
from h3core.weights.shards import read_metadata
from tests.support import draw_clip, stock_pipeline

pytestmark = pytest.mark.usefixtures("shared_cache")

SMALL = {"num_frames": 5, "resolution": 32, "validation_prompts": ["red"], "guidance_loss_scale": 1}
FAST = {"optimizer": {"learning_rate": 0.05}}


def card_in(folder):
    text = (folder / "README.md").read_text(encoding="utf-8")
    return yaml.safe_load(text.split("---\n")[1]), text


@pytest.mark.parametrize("lora", [{"rank": 4, "alpha": 2}, None], ids=["lora", "full"])
def test_an_export_has_its_card_and_settings_but_no_path_or_caption(make_config, checkpoint, tmp_path, lora):
    for name, colour in (("a", "red"), ("b", "blue"), ("c", "green")):
        draw_clip(tmp_path / "private" / f"{name}.mp4", "SECRET words", colour=colour)
    trainer = SMALL | {"dataset_name": tmp_path / "private", "trigger_word": "zörb", "holdout_fraction": 0.3}
    trainer |= {"validation_prompts": ["red", "a zörb\n\n# <b>"], "validation_held_out": 1, "health_samples": 1}
    result = train(make_config(trainer | {"validation_interval": 1}, lora=lora, checkpointing_steps=1))
    for step in ("best", 2):
        folder = export(result.output_dir, step, output_dir=tmp_path / f"out-{step}")
        shutil.rmtree(result.output_dir / "checkpoints" / "step-2", ignore_errors=step == 2)
        for file in (file for file in folder.rglob("*") if file.is_file()):
            found = [
                word for word in (tmp_path.name, checkpoint.parent.name, "SECRET") if word.encode() in file.read_bytes()
            ]
            assert found == [], file
    header, text = card_in(folder := tmp_path / "out-best")
    assert (header["pipeline_tag"], header["instance_prompt"]) == ("text-to-video", "zörb")
    assert [widget["text"] for widget in header["widget"]] == ["a zörb\n\n# <b>", "red"]
    assert "\n    # <b>" in text
    assert "\n# <b>" not in text
    validated = result.output_dir / f"validation/audio_video/step-{result.best_step}/sample-01.mp4"
    assert (folder / header["widget"][0]["output"]["url"]).read_bytes() == validated.read_bytes()
    assert f"from step {result.best_step}, the best" in card_in(result.output_dir)[1]
    if lora:
        assert card_in(export(result.output_dir, "best"))[0] == header
        for file in folder.glob("*.safetensors"):
            metadata = read_metadata(file)
            assert json.loads(metadata["ss_tag_frequency"]) == {"dataset": {"zörb": 2}}
            keys = ("ss_base_model_version", "ss_network_dim", "ss_network_alpha", "ss_learning_rate")
            assert [metadata[key] for key in keys] == ["minimax_h3", "4", "2.0", "0.0001"]


def test_a_card_shows_no_training_clip_and_each_adapter_states_its_own_settings(make_config, clips):
    prompts = ["red", {"prompt": "more", "first_frame": clips / "red.mp4"}]
    second = {"trigger_word": "bert", "attn_config": {"adapters": ["voice"]}, "validation_prompts": []}
    config = make_config(SMALL | {"trigger_word": "anna", "validation_prompts": prompts}, SMALL | second)
    result = train(config | {"adapters": {"voice": {"rank": 2}}})
    assert [widget["text"] for widget in card_in(result.output_dir)[0]["widget"]] == ["red"]
    stated = [read_metadata(path) for path in result.loras.values()]
    assert [(own["ss_network_dim"], *json.loads(own["ss_tag_frequency"])["dataset"]) for own in stated] == [
        ("4", "anna"),
        ("2", "bert"),
    ]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("recipe", "tag"),
    [("style", "text"), ("keyframes_lora", "image"), ("references_lora", "image"), ("extend_lora", "video")],
)
def test_the_task_tag_follows_what_the_model_is_given(recipe, tag):
    assert task_tag(load_config(yaml.safe_load(recipes()[recipe])), False) == f"{tag}-to-video"


def test_a_lora_plays_on_and_is_exported_for_the_other_partition(make_config, checkpoint, clips, tmp_path):
    result = train(make_config(SMALL | {"reference_sizes": None}, **FAST))
    prompts = [{"prompt": "red", "references": [clips / "red.mp4"]}]
    small = ["trainers.0.task=ref2va", "trainers.0.reference_video_short_edge=32"]
    played = sample(result.output_dir, small, prompts=prompts)[0].read_bytes()
    assert played != sample(result.output_dir, small, prompts=prompts, step=0)[0].read_bytes()

    folder = export(result.output_dir, 2, partition="ref2va")
    assert 'workflow="ref2va"' in card_in(folder)[1]
    added = [str(folder / "lora_comfyui.safetensors")]
    assert sample(result.output_dir, small, prompts=prompts, step=0, loras=[str(folder)])[0].read_bytes() == played
    assert json.loads(read_metadata(added[0])["h3core"])["partition"] == "transformer_ref"
    pipeline = stock_pipeline(checkpoint, "ref2va")
    pipeline.load_lora_weights(str(folder), weight_name="pytorch_lora_weights.safetensors", use_safetensors=True)
    trained = load_file(result.loras["default"])["transformer.transformer_blocks.1.attn.to_k.lora_B.weight"]
    (loaded,) = pipeline.transformer_ref.transformer_blocks[1].attn.to_k.lora_B.values()
    torch.testing.assert_close(loaded.weight, trained)


def test_a_lora_for_references_plays_without_any(make_config, clips, tmp_path):
    shutil.copytree(clips, tmp_path / "refs", ignore=shutil.ignore_patterns("*.txt"))
    trainer = SMALL | {"task": "ref2va", "reference_dirs": [tmp_path / "refs"], "reference_video_short_edge": 32}
    folder = train(make_config(trainer | {"validation_prompts": []}, **FAST)).output_dir
    before, after = (sample(folder, prompts=["red"], step=step, partition="fl2va")[0].read_bytes() for step in (0, 2))
    assert after != before == sample(make_config(SMALL, output_dir=tmp_path / "plain"), step=0)[0].read_bytes()


def test_layers_and_files_that_belong_to_one_partition_are_refused(make_config, checkpoint, clips, tmp_path):
    lora = {"rank": 2, "target_modules": ["to_q", "proj_out"]}
    folder = train(make_config(SMALL, lora=lora, transformer_path=checkpoint / "transformer")).output_dir
    prompts = [{"prompt": "red", "references": [clips / "red.mp4"]}]
    with pytest.raises(ConfigError, match="transformer_path: is a file of the partition that was trained"):
        sample(folder, prompts=prompts)
    with pytest.raises(ConfigError, match="adapts proj_out"):
        sample(folder, ["transformer_path=null"], prompts=prompts)
    with pytest.raises(ConfigError, match="adapts proj_out"):
        export(folder, 2, partition="ref2va", output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("recipe", ["character_16gb", "keyframes_lora", "references_lora", "edit_lora", "extend_lora"])
def test_each_kind_of_recipe_can_be_built_on_the_other_partition(recipe):
    run = load_config(yaml.safe_load(recipes()[recipe]), ["pretrained_model_name_or_path=mini", "lora.blocks=null"])
    other = {"transformer": "transformer_ref", "transformer_ref": "transformer"}[run.partition]
    switch_partition(run, other)
    assert make_blueprint(load_config(run), trains=False).model.partition == other
