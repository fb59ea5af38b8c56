"""Measure how much of a LoRA survives when it is merged into rounded weights, as ComfyUI's loader merges it.

In bf16, a change of less than half a step is rounded away. In int8, ComfyUI rounds at random, which keeps the change
on average but adds noise to it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from h3core.files import in_number_order
from h3core.weights import codes
from h3core.weights.comfyui.quantized import dequantize_rows
from h3core.weights.lora_file import Pair
from h3core.weights.source import DiffusersSource

LAYERS, ROWS = 6, 256  # that are measured; each row is rounded by itself


class Survival(NamedTuple):
    """How much of a LoRA survives. `bf16` and `int8` are 1 minus the relative error of its effect, at least 0."""

    change: float  # the update's size, as a share of the weights'
    bf16: float
    int8: float


def measure_survival(lora: Mapping[str, Pair], source: DiffusersSource) -> Survival | None:
    """Measure a few evenly spread layers. Return None for a LoRA that changes none of them."""
    # ComfyUI's int8 files quantise only the main blocks' projections.
    names = [name for name in lora if name.startswith("transformer_blocks.") and "adaln" not in name] or list(lora)
    names.sort(key=in_number_order)
    generator = torch.Generator().manual_seed(0)
    sums = torch.zeros(5, dtype=torch.float64)
    for place in evenly(len(names), LAYERS).tolist():
        pair = lora[names[place]]
        rows = evenly(len(pair.up), ROWS)
        weight = rows_of(source, f"{names[place]}.weight", rows)
        update = pair.scale * pair.up[rows].float() @ pair.down.float()
        errors = (merged_in_bf16(weight, update) - update, merged_in_int8(weight, update, generator) - update)
        # A LoRA learns to answer the inputs that it meets, so its own rows stand for those.
        effects = [part @ update.T / update.norm().clamp(min=1e-30) for part in (update, *errors)]
        sums += torch.stack([part.double().square().sum() for part in (update, weight, *effects)])
    of_update, of_weights, of_effect, *of_errors = sums.tolist()
    if not (of_effect > 0 and of_weights > 0):
        return None
    bf16, int8 = (max(0.0, 1 - math.sqrt(error / of_effect)) for error in of_errors)
    return Survival(math.sqrt(of_update / of_weights), bf16, int8)


def evenly(count: int, most: int) -> torch.Tensor:
    return torch.linspace(0, count - 1, min(count, most)).round().long()


def rows_of(source: DiffusersSource, name: str, rows: torch.Tensor) -> torch.Tensor:
    """Read some rows of a weight in float32. The others are not dequantised."""
    coding = source.codings.get(name)
    if coding is None:
        return source.weight(name)[rows].float()
    values, scales = source.codes(name)
    return dequantize_rows(values[rows].view(codes.DTYPES[coding.scheme]), scales[rows], coding)


def merged_in_bf16(weight: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
    """Return what is left of the update after it is merged into bf16 weights."""
    base = weight.bfloat16().float()
    return (base + update).bfloat16().float() - base


def merged_in_int8(weight: torch.Tensor, update: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return what is left of the update in a ConvRot file, which is dequantised to bf16 and gets new scales."""
    rotation = codes.rotation_matrix(codes.fitting_group(codes.CONVROT_GROUP, weight.shape[1]))

    def rounded(values: torch.Tensor, offset: torch.Tensor | float) -> torch.Tensor:
        rotated = codes.rotate_groups(values, rotation)
        scales = rotated.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
        return codes.rotate_groups((rotated / scales + offset).floor().clamp(-128, 127) * scales, rotation)

    base = rounded(weight, 0.5)
    return rounded(base.bfloat16().float() + update, torch.rand(weight.shape, generator=generator)) - base
