"""Telling what a file is, downloads that cannot be trained as they are given, and files larger than memory."""

import json
import sys

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from h3core.cli.main import main
from h3core.weights import kinds
from h3core.weights.pretrained import MINI_FOLDER
from h3core.weights.shards import open_weights, read_metadata
from tests.weights.support import LORAS, MODELS, component


def kind_of(path):
    shards = open_weights(path)
    return kinds.identify(shards.meta_tensors, shards.metadata)


def test_each_example_is_known_by_its_header(files):
    components = {
        kinds.TEXT_ENCODER: ["text_encoder_bf16", "text_encoder_int8_convrot", "text_encoder_nvfp4_awq"],
        kinds.VAE: ["video_vae_fp16", "video_vae_int8_convrot", "video_vae_resnets"],
        kinds.AUDIO_VAE: ["audio_vae_fp32"],
        kinds.UNKNOWN: ["nvfp4_layer"],
    }
    wanted = {files.component(name): kind for kind, names in components.items() for name in names}
    wanted |= {files.example(name): kinds.TRANSFORMER for name in MODELS}
    wanted |= {files.example(name): kinds.LORA for name in LORAS}
    assert {path: kind_of(path) for path in wanted} == wanted


def test_the_parts_of_a_diffusers_checkpoint_are_known():
    found = [kind_of(MINI_FOLDER / part) for part in ("transformer", "text_encoder", "vae", "audio_vae")]
    assert found == [kinds.TRANSFORMER, kinds.TEXT_ENCODER, kinds.DIFFUSERS_VAE, kinds.DIFFUSERS_VAE]


def test_the_image_models_vae_is_known_by_flat_convolutions_or_its_metadata():
    tensors = load_file(component("video_vae_resnets"))
    flat = tensors | {"encoder.conv_in.weight": tensors["encoder.conv_in.weight"][:, :, 0]}
    assert kinds.identify(tensors, {}) == kinds.VAE
    assert kinds.identify(flat, {}) == kinds.identify(tensors, {"minimax_h3_image_vae": "{}"}) == kinds.IMAGE_MODEL


def test_check_says_what_to_do_with_minimaxs_own_layout_and_the_image_model(make_config, tmp_path, capsys):
    def write(name, tensors=(), class_name=None):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if class_name:
            path.write_text(json.dumps({"_class_name": class_name}))
        else:
            save_file({tensor: torch.ones(1) for tensor in tensors}, path)

    write("download/FL2VA/transformer/config.json", class_name="MiniMaxH3DiTModel")
    write("download/FL2VA/transformer/model.safetensors", ["video_patch_proj.weight"])
    write("download/FL2VA/video_vae/model.safetensors", ["weight"])
    write("stills/modular_model_index.json", class_name="MiniMaxH3ImageModularPipeline")
    write("stills.safetensors", ["video_patch_proj.weight", "final_layer.video_out.weight"])
    inner = str(tmp_path / "download" / "FL2VA" / "transformer")
    base = "pretrained_model_name_or_path"
    cases = [
        (base, tmp_path / "download", f"transformer_path to {inner}"),
        (base, tmp_path / "download" / "FL2VA", f"transformer_path to {inner}"),
        (base, "MiniMaxAI/MiniMax-H3/Ref2VA", "transformer_path to MiniMaxAI/MiniMax-H3/Ref2VA/transformer"),
        (base, tmp_path / "stills", "is MiniMax-H3-Image, another architecture"),
        (base, "MiniMaxAI/MiniMax-H3-Image", "is MiniMax-H3-Image, another architecture"),
        ("transformer_path", tmp_path / "download", "FL2VA/transformer"),
        ("transformer_path", tmp_path / "download" / "FL2VA", "FL2VA/transformer"),
        ("transformer_path", tmp_path / "stills.safetensors", "MiniMax-H3-Image, another architecture"),
    ]
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(make_config()))
    for key, value, advice in cases:
        assert main(["check", "--config", str(tmp_path / "run.yaml"), f"{key}={value}"]) == 2
        error = capsys.readouterr().err
        assert f"error: {key}: " in error
        assert advice in error


@pytest.mark.skipif(sys.platform == "win32", reason="the file would not be sparse")
def test_a_file_larger_than_memory_opens_and_gives_rows(tmp_path):
    count = 2 + (psutil.virtual_memory().total + psutil.swap_memory().total) // 2**30
    header = {
        f"table{index}": {"dtype": "F32", "shape": [2**26, 4], "data_offsets": [index * 2**30, (index + 1) * 2**30]}
        for index in range(count)
    }
    text = json.dumps(header | {"__metadata__": {"a": "b"}}).encode().ljust(2**20 - 8)
    path = tmp_path / "large.safetensors"
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek(2**20 + count * 2**30 - 16)
        file.write(torch.arange(4.0).numpy().tobytes())
    before = psutil.Process().memory_info().rss
    table = open_weights(path)[f"table{count - 1}"]
    assert table[[0, -1]].tolist() == [[0, 0, 0, 0], [0, 1, 2, 3]]
    assert psutil.Process().memory_info().rss - before < 2**28
    assert read_metadata(path) == {"a": "b"}
    path.unlink()
