"""Read a LoRA from diffusers, peft, ComfyUI, ai-toolkit, musubi-tuner or DiffSynth-Studio."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import MiniMaxH3LoraLoaderMixin
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY
from peft.utils.other import get_pattern_key

from h3core.errors import CheckpointError, ConfigError, suggest
from h3core.files import read_json
from h3core.weights import native
from h3core.weights.differences import Update, is_difference, read_differences, why_no_fit
from h3core.weights.lora_file import LORA_FILE, PREFIX, Lora, Pair
from h3core.weights.shards import open_weights, read_tensors

logger = logging.getLogger(__name__)

PEFT_FILE = "adapter_model.safetensors"
WRAPPER = re.compile(r"^(base_model\.model\.|model\.|pipe\.dit\.|diffusion_model\.|transformer\.|transformer_ref\.)+")
KEY = re.compile(r"(?P<layer>.+)\.(?:(?P<side>lora_A|lora_B|lora_down|lora_up)(?P<adapter>\.[^.]+)?\.weight|alpha)")
SIDES = {"lora_A": "down", "lora_down": "down", "lora_B": "up", "lora_up": "up", None: "alpha"}
RELEASED_HEAD_DIM = 128
GATE_FIRST = "swiglu_gate_first"


def lora_file_in(path: Path) -> Path | None:
    """Return `path` if it is a file, or else the LoRA in a run's or peft's folder."""
    return next((file for file in (path, path / LORA_FILE, path / PEFT_FILE) if file.is_file()), None)


@dataclass(frozen=True)
class Strength:
    """The user's settings for a LoRA: an `alpha` that replaces the file's, and a `scale` on top of that."""

    scale: float = 1.0
    alpha: float | None = None

    def __post_init__(self) -> None:
        if not math.isfinite(self.scale) or not (self.alpha is None or 0 < self.alpha < math.inf):
            given = f"{self.scale} and {self.alpha}"
            raise ConfigError("", f"A LoRA needs a finite scale and an alpha above 0, not {given}.")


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
    if (file := lora_file_in(path)) is None:
        raise CheckpointError(f"{path} contains neither {LORA_FILE} nor {PEFT_FILE}. Give the LoRA's file.")
    tensors, metadata = read_tensors(file)
    strength = strength or Strength()
    try:
        whole = {WRAPPER.sub("", key): tensor for key, tensor in tensors.items() if is_difference(key)}
        if len(whole) != sum(map(is_difference, tensors)):
            raise ValueError("it changes a layer a second time. Keep one adapter and one partition in a file.")
        layers, named_adapter = group_by_layer({key: part for key, part in tensors.items() if not is_difference(key)})
        if not layers and (not whole or strength.alpha):
            problem = "it has only .diff and .diff_b keys, which take no alpha. Give a scale instead."
            raise ValueError(problem if whole else "it is empty.")
        config, about = peft_config(file, metadata), json_object(metadata.get("h3core", "{}"), "its h3core metadata")
        in_native_names = any(map(is_native, layers))
        if about and in_native_names and strength.alpha:
            raise ValueError("h3core has already folded its alpha into the weights. Give a scale instead of an alpha.")
        has_own_alphas = any("alpha" in parts for parts in layers.values())
        shared_alpha = None if has_own_alphas else metadata.get("alpha")
        lora = {name: pair_of(name, parts, config, shared_alpha, strength) for name, parts in layers.items()}
        if strength == Strength() and lacks_alpha(file):
            warn_of_no_alpha(file, lora)
        if gate_first := is_gate_first(config, metadata):
            lora = with_value_first(lora)
        order = qkv or ("interleaved" if named_adapter else "stacked")
        if in_native_names:
            if named_adapter and qkv is None:
                logger.info("%s is read as interleaved QKV. If it was trained on a ComfyUI file, set stacked.", file)
            lora = from_native(lora, order, head_dim)
        differences = read_differences(whole, order, head_dim, gate_first, strength.scale)
    except ValueError as error:
        raise CheckpointError(f"{file} cannot be read as an H3 LoRA: {error!s:.400}") from None
    if any(key.startswith("transformer_ref.") for key in tensors):
        about["partition"] = "transformer_ref"
    if about.get("partition", "transformer") not in ("transformer", "transformer_ref"):
        raise CheckpointError(f"{file} names an unknown partition, {about['partition']!r:.80}. Get the file again.")
    return Update(lora, differences), about


def lacks_alpha(file: Path) -> bool:
    """Tell from a LoRA's header whether its alpha has to be given."""
    shards = open_weights(file)
    keys = [match for key in shards if (match := KEY.fullmatch(WRAPPER.sub("", key)))]
    # ComfyUI plays its own dialect at a scale of 1, so those who write it fold the alpha in.
    if not keys or any(is_native(key["layer"]) or not key["side"] for key in keys):
        return False
    return "alpha" not in shards.metadata and "lora_alpha" not in peft_config(file, shards.metadata)


def warn_of_no_alpha(file: Path, lora: Lora) -> None:
    logger.warning(
        "%s states no alpha, so its rank (%d) is used. If it was trained with another alpha, it will be too strong or "
        "too weak. Give that alpha as --lora-alpha, as `alpha` in frozen_adapters, or as `path_alpha` beside `path`.",
        file,
        max(len(pair.down) for pair in lora.values()),
    )


def is_gate_first(config: Mapping[str, Any], metadata: Mapping[str, str]) -> bool:
    """Whether SimpleTuner has marked the file's SwiGLU rows as being in MiniMax's order, whatever their names."""
    flag = config.get(GATE_FIRST, metadata.get(GATE_FIRST, False))
    if str(flag).lower() not in ("true", "false", "1", "0", "none"):
        raise ValueError(f"its {GATE_FIRST} is {flag!r:.80}, and must be true or false.")
    return str(flag).lower() in ("true", "1")


def with_value_first(lora: Lora) -> Lora:
    """Swap the SwiGLU halves of layers with diffusers' names. Native layers are swapped when they are renamed."""
    gated = {name: pair for name, pair in lora.items() if name.endswith(".ff.net.0.proj")}
    return lora | {name: pair._replace(up=native.swap_halves(pair.up)) for name, pair in gated.items()}


def group_by_layer(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, dict[str, torch.Tensor]], bool]:
    """Group tensors by layer. Also return whether the keys have peft's adapter name, as in DiffSynth's files."""
    layers: dict[str, dict[str, torch.Tensor]] = {}
    named = False
    for key, tensor in tensors.items():
        if (match := KEY.fullmatch(WRAPPER.sub("", key))) is None:
            raise ValueError(f"{key} is not a plain LoRA key. DoRA and LoKr are not supported.")
        tensor = tensor.float()
        if match["side"] and not tensor.isfinite().all():
            raise ValueError(f"{key} has values that are not finite. Its training diverged, so use an earlier step.")
        parts = layers.setdefault(match["layer"], {})
        if SIDES[match["side"]] in parts:
            raise ValueError(f"{key} adapts its layer a second time. Keep one adapter and one partition in a file.")
        parts[SIDES[match["side"]]], named = tensor, named or bool(match["adapter"])
    return layers, named


def json_object(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object. Get the file again.")
    return value


def peft_config(file: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    if file.name != PEFT_FILE:
        config = json_object(metadata.get(LORA_ADAPTER_METADATA_KEY, "{}"), f"its {LORA_ADAPTER_METADATA_KEY}")
        return {WRAPPER.sub("", key): value for key, value in config.items()}
    beside = read_json(file.with_name("adapter_config.json"))
    if not isinstance(beside, dict):
        raise ValueError("it needs adapter_config.json beside it for its alpha, but that file is missing or damaged.")
    return beside


def pair_of(
    name: str,
    parts: Mapping[str, torch.Tensor],
    config: Mapping[str, Any],
    shared_alpha: str | None,
    strength: Strength,
) -> Pair:
    down, up = parts.get("down"), parts.get("up")
    if down is None or up is None or (down.ndim, up.ndim) != (2, 2) or len(down) != up.shape[1]:
        raise ValueError(f"{name} needs two matrices of the same rank.")
    rank = len(down)
    if not rank:
        raise ValueError(f"{name} has rank 0, so it is empty. Export the LoRA again.")
    divisor = math.sqrt(rank) if config.get("use_rslora") and "alpha" not in parts else rank
    if strength.alpha is not None:
        alpha = strength.alpha
    elif "alpha" in parts:
        alpha = checked_alpha(parts["alpha"].squeeze().tolist(), name)
    elif "lora_alpha" in config:
        alpha = checked_alpha(configured_alpha(name, config), name)
    else:
        alpha = divisor if shared_alpha is None else checked_alpha(shared_alpha, name)
    return Pair(down, up, strength.scale * alpha / divisor)


def configured_alpha(name: str, config: Mapping[str, Any]) -> Any:
    patterns = config.get("alpha_pattern") or {}
    # In a ComfyUI file of ours the config speaks of the layers as diffusers will name them.
    names = (name, native.diffusers_names(f"{name}.weight")[0].removesuffix(".weight"))
    try:
        keys = [get_pattern_key(patterns.keys(), spelling) for spelling in names]
    except (AttributeError, re.error):
        raise ValueError("its alpha_pattern must map patterns of layers to numbers.") from None
    return next((patterns[key] for key in keys if key in patterns), config["lora_alpha"])


def checked_alpha(value: Any, name: str) -> float:
    try:
        alpha = float(value)
    except (TypeError, ValueError, OverflowError):
        alpha = math.nan
    if not math.isfinite(alpha):
        raise ValueError(f"the alpha of {name} is {value!r:.80}, and must be a finite number. Give the right one.")
    return alpha


def is_native(layer: str) -> bool:
    return layer.startswith("lora_unet_") or native.diffusers_names(f"{layer}.weight") != [f"{layer}.weight"]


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
    layers, _ = group_by_layer({key.removeprefix(PREFIX): tensor for key, tensor in converted.items()})
    pairs = {name: Pair(parts["down"], parts["up"]) for name, parts in layers.items()}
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
