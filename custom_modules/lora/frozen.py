"""Add a file's update to the transformer as a frozen adapter.

Whole differences are expressed as LoRA layers too, so they are switched, scaled and planned like any other adapter.
"""

from __future__ import annotations

from typing import Any

import torch

from h3core.custom_modules.lora.adapters import LoraConfig, add_lora
from h3core.custom_modules.transformer import ConfigurableH3Transformer
from h3core.weights.differences import Update
from h3core.weights.lora_file import Pair


class AdaptedNorm(torch.nn.RMSNorm):
    """An RMSNorm whose weight adapters can change: it gains the output of `change`, a linear layer of zeros, for 1."""

    def __init__(self, norm: torch.nn.RMSNorm) -> None:
        super().__init__(list(norm.normalized_shape), norm.eps, device="meta")
        self.weight = norm.weight
        self.change = torch.nn.Linear(1, len(norm.weight), bias=False, device="meta")
        self.change.weight = torch.nn.Parameter(norm.weight.new_zeros(len(norm.weight), 1), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight + self.change(self.weight.new_ones(1, 1))[0]
        return torch.nn.functional.rms_norm(x, list(self.normalized_shape), weight, self.eps)


def add_frozen(model: ConfigurableH3Transformer, name: str, update: Update) -> None:
    """Add an adapter that computes `update`. Each layer has its own rank."""
    targets = {layer: linear_for(model, layer) for layer in update.layers}
    add_lora(model, name, LoraConfig(rank=1), list(targets.values()), seed=0)
    for source, target in targets.items():
        layer: Any = model.get_submodule(target)
        like, (down, up, _) = layer.lora_A[name].weight, as_one_pair(update, source, layer)
        layer.lora_A[name].weight, layer.lora_B[name].weight = frozen(down, like), frozen(up, like)
        if (bias := update.differences.get(f"{source}.bias")) is not None:
            layer.lora_B[name].bias, layer.lora_bias[name] = frozen(bias, like), True


def linear_for(model: ConfigurableH3Transformer, name: str) -> str:
    """Name the linear layer through which the module `name` is changed. A norm is given one."""
    module = model.get_submodule(name)
    if type(module) is torch.nn.RMSNorm:
        model.set_submodule(name, AdaptedNorm(module))
    return f"{name}.change" if isinstance(module, torch.nn.RMSNorm) else name


def as_one_pair(update: Update, name: str, layer: Any) -> Pair:
    """Join a layer's LoRA and the difference of its weight into one pair with a scale of 1."""
    pairs = [update.lora[name]] if name in update.lora else []
    if (whole := update.differences.get(f"{name}.weight")) is not None:
        outputs, inputs = (whole := whole.reshape(len(whole), -1)).shape
        pairs.append(Pair(torch.eye(inputs), whole) if inputs <= outputs else Pair(whole, torch.eye(outputs)))
    if not pairs:  # only the bias changes
        return Pair(torch.zeros(1, layer.in_features), torch.zeros(layer.out_features, 1))
    return Pair(torch.cat([pair.down for pair in pairs]), torch.cat([pair.scale * pair.up for pair in pairs], dim=1))


def frozen(values: torch.Tensor, like: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(values.to(like.device, like.dtype, copy=True).contiguous(), requires_grad=False)
