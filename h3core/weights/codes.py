"""How ComfyUI files store a quantised layer: `.weight`, `.weight_scale`, and JSON in `.comfy_quant`."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import dataclass
from typing import Literal

import torch

FORMATS: dict[str, Literal["int8", "fp8"]] = {"int8_tensorwise": "int8", "float8_e4m3fn": "fp8"}
DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
CONVROT_GROUP = 256  # as in ComfyUI's files


@dataclass(frozen=True)
class Coding:
    scheme: Literal["int8", "fp8", "nf4"]
    group: int = 0  # ConvRot: the codes store the weight with each `group` columns rotated

    @classmethod
    def read(cls, description: torch.Tensor) -> Coding:
        """Read a `.comfy_quant` tensor. Raise ValueError for a format that we do not know."""
        fields = json.loads(description.numpy().tobytes())
        if not isinstance(fields, dict) or fields.get("format") not in FORMATS:
            raise ValueError(f"the quantisation {fields!r:.100} is unknown; {' and '.join(FORMATS)} can be read")
        fields |= fields.get("params") or {}
        group = fields.get("convrot_groupsize") if fields.get("convrot") else 0
        if fields.get("convrot") and group not in [4**power for power in range(1, 7)]:
            raise ValueError(f"the ConvRot group size {group!r} is not a power of 4")
        return cls(FORMATS[fields["format"]], group or 0)

    def fits(self, stored: torch.Tensor, num_scales: int) -> bool:
        """Whether a stored weight and the number of its scales are as this coding has them."""
        if stored.dtype != DTYPES[self.scheme] or stored.ndim != 2:
            return False
        return num_scales in (1, len(stored)) and stored.shape[1] % (self.group or 1) == 0

    def describe(self) -> torch.Tensor:
        name = next(name for name, scheme in FORMATS.items() if scheme == self.scheme)
        rotation = {"convrot": True, "convrot_groupsize": self.group} if self.group else {}
        return torch.tensor(list(json.dumps({"format": name, **rotation}).encode()), dtype=torch.uint8)


def fitting_group(group: int, columns: int) -> int:
    """The largest ConvRot group up to `group` that divides a layer's columns. Only a narrow model needs less."""
    while group and columns % group:
        group //= 4
    return group


def rotation_matrix(group: int) -> torch.Tensor:
    """Make ConvRot's rotation matrix, which is symmetric and its own inverse."""
    four = 1 - 2 * torch.eye(4).flip(0)
    return functools.reduce(torch.kron, [four] * round(math.log(group, 4)), torch.ones(1, 1)) / math.sqrt(group)


def rotate_groups(values: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return (values.unflatten(-1, (-1, len(matrix))) @ matrix.to(values.dtype)).flatten(-2)
