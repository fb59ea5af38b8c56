"""Read a LoRA from diffusers, peft, ComfyUI, ai-toolkit, musubi-tuner or DiffSynth-Studio."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import MiniMaxH3LoraLoaderMixin
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY
from peft.utils.other import get_pattern_key

from h3core.errors import CheckpointError, suggest
from h3core.files import read_json
from h3core.weights import native
from h3core.weights.lora_file import LORA_FILE, PREFIX, Lora, Pair
from h3core.weights.shards import read_tensors

logger = logging.getLogger(__name__)

PEFT_FILE = "adapter_model.safetensors"
WRAPPER = re.compile(r"^(base_model\.model\.|model\.|pipe\.dit\.|diffusion_model\.|transformer\.|transformer_ref\.)+")
KEY = re.compile(r"(?P<layer>.+)\.(?:(?P<side>lora_A|lora_B|lora_down|lora_up)(?P<adapter>\.[^.]+)?\.weight|alpha)")
SIDES = {"lora_A": "down", "lora_down": "down", "lora_B": "up", "lora_up": "up", None: "alpha"}
RELEASED_HEAD_DIM = 128


def lora_file_in(path: Path) -> Path | None:
    """The file itself, or the LoRA in a run's or peft's folder."""
    return (
        path
        if path.is_file()
        else next((path / name for name in (LORA_FILE, PEFT_FILE) if (path / name).is_file()), None)
    )


def read_lora(
    path: Path, qkv: native.Qkv | None = None, head_dim: int = RELEASED_HEAD_DIM
) -> tuple[Lora, dict[str, Any]]:
    """The LoRA in float32, and what is known about it. Without `qkv`, DiffSynth's files are taken as interleaved."""
    if (file := lora_file_in(path)) is None:
        raise CheckpointError(f"{path} holds neither {LORA_FILE} nor {PEFT_FILE}. Give the LoRA's file.")
    tensors, metadata = read_tensors(file)
    try:
        layers, named_adapter = group_by_layer(tensors)
        config = peft_config(file, metadata)
        shared_alpha = None if any("alpha" in parts for parts in layers.values()) else metadata.get("alpha")
        lora = {name: pair_of(name, parts, config, shared_alpha) for name, parts in layers.items()}
        if any(map(is_native, lora)):
            if named_adapter and qkv is None:
                logger.info("%s is taken as interleaved. If it was trained on a ComfyUI file, say stacked.", file)
            lora = from_native(lora, qkv or ("interleaved" if named_adapter else "stacked"), head_dim)
        about = json.loads(metadata.get("h3core", "{}"))
    except ValueError as error:
        raise CheckpointError(f"{file} cannot be read as an H3 LoRA: {error!s:.400}") from None
    if any(key.startswith("transformer_ref.") for key in tensors):
        about["partition"] = "transformer_ref"
    return lora, about


def group_by_layer(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, dict[str, torch.Tensor]], bool]:
    """Also says whether the keys carry peft's adapter name, which marks DiffSynth's files."""
    layers: dict[str, dict[str, torch.Tensor]] = {}
    named = False
    for key, tensor in tensors.items():
        if (match := KEY.fullmatch(WRAPPER.sub("", key))) is None:
            raise ValueError(f"{key} is no plain LoRA key. DoRA, LoKr and full differences are not supported.")
        if not (tensor := tensor.float()).isfinite().all():
            raise ValueError(f"{key} holds values that are not finite. Its training diverged; take an earlier step.")
        parts = layers.setdefault(match["layer"], {})
        if SIDES[match["side"]] in parts:
            raise ValueError(f"{key} adapts its layer a second time. Keep one adapter and one partition in a file.")
        parts[SIDES[match["side"]]], named = tensor, named or bool(match["adapter"])
    if not layers:
        raise ValueError("it is empty.")
    return layers, named


def peft_config(file: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    if file.name != PEFT_FILE:
        return {
            WRAPPER.sub("", key): value
            for key, value in json.loads(metadata.get(LORA_ADAPTER_METADATA_KEY, "{}")).items()
        }
    if (config := read_json(file.with_name("adapter_config.json"))) is None:
        raise ValueError("its alpha is in adapter_config.json, which is not beside it.")
    return dict(config)


def pair_of(name: str, parts: Mapping[str, torch.Tensor], config: Mapping[str, Any], shared_alpha: str | None) -> Pair:
    down, up = parts.get("down"), parts.get("up")
    if down is None or up is None or (down.ndim, up.ndim) != (2, 2) or len(down) != up.shape[1]:
        raise ValueError(f"{name} needs two matrices of one rank.")
    rank = len(down)
    if "alpha" in parts:
        return Pair(down, up, parts["alpha"].item() / rank)
    if "lora_alpha" in config:
        patterns = config.get("alpha_pattern") or {}
        # In a ComfyUI file of ours the config speaks of the layers as diffusers will name them.
        names = (name, native.diffusers_names(f"{name}.weight")[0].removesuffix(".weight"))
        keys = (get_pattern_key(patterns.keys(), spelling) for spelling in names)
        alpha = next((patterns[key] for key in keys if key in patterns), config["lora_alpha"])
        return Pair(down, up, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    return Pair(down, up, 1.0 if shared_alpha is None else float(shared_alpha) / rank)


def is_native(layer: str) -> bool:
    return layer.startswith("lora_unet_") or native.diffusers_names(f"{layer}.weight") != [f"{layer}.weight"]


def from_native(lora: Lora, qkv: native.Qkv, head_dim: int) -> Lora:
    """diffusers converts the names, and refuses those it does not know. It is given stacked rows and a scale of 1."""
    tensors: dict[str, torch.Tensor] = {}
    for name, (down, up, scale) in lora.items():
        if name.endswith("qkv_proj") and qkv == "interleaved":
            if len(up) % (3 * head_dim):
                raise ValueError(f"{name} has {len(up)} rows, which are not whole heads of {head_dim}.")
            up = torch.cat([native.take_rows(up, f".{part}.", qkv, head_dim) for part in native.QKV])
        tensors |= {f"diffusion_model.{name}.lora_A.weight": down, f"diffusion_model.{name}.lora_B.weight": scale * up}
    converted = MiniMaxH3LoraLoaderMixin.lora_state_dict(tensors)
    layers, _ = group_by_layer({key.removeprefix(PREFIX): tensor for key, tensor in converted.items()})
    pairs = {name: Pair(parts["down"], parts["up"]) for name, parts in layers.items()}
    # A fused QKV gives each of the three the whole rank, most of it zeros if they were trained apart.
    used = {name: Pair(pair.down[live := pair.up.any(dim=0)], pair.up[:, live]) for name, pair in pairs.items()}
    return {name: pair for name, pair in used.items() if len(pair.down)} or pairs


def check_fits(lora: Lora, shapes: Mapping[str, tuple[int, ...]], path: Path | str) -> None:
    """`shapes` are those of the model's linear layers. Nothing is skipped in silence."""
    for name, pair in lora.items():
        if name not in shapes:
            raise CheckpointError(f"{path} adapts {name}, which this model does not have. {suggest(name, shapes)}")
        if (shape := (len(pair.up), pair.down.shape[1])) != tuple(shapes[name]):
            why = (
                "A LoRA on AdaLN fits either pruned or unpruned bases."
                if is_adaln(name)
                else "It is for another model."
            )
            raise CheckpointError(f"{path} adapts {name} as {list(shape)}, but here it is {list(shapes[name])}. {why}")


def is_adaln(layer: str) -> bool:
    return "adaln_proj" in layer or layer.startswith(("time_embedder", "norm_out.linear"))
