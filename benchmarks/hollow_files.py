"""Files of the released model's sizes that take almost no room on the disk, since most of their bytes are holes."""

from __future__ import annotations

import json
import re
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch

from h3core.custom_modules.loading import Storage, empty_transformer
from h3core.files import read_json, write_json
from h3core.weights import native
from h3core.weights.codes import CONVROT_GROUP, Coding
from h3core.weights.comfyui.quantized import FP4_BLOCK
from h3core.weights.comfyui.text_encoder import TEXT_LAYER
from h3core.weights.comfyui.vaes import CLASSES, VIDEO_NAMES, fold_weight_norms
from h3core.weights.pretrained import MINI_FOLDER
from h3core.weights.shards import DTYPES, STEM
from h3core.weights.source import TIME_TABLE

FILLED_BYTES = 64  # at the start of each tensor, so that none is all zeros
QWEN3_VL_32B = {"vocab_size": 151_936, "hidden_size": 5120, "intermediate_size": 25_600, "head_dim": 128}
QWEN3_VL_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
Tensors = dict[str, torch.Tensor]


def write_hollow(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """A safetensors file in which the tensors on `meta` have no values."""
    codes, header, offset = {dtype: code for code, dtype in DTYPES.items()}, {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].element_size()):
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": codes[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            # The byte 0x38 makes a small, finite number in every dtype.
            file.write(b"\x38" * min(FILLED_BYTES, tensor.nbytes) if tensor.is_meta else tensor.numpy().tobytes())
        file.truncate(8 + len(text) + offset)


def write_pruned_int8(path: Path) -> None:
    """The transformer as ComfyUI's pruned int8 file."""
    table = torch.zeros(1025, 8)
    weights = empty_transformer({"time_embed_dim": table.shape[1]}, torch.bfloat16, table).state_dict()
    tensors = {TIME_TABLE: table}
    for key, names in native.by_native_name(weights).items():
        tensors[key] = native.join_rows([weights[name] for name in native.diffusers_names(key)], key)
        if Storage(fold_adaln=True).is_large(names[0]):
            tensors[key] = tensors[key].to(torch.int8)
            tensors[f"{key}_scale"] = tensors[key][:, :1].float()
            tensors[key.removesuffix("weight") + "comfy_quant"] = Coding("int8", CONVROT_GROUP).describe()
    write_hollow(path, tensors)


def write_base(folder: Path) -> None:
    """A checkpoint with the transformer in bf16 and both VAEs. Its tokenizer is the miniature's."""
    for name in ("tokenizer", "processor"):
        shutil.copytree(MINI_FOLDER / name, folder / name)
    encoder = read_json(MINI_FOLDER / "text_encoder" / "config.json")
    encoder["text_config"] |= QWEN3_VL_32B
    encoder["text_config"]["rope_parameters"]["mrope_section"] = [24, 20, 20]
    write_json(folder / "text_encoder" / "config.json", encoder)
    models = {"transformer": empty_transformer({}, torch.bfloat16), **{name: empty_vae(name) for name in CLASSES}}
    for name, model in models.items():
        model.save_config(folder / name)
        write_hollow(folder / name / f"{STEM}.safetensors", model.state_dict())


def empty_vae(component: str) -> Any:
    channels = {"vae": 24, "audio_vae": 32}[component]
    with torch.device("meta"), warnings.catch_warnings(action="ignore", category=FutureWarning):
        return getattr(diffusers, CLASSES[component])(latents_mean=[0.0] * channels, latents_std=[1.0] * channels)


def write_comfyui_vaes(video_path: Path, audio_path: Path) -> None:
    video: Tensors = {}
    for name, tensor in empty_vae("vae").state_dict().items():
        for pattern, replacement in VIDEO_NAMES.items():
            name = re.sub(pattern, replacement, name)
        video[name] = torch.cat([video[name], tensor.half()]) if name in video else tensor.half()
    write_hollow(video_path, video)
    audio = empty_vae("audio_vae")
    fold_weight_norms(audio)
    write_hollow(audio_path, audio.state_dict())


def write_nvfp4_encoder(path: Path, base: Path) -> None:
    """The text encoder as ComfyUI's nvfp4 file, without the vision tower's weights."""
    from transformers import Qwen3VLConfig, Qwen3VLTextModel

    config = Qwen3VLConfig.from_pretrained(base / "text_encoder").text_config
    config.num_hidden_layers = TEXT_LAYER
    with torch.device("meta"):
        weights = Qwen3VLTextModel(config).state_dict()
        tensors = {f"model.{name}": tensor.bfloat16() for name, tensor in weights.items() if name != "norm.weight"}
        tensors["visual.deepstack_merger_list.0.norm.bias"] = torch.empty(4608, dtype=torch.bfloat16)
    description = torch.tensor(list(json.dumps({"format": "nvfp4"}).encode()), dtype=torch.uint8)
    for name, weight in list(tensors.items()):
        if name.endswith("_proj.weight"):
            tensors[name] = weight[:, ::2].to(torch.uint8)
            tensors[f"{name}_scale"] = weight[:, ::FP4_BLOCK].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_2"] = weight[0, 0].float()
            tensors[name.removesuffix("weight") + "comfy_quant"] = description
    write_hollow(path, tensors)
