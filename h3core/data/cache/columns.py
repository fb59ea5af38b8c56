"""A tensor as three Parquet columns: `<name>_bytes`, `<name>_shape` and `<name>_dtype`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import torch

DTYPES = {
    str(dtype).removeprefix("torch."): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64)
}


def tensor_fields(name: str) -> list[tuple[str, pa.DataType]]:
    return [(f"{name}_bytes", pa.binary()), (f"{name}_shape", pa.list_(pa.int64())), (f"{name}_dtype", pa.string())]


def to_cells(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    return {
        f"{name}_bytes": tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes(),
        f"{name}_shape": list(tensor.shape),
        f"{name}_dtype": str(tensor.dtype).removeprefix("torch."),
    }


def from_cells(name: str, row: Mapping[str, Any]) -> torch.Tensor:
    """Read a tensor from a row's three cells. Raise ValueError if they do not fit together."""
    try:
        dtype = DTYPES[row[f"{name}_dtype"].removeprefix("torch.")]
        return torch.frombuffer(bytearray(row[f"{name}_bytes"]), dtype=dtype).reshape(row[f"{name}_shape"])
    except (KeyError, RuntimeError, TypeError, AttributeError) as error:
        raise ValueError(f"{name} has bytes, a shape and a dtype that do not fit together: {error!r}") from None
