"""A LoRA as its file has it: the layers under their own names, and each one's scale. Values are read on demand."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY
from peft.utils.other import get_pattern_key

from h3core.errors import CheckpointError, ConfigError
from h3core.files import read_json
from h3core.weights import native
from h3core.weights.differences import FLAT_PREFIX, is_difference
from h3core.weights.lora_file import LORA_FILE, PARTITION_NAMES, Pair
from h3core.weights.shards import open_weights

logger = logging.getLogger(__name__)

PEFT_FILE = "adapter_model.safetensors"
WRAPPER = re.compile(r"^(base_model\.model\.|model\.|pipe\.dit\.|diffusion_model\.|transformer\.|transformer_ref\.)+")
KEY = re.compile(r"(?P<layer>.+)\.(?:(?P<side>lora_A|lora_B|lora_down|lora_up)(?P<adapter>\.[^.]+)?\.weight|alpha)")
SIDES = {"lora_A": "down", "lora_down": "down", "lora_B": "up", "lora_up": "up", None: "alpha"}
PEFT_CONFIG = "adapter_config.json"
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


class StoredLora:
    """Opens a LoRA's file, or a run's or peft's folder, and checks its header."""

    def __init__(self, path: Path, strength: Strength | None = None) -> None:
        if (file := lora_file_in(path)) is None:
            raise CheckpointError(f"{path} contains neither {LORA_FILE} nor {PEFT_FILE}. Give the LoRA's file.")
        self.file, self.strength, self.tensors = file, strength or Strength(), open_weights(file)
        self.metadata = self.tensors.metadata
        with self.naming_the_file():
            self.differences = {WRAPPER.sub("", key): key for key in self.tensors if is_difference(key)}
            if len(self.differences) != sum(map(is_difference, self.tensors)):
                raise ValueError("it changes a layer a second time. Keep one adapter and one partition in a file.")
            self.layers, self.has_named_adapter = group_by_layer(key for key in self.tensors if not is_difference(key))
            if not self.layers and (not self.differences or self.strength.alpha):
                problem = "it has only .diff and .diff_b keys, which take no alpha. Give a scale instead."
                raise ValueError(problem if self.differences else "it is empty.")
            self.config = peft_config(file, self.metadata)
            self.about = json_object(self.metadata.get("h3core", "{}"), "its h3core metadata")
            self.in_native_names = any(map(is_native, self.layers))
            if self.about and self.in_native_names and self.strength.alpha:
                raise ValueError(
                    "h3core has already folded its alpha into the weights. Give a scale instead of an alpha."
                )
            self.is_gate_first = is_gate_first(self.config, self.metadata)
            self.has_own_alphas = any("alpha" in keys for keys in self.layers.values())
            self.ranks = {name: self.checked_rank(name) for name in self.layers}
        if any(key.startswith("transformer_ref.") for key in self.tensors):
            self.about["partition"] = "transformer_ref"
        if self.about.get("partition", "transformer") not in list(PARTITION_NAMES.values()):
            problem = f"names an unknown partition, {self.about['partition']!r:.80}"
            raise CheckpointError(f"{file} {problem}. Get the file again.")

    @contextmanager
    def naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise CheckpointError(f"{self.file} cannot be read as an H3 LoRA: {error!s:.400}") from None

    def checked_rank(self, name: str) -> int:
        down, up = (self.tensors.meta_tensors.get(self.layers[name].get(side, "")) for side in ("down", "up"))
        if down is None or up is None or (down.ndim, up.ndim) != (2, 2) or len(down) != up.shape[1]:
            raise ValueError(f"{name} needs two matrices of the same rank.")
        if not len(down):
            raise ValueError(f"{name} has rank 0, so it is empty. Export the LoRA again.")
        return len(down)

    @property
    def lacks_alpha(self) -> bool:
        """Whether its alpha has to be given. ComfyUI plays its dialect at a scale of 1, so that has it folded in."""
        is_stated = self.has_own_alphas or "alpha" in self.metadata or "lora_alpha" in self.config
        return bool(self.layers) and not (is_stated or self.in_native_names)

    def warn_if_no_alpha(self) -> None:
        if self.strength == Strength() and self.lacks_alpha:
            logger.warning(
                "%s states no alpha, so its rank (%d) is used. If it was trained with another alpha, it will be too "
                "strong or too weak. Give that alpha as --lora-alpha, as `alpha` in frozen_adapters, or as "
                "`path_alpha` beside `path`.",
                *(self.file, max(self.ranks.values())),
            )

    def alpha_and_scale(self, name: str) -> tuple[float, float]:
        """Find a layer's alpha, and the factor of its update."""
        keys, rank = self.layers[name], self.ranks[name]
        divisor = math.sqrt(rank) if self.config.get("use_rslora") and "alpha" not in keys else rank
        with self.naming_the_file():
            if self.strength.alpha is not None:
                alpha = self.strength.alpha
            elif "alpha" in keys:
                alpha = checked_alpha(self.tensors[keys["alpha"]].float().squeeze().tolist(), name)
            elif "lora_alpha" in self.config:
                alpha = checked_alpha(configured_alpha(name, self.config), name)
            elif "alpha" in self.metadata and not self.has_own_alphas:
                alpha = checked_alpha(self.metadata["alpha"], name)
            else:
                alpha = divisor
        return alpha, self.strength.scale * alpha / divisor

    def matrix(self, key: str) -> torch.Tensor:
        """Read a tensor in float32. It is a copy, so the file does not stay mapped."""
        tensor = self.tensors[key].to(torch.float32, copy=True)
        with self.naming_the_file():
            if not tensor.isfinite().all():
                raise ValueError(
                    f"{key} has values that are not finite. Its training diverged, so use an earlier step."
                )
        return tensor

    def pair(self, name: str) -> Pair:
        keys = self.layers[name]
        return Pair(self.matrix(keys["down"]), self.matrix(keys["up"]), self.alpha_and_scale(name)[1])


def is_gate_first(config: Mapping[str, Any], metadata: Mapping[str, str]) -> bool:
    """Whether SimpleTuner has marked the file's SwiGLU rows as being in MiniMax's order, whatever their names."""
    flag = config.get(GATE_FIRST, metadata.get(GATE_FIRST, False))
    if str(flag).lower() not in ("true", "false", "1", "0", "none"):
        raise ValueError(f"its {GATE_FIRST} is {flag!r:.80}, and must be true or false.")
    return str(flag).lower() in ("true", "1")


def group_by_layer(keys: Iterable[str]) -> tuple[dict[str, dict[str, str]], bool]:
    """Group keys by layer, as down, up and alpha. Also say whether they have an adapter's name, as DiffSynth's do."""
    layers: dict[str, dict[str, str]] = {}
    named = False
    for key in keys:
        if (match := KEY.fullmatch(WRAPPER.sub("", key))) is None:
            raise ValueError(f"{key} is not a plain LoRA key. DoRA and LoKr are not supported.")
        parts = layers.setdefault(match["layer"], {})
        if SIDES[match["side"]] in parts:
            raise ValueError(f"{key} adapts its layer a second time. Keep one adapter and one partition in a file.")
        parts[SIDES[match["side"]]], named = key, named or bool(match["adapter"])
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
    beside = read_json(file.with_name(PEFT_CONFIG))
    if not isinstance(beside, dict):
        raise ValueError("it needs adapter_config.json beside it for its alpha, but that file is missing or damaged.")
    return beside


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
    return layer.startswith(FLAT_PREFIX) or native.diffusers_names(f"{layer}.weight") != [f"{layer}.weight"]
