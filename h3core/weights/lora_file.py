"""Our LoRA files: diffusers' format, with the metadata that carries alpha."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY, LORA_WEIGHT_NAME_SAFE

from h3core.weights.shards import write_tensors

LORA_FILE = LORA_WEIGHT_NAME_SAFE
EXTRA_FILE = "extra_weights.safetensors"
PREFIX = "transformer."  # without it the stock pipeline loads nothing
EXPORT_VERSION = 1


def own_metadata(about: Mapping[str, Any]) -> dict[str, str]:
    return {"h3core": json.dumps({"format_version": EXPORT_VERSION, **about})}


def write_lora(
    path: Path, weights: Mapping[str, torch.Tensor], rank: int, alpha: float, about: Mapping[str, Any]
) -> None:
    targets = sorted({name.rpartition(".lora_")[0] for name in weights})
    config = {f"{PREFIX}r": rank, f"{PREFIX}lora_alpha": alpha, f"{PREFIX}target_modules": targets}
    metadata = {LORA_ADAPTER_METADATA_KEY: json.dumps(config), **own_metadata(about)}
    write_tensors(path, {PREFIX + name: weight for name, weight in weights.items()}, metadata)
