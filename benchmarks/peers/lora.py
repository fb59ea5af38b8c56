"""Give each trainer's LoRA the same values, and compare the gradients.

DiffSynth-Studio has one adapter for Q, K and V together, where diffusers' layers have three. Those three get the same
first matrix here. They then compute the same, and the sum of its three gradients is the joint adapter's gradient.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import peft
import torch

from benchmarks.peers.inputs import drawn
from h3core.custom_modules.lora.adapters import PROJECTIONS
from h3core.weights import native

Gradients = dict[str, torch.Tensor]  # on the host, by the layer's native name and the matrix


class Adapter(NamedTuple):
    """The two matrices that adapt one layer of diffusers' model."""

    down: torch.Tensor
    up: torch.Tensor


Adapters = dict[str, Adapter]  # by the name of the layer's weight in diffusers


def add_peft_lora(model: Any, rank: int) -> None:
    """Adapt the layers that h3core adapts by default, with peft's own LoRA layer."""
    pattern = rf"transformer_blocks\..*({'|'.join(PROJECTIONS)})"
    model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern))


def adapters_of(model: torch.nn.Module) -> Adapters:
    """Find a model's adapters, under its own names for the weights that they adapt."""
    return {
        f"{name}.weight": Adapter(layer.lora_A["default"].weight, layer.lora_B["default"].weight)
        for name, layer in model.named_modules()
        if isinstance(layer, peft.tuners.lora.Linear)
    }


def shared_adapter(name: str, rank: int, shape: torch.Size) -> Adapter:
    """Draw the adapter of diffusers' weight of this name and shape. With `up` at zero, `down` would get no gradient."""
    down = drawn(f"{native.native_name(name)} down", rank, shape[1]) * shape[1] ** -0.5
    return Adapter(down, 0.02 * drawn(f"{name} up", shape[0], rank))


@torch.no_grad()
def share_lora(model: torch.nn.Module) -> None:
    """Fill the LoRA of a model that has diffusers' names."""
    for name, (down, up) in adapters_of(model).items():
        shared = shared_adapter(name, len(down), torch.Size([len(up), down.shape[1]]))
        down.copy_(shared.down)
        up.copy_(shared.up)


def gradient_of(weight: torch.Tensor) -> torch.Tensor:
    """Copy a weight's gradient to the host. One that is missing counts as zeros, and so shows as a distance."""
    return torch.zeros(weight.shape) if weight.grad is None else weight.grad.to("cpu", torch.float32, copy=True)


def lora_gradients(model: torch.nn.Module) -> Gradients:
    """Read the LoRA's gradients off a model that has diffusers' names."""
    adapters, gradients = adapters_of(model), {}
    for joint in native.by_native_name(adapters):
        parts = [adapters[name] for name in native.diffusers_names(joint)]
        gradients[f"{joint} down"] = torch.stack([gradient_of(part.down) for part in parts]).sum(dim=0)
        gradients[f"{joint} up"] = native.join_rows([gradient_of(part.up) for part in parts], joint)
    return gradients


def gradient_distance(found: Gradients, expected: Gradients) -> float:
    """Return the largest relative distance of any matrix in `found`. It is NaN if any gradient is."""
    distances = [(gradient - expected[name]).norm() / expected[name].norm() for name, gradient in found.items()]
    return float(torch.stack(distances).max())
