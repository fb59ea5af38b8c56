"""Describe a LoRA's file."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch

from h3core.files import in_number_order
from h3core.weights.convert import check_names
from h3core.weights.differences import FLAT_PREFIX, diffusers_layers, with_dots
from h3core.weights.lora_file import Pair
from h3core.weights.lora_metadata import trigger_words_of
from h3core.weights.lora_tools.low_rank import Errors, energy_of, summed_squares
from h3core.weights.stored_lora import PEFT_FILE, StoredLora, Strength, is_native

BLOCK = re.compile(r"(?:transformer_)?blocks\.(\d+)\.")


def inspect(path: Path, dtype: torch.dtype | None = None, alpha: float | None = None) -> dict[str, Any]:
    """Read a LoRA layer by layer. A strength is the Frobenius norm of an update, at the scale that the file states."""
    stored = StoredLora(path, Strength(alpha=alpha))
    check_names([name for layer in stored.layers for name in diffusers_layers(layer)], stored.file)
    layers, by_block, rounding = {}, defaultdict[str, float](float), Errors()
    for name in sorted(stored.layers, key=in_number_order):
        pair, (own_alpha, scale) = stored.pair(name), stored.alpha_and_scale(name)
        by_block[block_of(name)] += (energy := energy_of(pair))
        layers[name] = {"rank": stored.ranks[name], "alpha": own_alpha, "scale": scale, "strength": math.sqrt(energy)}
        if dtype:
            down, up = (matrix.to(dtype).float() for matrix in pair[:2])
            lost = Pair(torch.cat([pair.down - down, down]), torch.cat([pair.up, pair.up - up], dim=1), scale)
            rounding.add(name, energy_of(lost), energy)
    for name, key in stored.differences.items():
        by_block[block_of(name.rpartition(".")[0])] += summed_squares(stored.matrix(key))
    forms = [form for form in stored.tensors.meta_tensors.values() if form.ndim]
    found = {
        "file": str(stored.file),
        "dialect": dialect_of(stored),
        "bytes": stored.file.stat().st_size,
        "dtypes": sorted({str(form.dtype).removeprefix("torch.") for form in forms}),
        "ranks": sorted({layer["rank"] for layer in layers.values()}),
        "alphas": sorted({layer["alpha"] for layer in layers.values()}),
        "alpha_is_guessed": stored.lacks_alpha and alpha is None,
        "base": stored.about.get("base") or stored.metadata.get("ss_base_model_version"),
        "partition": stored.about.get("partition"),
        "step": stored.about.get("step"),
        "trigger_words": trigger_words_of(stored.about, stored.metadata),
        "training": stored.about.get("training"),
        "layer_kinds": dict(Counter(re.sub(r"\.\d+\.", ".*.", with_dots(name), count=1) for name in layers)),
        "differences": list(stored.differences),
        "strength_by_block": {block: math.sqrt(by_block[block]) for block in sorted(by_block, key=in_number_order)},
        "layers": layers,
    }
    if dtype:
        size = sum(form.numel() for form in forms) * dtype.itemsize
        found["in_dtype"] = {"dtype": str(dtype).removeprefix("torch."), "bytes": size, "error": rounding.overall}
    return found


def block_of(layer: str) -> str:
    """Give the number of a layer's main block, or "other"."""
    return match[1] if (match := BLOCK.match(with_dots(layer))) else "other"


def dialect_of(stored: StoredLora) -> str:
    names = [*stored.layers, *(name.rpartition(".")[0] for name in stored.differences)]
    if any(name.startswith(FLAT_PREFIX) for name in names):
        return "musubi-tuner (kohya)"
    if any(map(is_native, names)):
        return "DiffSynth-Studio" if stored.has_named_adapter else "ComfyUI"
    return "peft" if stored.file.name == PEFT_FILE else "SimpleTuner" if stored.is_gate_first else "diffusers"
