"""Reading every LoRA dialect."""

import peft
import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import load_file, save_file

from h3core import CheckpointError, sample, train
from h3core.weights.lora_dialects import read_lora
from tests.support import read_metrics
from tests.weights.support import (
    EXAMPLES,
    LORAS,
    MORE_LORAS,
    assembled,
    assert_same,
    changes,
    example,
    expected,
    in_both_sets,
    outputs,
)


@in_both_sets(LORAS)
def test_each_lora_reproduces_its_outputs_wherever_one_is_taken(files, config, name):
    model, lora = files.example("model_stacked"), files.example(name)
    assert_same(
        files.outputs(assembled(config(model, lora={"path": lora, "rank": 6, "alpha": 2}))), files.expected(name)
    )
    for use, other in (("training", "validation"), ("validation", "training")):
        frozen = config(model, frozen_adapters=[{"path": lora, "use": use}])
        assert_same(files.outputs(assembled(frozen, phase=use)), files.expected(name))
        assert_same(files.outputs(assembled(frozen, phase=other)), files.expected("model_stacked"))


@pytest.mark.parametrize("name", MORE_LORAS)
def test_diffusers_names_simpletuners_flag_and_each_place_for_an_alpha(config, name):
    assert_same(outputs(assembled(config(lora={"path": example(name), "rank": 4}))), expected(name))


def test_a_lora_for_the_other_partition_says_so():
    lora = example("lora_diffusers_ref")
    assert read_lora(lora)[1] == {"partition": "transformer_ref"}
    assert read_lora(example("lora_diffusers"))[1] == {}
    model = MiniMaxH3Transformer3DModel.from_pretrained(EXAMPLES / "diffusers")
    for name, change in changes(lora).items():
        model.get_submodule(name).weight.data += change
    assert_same(outputs(model), expected("lora_diffusers_ref"))


def test_alphas_and_orders_as_files_state_them(tmp_path):
    comfy, wanted = load_file(example("lora_comfyui")), changes(example("lora_comfyui"))
    save_file(comfy, tmp_path / "metadata.safetensors", {"alpha": "1"})
    torch.testing.assert_close(
        changes(tmp_path / "metadata.safetensors"), {name: change / 4 for name, change in wanted.items()}
    )
    save_file(load_file(example("lora_kohya")), tmp_path / "both.safetensors", {"alpha": "1"})
    torch.testing.assert_close(changes(tmp_path / "both.safetensors"), changes(example("lora_kohya")))
    stacked = {
        key.removeprefix("diffusion_model.").replace(".weight", ".default.weight"): t for key, t in comfy.items()
    }
    save_file(stacked, tmp_path / "diffsynth.safetensors")
    torch.testing.assert_close(changes(tmp_path / "diffsynth.safetensors", qkv="stacked"), wanted)


def test_a_peft_folder(config, tmp_path):
    options = {"r": 4, "lora_alpha": 6, "use_rslora": True, "alpha_pattern": {"to_v": 1}, "init_lora_weights": False}
    model = MiniMaxH3Transformer3DModel.from_pretrained(EXAMPLES / "diffusers")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["to_q", "to_v", "proj_in"], **options))
    adapted.save_pretrained(tmp_path / "peft")
    assert_same(outputs(assembled(config(lora={"path": tmp_path / "peft", "rank": 4}))), outputs(model))


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        (
            "diffusion_model.blocks.7.mlp.fc2",
            (64, 128),
            "transformer_blocks.7.ff.net.2, which this model does not have",
        ),
        ("diffusion_model.blocks.0.cross_attn.q", (64, 64), "cross_attn"),
        ("lora_unet_single_blocks_0_linear1", (64, 64), "single_blocks"),
        ("diffusion_model.blocks.0.adaln_proj.linear", (1152, 8), "pruned or unpruned"),
    ],
)
def test_a_key_that_matches_no_module_is_an_error(config, tmp_path, key, shape, message):
    extra = {f"{key}.lora_A.weight": torch.ones(4, shape[1]), f"{key}.lora_B.weight": torch.ones(shape[0], 4)}
    save_file(
        load_file(example("lora_kohya" if "unet" in key else "lora_comfyui")) | extra, tmp_path / "odd.safetensors"
    )
    with pytest.raises(CheckpointError, match=rf"odd\.safetensors.*{message}"):
        train(config(frozen_adapters=[{"path": tmp_path / "odd.safetensors", "use": "training"}]))


def test_a_training_adapter_acts_in_training_only_and_sample_takes_any_lora(config, tmp_path):
    trainer, frozen = {"validation_prompts": ["red"]}, {"path": example("lora_kohya"), "use": "training"}
    plain, helped = (
        train(config("model_stacked", trainer, output_dir=tmp_path / n, frozen_adapters=f))
        for n, f in (("a", []), ("b", [frozen]))
    )
    assert read_metrics(plain.output_dir)[0]["loss"] != read_metrics(helped.output_dir)[0]["loss"]
    assert load_file(plain.loras["default"]).keys() == load_file(helped.loras["default"]).keys()
    first, second = (
        (r.output_dir / "validation/audio_video/step-0/sample-00.mp4").read_bytes() for r in (plain, helped)
    )
    assert first == second != sample(plain.output_dir, step=0, loras=[str(example("lora_kohya"))])[0].read_bytes()
