"""Whole differences of weights and biases, which a LoRA's file may have as `<layer>.diff` and `<layer>.diff_b`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from h3core.errors import CheckpointError, suggest
from h3core.weights import native
from h3core.weights.lora_file import Lora

PARAMETERS = {"diff": "weight", "diff_b": "bias"}  # by a key's last part
FLAT_PREFIX = "lora_unet_"  # musubi-tuner's, after which every dot is an underscore
NATIVE_NAMES = (*native.PREFIXES, *native.PARTS, "qkv_proj", "final_norm")
WORDS = {word for name in NATIVE_NAMES for word in name.split(".") if "_" in word}  # that keep their underscores
FLAT_PART = re.compile("|".join([*sorted(WORDS), "[^_]+"]))

Differences = dict[str, torch.Tensor]  # by the weight's or bias's name in diffusers


class Update(NamedTuple):
    """All that one file adds to a model."""

    lora: Lora
    differences: Differences

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys([*self.lora, *(name.rpartition(".")[0] for name in self.differences)]))

    def input_width(self, layer: str) -> int | None:
        """The number of inputs that the update expects a layer to have. None if it changes no matrix there."""
        matrix = self.lora[layer].down if layer in self.lora else self.differences.get(f"{layer}.weight")
        return matrix.shape[1] if matrix is not None and matrix.ndim == 2 else None

    def added_to(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Add the update to the model's tensor `name`. The result is float32, unless nothing was added."""
        if pair := self.lora.get(name.removesuffix(".weight")):
            tensor = torch.addmm(tensor.float(), pair.up, pair.down, alpha=pair.scale)
        return tensor.float() + self.differences[name] if name in self.differences else tensor


def is_difference(key: str) -> bool:
    return key.rpartition(".")[2] in PARAMETERS


def with_dots(layer: str) -> str:
    """Give a layer's name in musubi-tuner's flat form its dots back."""
    return ".".join(FLAT_PART.findall(layer.removeprefix(FLAT_PREFIX))) if layer.startswith(FLAT_PREFIX) else layer


def diffusers_layers(layer: str) -> list[str]:
    """Name the layers in diffusers that a layer of any dialect stands for. A fused QKV is three."""
    return [name.removesuffix(".weight") for name in native.diffusers_names(f"{with_dots(layer)}.weight")]


def read_differences(
    tensors: Mapping[str, torch.Tensor], qkv: native.Qkv, head_dim: int, gate_first: bool, scale: float
) -> Differences:
    """Give a file's differences diffusers' names and row orders. `gate_first` is about keys in diffusers' names."""
    differences: Differences = {}
    for key, stored in tensors.items():
        layer, _, ending = key.rpartition(".")
        own_name, tensor = f"{with_dots(layer)}.{PARAMETERS[ending]}", stored.float()
        if not tensor.ndim or not tensor.isfinite().all():
            raise ValueError(f"{key} must be a vector or a matrix of finite values. Get the file again.")
        names = native.diffusers_names(own_name)
        if len(names) > 1 and len(tensor) % (3 * head_dim):
            raise ValueError(f"{key} has {len(tensor)} rows, which are not whole heads of {head_dim}.")
        is_reordered = names != [own_name] or (gate_first and ".ff.net.0.proj." in own_name)
        for name in names:
            if name in differences:
                raise ValueError(f"{key} changes {name} a second time. Keep one adapter and one partition in a file.")
            differences[name] = scale * (native.take_rows(tensor, name, qkv, head_dim) if is_reordered else tensor)
    return differences


def check_differences(differences: Differences, shapes: Mapping[str, tuple[int, ...]], path: Path | str) -> None:
    """Raise unless each difference is among `shapes`, the model's weights and biases, with the same shape."""
    for name, tensor in differences.items():
        if name not in shapes:
            raise CheckpointError(f"{path} changes {name}, which this model does not have. {suggest(name, shapes)}")
        if tensor.shape != tuple(shapes[name]):
            sizes = f"{list(tensor.shape)}, but here it is {list(shapes[name])}"
            raise CheckpointError(f"{path} changes {name} as {sizes}. {why_no_fit(name)}")


def why_no_fit(name: str) -> str:
    if not is_adaln(name):
        return "It is for another model."
    return (
        "AdaLN keys are for either pruned or unpruned bases, so use the base that this file was made for. "
        "A file for unpruned bases also plays on a pruned one, but only under frozen_adapters or with `sample --lora`."
    )


def is_adaln(layer: str) -> bool:
    return "adaln_proj" in layer or layer.startswith(("time_embedder", "norm_out.linear"))
