"""What a LoRA run writes for others to load."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import yaml
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import load_file, save_file

from h3core import export, train
from h3core.weights.shards import read_tensors
from tests.weights.support import (
    FAST,
    assembled,
    assert_same,
    example,
    expected,
    outputs,
    stock_with,
)


@pytest.mark.parametrize(
    "targets",
    [None, ["to_k", "ff.net.0.proj"], ["to_q", "to_v", "proj_out", "token_refiner.*.to_k", "adaln_proj"]],
    ids=str,
)
def test_our_comfyui_file_adds_to_the_native_tensors_and_stock_loads_both(config, tmp_path, targets, caplog):
    run = config(lora={"rank": 3, "alpha": 7} | ({"target_modules": targets} if targets else {}), **FAST)
    folder = train(run).output_dir
    trained = outputs(assembled(run, folder))
    assert (trained[0] - expected("model_stacked")[0]).abs().max() > 0.01
    assert ("do not share such layers" in caplog.text) == ("adaln_proj" in (targets or ()))

    weights, (lora, metadata) = load_file(example("model_stacked")), read_tensors(folder / "lora_comfyui.safetensors")
    for key in (key for key in lora if "lora_A" in key):
        name = key.removeprefix("diffusion_model.").replace("lora_A.", "")
        weights[name] = weights[name] + lora[key.replace("lora_A", "lora_B")] @ lora[key]
    save_file(weights, tmp_path / "added.safetensors")
    assert_same(outputs(assembled(config(tmp_path / "added.safetensors"))), trained)
    assert "alpha" not in metadata
    for file in ("lora_comfyui.safetensors", "pytorch_lora_weights.safetensors"):
        assert_same(outputs(stock_with(folder / file)), trained)
        assert_same(outputs(assembled(config(lora={"path": folder / "loras/step-2" / file, "rank": 3}))), trained)


def test_metadata_the_model_card_and_the_upload(config, monkeypatch):
    uploads = []
    monkeypatch.setattr(huggingface_hub, "create_repo", lambda name, **options: SimpleNamespace(repo_id=f"me/{name}"))
    monkeypatch.setattr(huggingface_hub, "upload_folder", lambda **options: uploads.append(options))
    run = config("model_pruned", {"trigger_word": "<b>sks\n# x"})
    folder = train(run).output_dir
    for file in ("lora_comfyui.safetensors", "pytorch_lora_weights.safetensors"):
        about = json.loads(read_tensors(folder / file)[1]["h3core"])
        assert (about["step"], about["partition"], about["trigger_words"]) == (2, "transformer", ["<b>sks\n# x"])
        assert (about["transformer"], about["attn_configs"]["audio_video"]["mlp"]) == (
            "model_pruned.safetensors",
            {"type": "plain"},
        )
    _, header, card = (folder / "README.md").read_text().split("---\n")
    assert yaml.safe_load(header)["license"] == "other"
    assert all(
        part in card for part in ("Community License", "load_lora_weights", '    trigger_words: ["<b>sks\\n# x"]')
    )
    assert uploads == []
    (folder / "README.md").write_text("mine")
    train(run, ["push_to_hub=true"])
    assert ((folder / "README.md").read_text(), uploads[0]["repo_id"]) == ("mine", "me/run")


def test_a_fine_tune_under_a_frozen_adapter_exports_its_trained_weights(make_config, checkpoint, tmp_path):
    lora = train(make_config(output_dir=tmp_path / "lora", max_train_steps=1)).loras["default"]
    options = {"lora": None, "trainable_modules": [".to_q"], "checkpointing_steps": 1}
    result = train(make_config(frozen_adapters=[{"path": lora, "use": "validation"}], **options))
    plain = train(make_config(output_dir=tmp_path / "plain", **options))
    for folders in ((result.output_dir, plain.output_dir), (export(result.output_dir, 1), export(plain.output_dir, 1))):
        ours, theirs = (MiniMaxH3Transformer3DModel.from_pretrained(f / "transformer").state_dict() for f in folders)
        torch.testing.assert_close(ours, theirs)
