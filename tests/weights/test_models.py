"""Training from ComfyUI's and MiniMax's transformer files."""

import shutil

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file

from h3core import CheckpointError, ConfigError, load_config, train
from h3core.custom_modules.memory.quantization import QuantizedLinear
from h3core.engine.planning.jobs import plan_from_config
from h3core.engine.stages.blueprint import make_blueprint
from tests.support import assemble, read_metrics
from tests.weights.support import (
    FAST,
    MODELS,
    MORE_MODELS,
    assembled,
    assert_same,
    example,
    expected,
    in_both_sets,
    outputs,
)


@in_both_sets(MODELS, only_written=MORE_MODELS)
def test_each_model_reproduces_its_outputs(files, config, name):
    model = assembled(config(files.example(name), transformer_qkv="interleaved" if "interleaved" in name else None))
    assert_same(files.outputs(model), files.expected(name))
    quantised = [layer.weight.element_size() for layer in model.modules() if isinstance(layer, QuantizedLinear)]
    per_block = 6 if "pruned" in name else 7  # an unpruned file has AdaLN quantised too
    assert quantised == [1] * (2 * per_block if "int8" in name or "fp8" in name else 0)


@pytest.mark.parametrize("prefix", ["diffusion_model.", "model.diffusion_model."])
def test_names_may_have_a_prefix(config, tmp_path, prefix):
    tensors = load_file(example("model_pruned_int8_convrot"))
    save_file({prefix + key: tensor for key, tensor in tensors.items()}, path := tmp_path / "prefixed.safetensors")
    assert_same(outputs(assembled(config(path))), expected("model_pruned_int8_convrot"))


@pytest.mark.parametrize("name", MODELS)
def test_each_model_trains_and_streaming_changes_nothing(config, name, tmp_path):
    trainer = {
        "max_train_samples": 1,
        "health_samples": None,
        "holdout_fraction": 0.3,
        "attn_config": {"mlp": "chunked"},
    }
    away = {"stream_blocks": True, "offload_activations": True, "budget_gib": 1}
    plain, streamed = (
        train(config(name, trainer, memory=m, output_dir=tmp_path / n, **FAST))
        for n, m in (("a", {"keep": "all"}), ("b", away))
    )
    before, after = (line["audio_video/held_out_video_loss"] for line in read_metrics(plain.output_dir / "validation"))
    assert after < before
    torch.testing.assert_close(load_file(plain.loras["default"]), load_file(streamed.loras["default"]))


def test_a_pruned_files_float16_never_reaches_the_blocks_and_the_plan_counts_its_bytes(files, config):
    assembly = assemble(config(files.example("model_pruned_int8_convrot"), mixed_precision="bf16"), encode=False)
    plan_from_config(assembly.blueprint)
    planned, real = (
        {n: (w.shape, w.dtype) for n, w in m.named_parameters()}
        for m in (assembly.blueprint.stand_in, assembly.transformer)
    )
    assert planned == real
    assert {dtype for _, dtype in real.values()} == {torch.float32, torch.bfloat16, torch.int8}
    assert real["transformer_blocks.0.adaln_proj.linear.weight"][1] == torch.float32
    torch.testing.assert_close(
        files.outputs(assembly.transformer), files.expected("model_pruned_int8_convrot"), atol=0.1, rtol=0
    )


@pytest.mark.parametrize("indexed", [True, False])
def test_minimaxs_own_shards_are_interleaved(files, config, tmp_path, indexed):
    (tmp_path / "shards").mkdir()
    save_torch_state_dict(load_file(files.example("model_interleaved")), tmp_path / "shards", max_shard_size=400_000)
    if not indexed:
        (tmp_path / "shards" / "model.safetensors.index.json").unlink()
    assert_same(files.outputs(assembled(config(tmp_path / "shards"))), files.expected("model_interleaved"))


@pytest.mark.parametrize("fold", [False, True])
def test_an_unpruned_file_with_quantised_adaln(config, tmp_path, fold):
    tensors = load_file(example("model_stacked"))
    dense = dict(tensors)
    for layer in ("blocks.0.adaln_proj.linear", "blocks.1.attn.qkv_proj"):
        scale = tensors[f"{layer}.weight"].abs().amax(1, keepdim=True) / 127
        codes = (tensors[f"{layer}.weight"] / scale).round()
        description = torch.tensor(
            list(b'{"format": "int8_tensorwise", "params": {"convrot": false}}'), dtype=torch.uint8
        )
        tensors |= {
            f"{layer}.weight": codes.char(),
            f"{layer}.weight_scale": scale,
            f"{layer}.comfy_quant": description,
        }
        dense[f"{layer}.weight"] = codes * scale
    save_file(tensors, tmp_path / "int8.safetensors")
    save_file(dense, tmp_path / "dense.safetensors")
    actual = outputs(assembled(config(tmp_path / "int8.safetensors", memory={"fold_adaln": fold})))
    assert_same(actual, outputs(assembled(config(tmp_path / "dense.safetensors"))))


def test_bad_model_files_are_named(config, tmp_path):
    tensors = load_file(example("model_pruned_fp8"))
    unknown = {"blocks.1.mlp.fc2.comfy_quant": torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)}
    save_file(tensors | unknown, tmp_path / "unknown.safetensors")
    save_file({k: v for k, v in tensors.items() if "comfy_quant" not in k}, tmp_path / "bare.safetensors")
    save_file({k: v for k, v in tensors.items() if k != "blocks.1.norm2.weight"}, tmp_path / "partial.safetensors")
    save_file({"double_blocks.0.weight": torch.ones(2)}, tmp_path / "foreign.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(example("model_stacked").read_bytes()[:-100])
    shutil.copy(example("lora_kohya"), tmp_path / "lora.safetensors")
    reasons = {
        "unknown": "nvfp4",
        "bare": "without a .comfy_quant",
        "partial": "lacks.*norm2",
        "foreign": "not a complete",
        "cut": "cut short",
        "lora": "is a LoRA",
    }
    for name, reason in reasons.items():
        with pytest.raises(CheckpointError, match=rf"{name}\.safetensors.*{reason}"):
            make_blueprint(load_config(config(tmp_path / f"{name}.safetensors")))


def test_a_file_must_fit_the_encoders_and_a_pruned_one_takes_only_a_lora(config, checkpoint):
    with pytest.raises(ConfigError, match=r"transformer_path.*text_dim is 32.*give 40"):
        train(config(pretrained_model_name_or_path=checkpoint))
    with pytest.raises(ConfigError, match="cannot become a stock model"):
        train(config("model_pruned", lora=None))
