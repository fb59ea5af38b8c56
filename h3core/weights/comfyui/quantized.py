"""Read a file whose layers may be quantised as plain weights: int8 and fp8, with or without ConvRot, and nvfp4."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from h3core.errors import CheckpointError
from h3core.weights import codes
from h3core.weights.codes import Coding
from h3core.weights.shards import Shards

SIDE_TENSORS = (".comfy_quant", ".weight_scale", ".weight_scale_2", ".pre_quant_scale", ".input_scale")
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4_BLOCK = 16  # columns to a scale; both axes of a weight are padded to multiples of it


class QuantizedWeights:
    """A component's weights, dequantised one at a time. `place` names them in errors."""

    def __init__(self, place: Path, shards: Shards) -> None:
        self.place, self.shards = place, shards
        self.names = [name for name in shards if not name.endswith(SIDE_TENSORS)]

    def check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raise unless each of these weights is there, and in a form that gives this shape. Reads the header alone."""
        for name, shape in shapes.items():
            stored = self.shards.meta_tensors.get(name)
            if stored is None:
                raise CheckpointError(f"{self.place} lacks {name}. Download it again.")
            if stored.element_size() == 1 and not (self._has(name, "comfy_quant") and self._has(name, "weight_scale")):
                raise self._unreadable(name, f"it is {stored.dtype} without a .comfy_quant and a .weight_scale")
            if stored.dtype == torch.uint8 and stored.ndim == len(shape) == 2:  # two codes to a byte
                found = [stored.shape[0], 2 * stored.shape[1]]
                fits = all(has in (size, round_up(size, FP4_BLOCK)) for has, size in zip(found, shape, strict=True))
            else:
                found = list(stored.shape)
                fits = found == list(shape)
            if not fits:
                problem = f"{self.place} has {name} as {found}, but the base's config says {list(shape)}."
                raise CheckpointError(f"{problem} It is for another model, or its quantisation is not supported.")

    def check_formats(self) -> None:
        """Raise for a quantised layer that cannot be read."""
        for name in self.names:
            if self._has(name, "comfy_quant"):
                self._coding(name)

    def weight(self, name: str, shape: Sequence[int], device: torch.device | str = "cpu") -> torch.Tensor:
        """Read a weight onto `device`, as stored or dequantised to float32. `shape` removes nvfp4's padding."""
        weight = self.shards[name].to(device)
        if self._has(name, "comfy_quant"):
            scales = self._side(name, "weight_scale").to(device)
            coding = self._coding(name)
            if coding is None:
                weight = dequantize_nvfp4(weight, scales, self._side(name, "weight_scale_2").to(device))
                weight = weight[: shape[0], : shape[1]]
            else:
                weight = dequantize_rows(weight, scales, coding)
        if self._has(name, "pre_quant_scale"):  # AWQ scales the input, which is to scale the columns
            weight = weight.float() * self._side(name, "pre_quant_scale").to(device)
        return weight

    def rows(self, name: str, indices: torch.Tensor) -> torch.Tensor:
        """Read some rows of an embedding table. The others are neither read nor dequantised."""
        table = self.shards[name]
        if not self._has(name, "comfy_quant"):
            return table[indices]
        coding = self._coding(name)
        if coding is None:
            raise self._unreadable(name, "an embedding table cannot be read from nvfp4")
        scales = self._side(name, "weight_scale").reshape(-1).expand(len(table))
        flat = indices.flatten()
        return dequantize_rows(table[flat], scales[flat], coding).unflatten(0, indices.shape)

    def _has(self, name: str, side: str) -> bool:
        return name.endswith(".weight") and name.removesuffix("weight") + side in self.shards

    def _side(self, name: str, side: str) -> torch.Tensor:
        return self.shards[name.removesuffix("weight") + side]

    def _coding(self, name: str) -> Coding | None:
        """How a quantised weight is stored; None for nvfp4."""
        stored, description = self.shards.meta_tensors[name], self._side(name, "comfy_quant")
        scales = self.shards.meta_tensors.get(f"{name}_scale", torch.empty(0))
        try:
            fields = json.loads(description.numpy().tobytes())
            if isinstance(fields, dict) and fields.get("format") == "nvfp4":
                coding = None
                fits = stored.dtype == torch.uint8 and self._has(name, "weight_scale_2") and not fields.get("convrot")
                fits = fits and scales.shape == (round_up(len(stored), 128), round_up(stored.shape[1] // 8, 4))
            else:
                coding = Coding.read(description)
                fits = coding.fits(stored, scales.numel())
            if not fits:
                raise ValueError(f"{stored.dtype} {list(stored.shape)} and its scales do not fit {fields}")
        except ValueError as error:
            raise self._unreadable(name, str(error)) from None
        return coding

    def _unreadable(self, name: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.place}, {name}: {reason}. Use a 16-bit, int8, fp8 or nvfp4 file.")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def dequantize_rows(values: torch.Tensor, scales: torch.Tensor, coding: Coding) -> torch.Tensor:
    weight = values.float().mul_(scales.float().reshape(-1, 1))
    if coding.group:
        return codes.rotate_groups(weight, codes.rotation_matrix(coding.group).to(weight.device))
    return weight


def dequantize_nvfp4(packed: torch.Tensor, scales: torch.Tensor, tensor_scale: torch.Tensor) -> torch.Tensor:
    """uint8 (rows, columns / 2) -> float32 (rows, columns)"""
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=packed.device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(values, values)  # by byte: the high nibble is the even column
    weight = torch.nn.functional.embedding(packed.int(), pairs).view(len(packed), -1, FP4_BLOCK)
    scales = untile(scales.float())[: weight.shape[0], : weight.shape[1]]
    return weight.mul_((scales * tensor_scale.float())[..., None]).flatten(1)


def untile(scales: torch.Tensor) -> torch.Tensor:
    """nvfp4's scales in row-major order. They are stored in tiles of 128 x 4, whose rows are interleaved by 32."""
    rows, columns = scales.shape
    tiles = scales.reshape(rows // 128, columns // 4, 32, 4, 4)  # (tile row, tile column, row % 32, row // 32, column)
    return tiles.permute(0, 3, 2, 1, 4).reshape(rows, columns)
