"""Read a LoRA from diffusers, peft, ComfyUI, ai-toolkit, musubi-tuner or DiffSynth-Studio."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import MiniMaxH3LoraLoaderMixin

from h3core.errors import CheckpointError, suggest
from h3core.weights import native
from h3core.weights.differences import Update, read_differences, why_no_fit
from h3core.weights.lora_file import Lora, Pair
from h3core.weights.stored_lora import StoredLora, Strength, group_by_layer

logger = logging.getLogger(__name__)

RELEASED_HEAD_DIM = 128


def read_lora(
    path: Path, qkv: native.Qkv | None = None, head_dim: int = RELEASED_HEAD_DIM, strength: Strength | None = None
) -> tuple[Lora, dict[str, Any]]:
    """Read a file that must be a plain LoRA, with its metadata."""
    update, about = read_update(path, qkv, head_dim, strength)
    if update.differences:
        raise CheckpointError(
            f"{path} has .diff or .diff_b keys (for {min(update.differences)}), which a plain LoRA cannot express. So "
            "it cannot be trained further or converted. Use it under frozen_adapters, with `sample --lora`, or with "
            "`convert --merge`."
        )
    return update.lora, about


def read_update(
    path: Path, qkv: native.Qkv | None = None, head_dim: int = RELEASED_HEAD_DIM, strength: Strength | None = None
) -> tuple[Update, dict[str, Any]]:
    """Read a LoRA and its whole differences in float32, with its metadata.

    Without `qkv`, DiffSynth's files are read as interleaved. As in ComfyUI, no alpha applies to the differences.
    """
    stored = StoredLora(path, strength)
    lora = {name: stored.pair(name) for name in stored.layers}
    stored.warn_if_no_alpha()
    order = qkv or ("interleaved" if stored.has_named_adapter else "stacked")
    with stored.naming_the_file():
        if stored.is_gate_first:
            lora = with_value_first(lora)
        if stored.in_native_names:
            if stored.has_named_adapter and qkv is None:
                logger.info(
                    "%s is read as interleaved QKV. If it was trained on a ComfyUI file, set stacked.", stored.file
                )
            lora = from_native(lora, order, head_dim)
        whole = {name: stored.tensors[key] for name, key in stored.differences.items()}
        differences = read_differences(whole, order, head_dim, stored.is_gate_first, stored.strength.scale)
    return Update(lora, differences), stored.about


def with_value_first(lora: Lora) -> Lora:
    """Swap the SwiGLU halves of layers with diffusers' names. Native layers are swapped when they are renamed."""
    gated = {name: pair for name, pair in lora.items() if name.endswith(".ff.net.0.proj")}
    return lora | {name: pair._replace(up=native.swap_halves(pair.up)) for name, pair in gated.items()}


def from_native(lora: Lora, qkv: native.Qkv, head_dim: int) -> Lora:
    """Convert native names through diffusers, which refuses unknown ones. It gets stacked rows and a scale of 1."""
    tensors: dict[str, torch.Tensor] = {}
    for name, (down, up, scale) in lora.items():
        if name.endswith("qkv_proj") and qkv == "interleaved":
            if len(up) % (3 * head_dim):
                raise ValueError(f"{name} has {len(up)} rows, which are not whole heads of {head_dim}.")
            up = torch.cat([native.take_rows(up, f".{part}.", qkv, head_dim) for part in native.QKV])
        tensors |= {f"diffusion_model.{name}.lora_A.weight": down, f"diffusion_model.{name}.lora_B.weight": scale * up}
    converted = MiniMaxH3LoraLoaderMixin.lora_state_dict(tensors)
    layers, _ = group_by_layer(converted)
    pairs = {name: Pair(converted[keys["down"]], converted[keys["up"]]) for name, keys in layers.items()}
    # A fused QKV gives each of the three the whole rank, most of it zeros if they were trained apart.
    used = {name: Pair(pair.down[live := pair.up.any(dim=0)], pair.up[:, live]) for name, pair in pairs.items()}
    return {name: pair for name, pair in used.items() if len(pair.down)} or pairs


def check_fits(lora: Lora, shapes: Mapping[str, tuple[int, ...]], path: Path | str) -> None:
    """Raise unless every layer of the LoRA is among `shapes`, the model's linear layers, with the same shape."""
    for name, pair in lora.items():
        if name not in shapes:
            raise CheckpointError(f"{path} adapts {name}, which this model does not have. {suggest(name, shapes)}")
        if (shape := (len(pair.up), pair.down.shape[1])) != tuple(shapes[name]):
            sizes = f"{list(shape)}, but here it is {list(shapes[name])}"
            raise CheckpointError(f"{path} adapts {name} as {sizes}. {why_no_fit(name)}")
