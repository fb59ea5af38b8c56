"""Write a LoRA for diffusers and for ComfyUI."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY, LORA_WEIGHT_NAME_SAFE

from h3core.weights import native
from h3core.weights.shards import write_tensors

LORA_FILE = LORA_WEIGHT_NAME_SAFE
COMFYUI_FILE = "lora_comfyui.safetensors"
EXTRA_FILE = "extra_weights.safetensors"
PREFIX = "transformer."  # without it the stock pipeline loads nothing
EXPORT_VERSION = 1


class Pair(NamedTuple):
    """One layer's update: `scale * up @ down`."""

    down: torch.Tensor  # (rank, inputs)
    up: torch.Tensor  # (outputs, rank)
    scale: float = 1.0


Lora = dict[str, Pair]  # by the layer's name in diffusers


def own_metadata(about: Mapping[str, Any]) -> dict[str, str]:
    return {"h3core": json.dumps({"format_version": EXPORT_VERSION, **about})}


def peft_metadata(shapes: Mapping[str, tuple[int, float]], prefix: str) -> dict[str, str]:
    """Record each layer's rank and alpha for diffusers. Without this, it gives all layers the same alpha."""
    rank, alpha = next(iter(shapes.values()))
    config = {
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(shapes),
        "rank_pattern": {f"^{name}": r for name, (r, _) in shapes.items() if r != rank},
        "alpha_pattern": {f"^{name}": a for name, (_, a) in shapes.items() if a != alpha},
    }
    return {LORA_ADAPTER_METADATA_KEY: json.dumps({prefix + key: value for key, value in config.items()})}


def write_diffusers_lora(path: Path, lora: Lora, about: Mapping[str, Any]) -> None:
    prefix = f"{about.get('partition', 'transformer')}."
    tensors = {
        f"{prefix}{name}.lora_{side}.weight": matrix
        for name, pair in lora.items()
        for side, matrix in zip("AB", pair[:2], strict=True)
    }
    shapes = {name: (len(pair.down), round(pair.scale * len(pair.down), 9)) for name, pair in lora.items()}
    write_tensors(path, tensors, peft_metadata(shapes, prefix) | own_metadata(about))


def write_comfyui_lora(path: Path, lora: Lora, about: Mapping[str, Any], dtype: torch.dtype | None = None) -> None:
    """Write a LoRA for ComfyUI. The scale is folded into the weights, so an alpha would be applied twice."""
    tensors: dict[str, torch.Tensor] = {}
    shapes: dict[str, tuple[int, float]] = {}
    for key, members in native.by_native_name(f"{name}.weight" for name in lora).items():
        layers = [name.removesuffix(".weight") for name in native.diffusers_names(key)]
        first = lora[members[0].removesuffix(".weight")]
        absent = Pair(first.down[:0], first.up[:, :0])  # of rank 0: its rows stay zero
        pairs = [lora.get(name, absent) for name in layers]
        down = torch.cat([pair.down for pair in pairs])
        up = native.join_rows([torch.block_diag(*(pair.scale * pair.up for pair in pairs))], key)
        if dtype:
            down, up = down.to(dtype), up.to(dtype)
        name = "diffusion_model." + key.removesuffix(".weight")
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        shapes |= dict.fromkeys(layers, (len(down), float(len(down))))
    write_tensors(path, tensors, peft_metadata(shapes, PREFIX) | own_metadata(about))
