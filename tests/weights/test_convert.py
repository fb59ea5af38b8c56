"""`h3core convert`."""

import shutil

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import load_file, save_file

from h3core import sample
from h3core.cli import main
from tests.weights.support import (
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


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


@in_both_sets(LORAS, only_written=MORE_LORAS)
def test_loras_convert_there_and_back(files, tmp_path, name):
    there, back = tmp_path / "there.safetensors", tmp_path / "back.safetensors"
    assert convert(files.example(name), there, "--to", "diffusers") == convert(there, back, "--to", "comfyui") == 0
    for path in (there, back):
        torch.testing.assert_close(changes(path), changes(files.example(name)))
        assert_same(files.outputs(files.stock_with(path)), files.expected(name))


def test_transformers_convert_there_and_back(files, tmp_path):
    assert (
        convert(files.example("model_interleaved"), tmp_path / "folder", "--to", "diffusers", "--qkv", "interleaved")
        == 0
    )
    assert_same(
        files.outputs(MiniMaxH3Transformer3DModel.from_pretrained(tmp_path / "folder")),
        files.expected("model_interleaved"),
    )
    assert convert(files.diffusers_folder(), tmp_path / "single.safetensors", "--to", "comfyui") == 0
    torch.testing.assert_close(
        load_file(tmp_path / "single.safetensors"), load_file(files.example("model_stacked")), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", ["model_int8_convrot_nested", "model_interleaved_fp8_rows"])
def test_a_quantised_transformer_is_dequantised_for_diffusers_and_stays_so_for_comfyui(config, tmp_path, name):
    qkv = ["--qkv", "interleaved" if "interleaved" in name else "stacked"]
    folder, single = tmp_path / "folder", tmp_path / "single.safetensors"
    assert convert(example(name), folder, "--to", "diffusers", *qkv) == 0
    assert_same(outputs(MiniMaxH3Transformer3DModel.from_pretrained(folder)), expected(name))
    assert convert(example(name), single, "--to", "comfyui", *qkv) == 0
    assert_same(outputs(assembled(config(single))), expected(name))
    assert load_file(single)["blocks.0.attn.qkv_proj.weight"].element_size() == 1


@in_both_sets(["model_pruned_int8_convrot", "model_pruned_fp8"])
def test_merging(files, config, tmp_path, name):
    lora = files.example("lora_kohya")
    assert convert(files.example("model_stacked"), tmp_path / "folder", "--to", "diffusers", "--merge", lora) == 0
    assert_same(
        files.outputs(MiniMaxH3Transformer3DModel.from_pretrained(tmp_path / "folder")), files.expected("lora_kohya")
    )
    save_file(
        {key: t for key, t in load_file(lora).items() if "unet_blocks_1" not in key},
        part := tmp_path / "part.safetensors",
    )
    merged = tmp_path / "merged.safetensors"
    assert convert(files.example(name), merged, "--to", "comfyui", "--merge", part) == 0
    assert_same(
        files.outputs(assembled(config(merged))),
        files.outputs(assembled(config(files.example(name), lora={"path": part}))),
    )
    assert [load_file(merged)[f"blocks.{index}.mlp.fc1.weight"].element_size() for index in (0, 1)] == [4, 1]


def test_merging_applies_the_alphas_in_a_diffusers_loras_metadata(tmp_path):
    lora, folder = example("lora_diffusers"), tmp_path / "folder"
    assert convert(example("model_stacked"), folder, "--to", "diffusers", "--merge", lora) == 0
    assert_same(outputs(MiniMaxH3Transformer3DModel.from_pretrained(folder)), expected("lora_diffusers"))


def test_a_merged_or_sampled_loras_order_can_be_given(config, tmp_path):
    tensors = {key.removeprefix("diffusion_model."): t for key, t in load_file(example("lora_comfyui")).items()}
    for name, ending in (("plain", ".weight"), ("named", ".default.weight")):  # named as DiffSynth does, yet stacked
        save_file({key.replace(".weight", ending): t for key, t in tensors.items()}, tmp_path / f"{name}.safetensors")
    merged, sampled = [], []
    for index, (name, qkv) in enumerate([("plain", None), ("named", "stacked"), ("named", None)]):
        lora, path = tmp_path / f"{name}.safetensors", tmp_path / f"{index}.safetensors"
        options = ["--merge", lora, *["--lora-qkv", qkv] * bool(qkv)]
        assert convert(example("model_stacked"), path, "--to", "comfyui", *options) == 0
        merged.append(path.read_bytes())
        files = sample(config("model_stacked"), prompts=["red"], step=0, loras=[str(lora)], lora_qkv=qkv)
        sampled.append(files[0].read_bytes())
    assert merged[0] == merged[1] != merged[2]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize(
    ("layer", "value", "message"),
    [
        ("unet.down_blocks.0.attentions.0.to_q", 1, "H3 does not have"),
        ("transformer.transformer_blocks.7.attn.to_out", 1, "to_out.0"),
        ("transformer.transformer_blocks.7.attn.to_q", torch.nan, "not finite"),
    ],
)
def test_a_foreign_or_diverged_lora_is_not_converted(tmp_path, capsys, layer, value, message):
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file({f"{layer}.lora_{side}.weight": value * torch.ones(2, 2) for side in "AB"}, source)
    assert convert(source, target, "--to", "comfyui") == 1
    assert (message in capsys.readouterr().err, target.exists()) == (True, False)


def test_convert_refuses(tmp_path, capsys):
    source = shutil.copy(example("lora_kohya"), tmp_path / "a.safetensors")
    assert convert(source, source, "--to", "comfyui") == 2
    assert source.read_bytes() == example("lora_kohya").read_bytes()
    assert convert(example("model_pruned"), tmp_path / "out", "--to", "diffusers") == 1
    assert "cannot become a stock model" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]
