"""Write a LoRA for diffusers and for ComfyUI."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY, LORA_WEIGHT_NAME_SAFE

from h3core.weights import native
from h3core.weights.lora_metadata import lora_metadata
from h3core.weights.shards import Tensors, write_tensors

LORA_FILE = LORA_WEIGHT_NAME_SAFE
COMFYUI_FILE = "lora_comfyui.safetensors"
EXTRA_FILE = "extra_weights.safetensors"
FILE_DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PREFIX = "transformer."  # without it the stock pipeline loads nothing
PARTITION_NAMES = {"fl2va": "transformer", "ref2va": "transformer_ref"}  # of the folders, by what users call them
PARTITION_NAMES |= {folder: folder for folder in PARTITION_NAMES.values()}


class Pair(NamedTuple):
    """One layer's update: `scale * up @ down`."""

    down: torch.Tensor  # (rank, inputs)
    up: torch.Tensor  # (outputs, rank)
    scale: float = 1.0


Lora = dict[str, Pair]  # by the layer's name in diffusers


def is_shared_by_partitions(name: str) -> bool:
    """Whether a layer is one of attention or the MLP. Those weights of the two partitions have a cosine of 0.9997."""
    return ".attn." in name or ".ff." in name


def peft_settings(shapes: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    """State each layer's rank and alpha as peft's config does."""
    rank, alpha = next(iter(shapes.values()))
    return {
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(shapes),
        "rank_pattern": {f"^{name}": r for name, (r, _) in shapes.items() if r != rank},
        "alpha_pattern": {f"^{name}": a for name, (_, a) in shapes.items() if a != alpha},
    }


def peft_metadata(settings: Mapping[str, Any], prefix: str) -> dict[str, str]:
    """Record peft's settings for diffusers. Without this, it gives all layers the same alpha."""
    return {LORA_ADAPTER_METADATA_KEY: json.dumps({prefix + key: value for key, value in settings.items()})}


def write_diffusers_lora(path: Path, lora: Lora, about: Mapping[str, Any], dtype: torch.dtype | None = None) -> None:
    prefix = f"{about.get('partition', 'transformer')}."
    tensors = {
        f"{prefix}{name}.lora_{side}.weight": matrix
        for name, pair in lora.items()
        for side, matrix in zip("AB", pair[:2], strict=True)
    }
    shapes = {name: (len(pair.down), round(pair.scale * len(pair.down), 9)) for name, pair in lora.items()}
    write_in_dtype(path, tensors, peft_metadata(peft_settings(shapes), prefix) | lora_metadata(about), dtype)


def write_comfyui_lora(
    path: Path,
    lora: Lora,
    about: Mapping[str, Any],
    dtype: torch.dtype | None = None,
    differences: Mapping[str, torch.Tensor] | None = None,
) -> None:
    """Write a LoRA for ComfyUI. The scale is folded into the weights, so an alpha would be applied twice.

    `differences` are whole changes of weights and biases, by their names in diffusers.
    """
    tensors: dict[str, torch.Tensor] = {}
    shapes: dict[str, tuple[int, float]] = {}
    for key, members in native.by_native_name(f"{name}.weight" for name in lora).items():
        layers = [name.removesuffix(".weight") for name in native.diffusers_names(key)]
        first = lora[members[0].removesuffix(".weight")]
        absent = Pair(first.down[:0], first.up[:, :0])  # of rank 0: its rows stay zero
        pairs = [lora.get(name, absent) for name in layers]
        down = torch.cat([pair.down for pair in pairs])
        up = native.join_rows([torch.block_diag(*(pair.scale * pair.up for pair in pairs))], key)
        name = "diffusion_model." + key.removesuffix(".weight")
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        shapes |= dict.fromkeys(layers, (len(down), float(len(down))))
    whole = differences or {}
    for key, members in native.by_native_name(whole).items():
        parts = [whole.get(name, torch.zeros_like(whole[members[0]])) for name in native.diffusers_names(key)]
        layer, _, kind = key.rpartition(".")
        tensors[f"diffusion_model.{layer}.{'diff' if kind == 'weight' else 'diff_b'}"] = native.join_rows(parts, key)
    metadata = peft_metadata(peft_settings(shapes), PREFIX) if shapes else {}
    write_in_dtype(path, tensors, metadata | lora_metadata(about), dtype)


def write_in_dtype(path: Path, tensors: Tensors, metadata: Mapping[str, str], dtype: torch.dtype | None) -> None:
    forms = {name: torch.empty_like(tensor, dtype=dtype, device="meta") for name, tensor in tensors.items()}
    write_tensors(path, forms, metadata, load=tensors.__getitem__)
