"""Products with int8 weights in int8: each row of the input is rounded to 8 bits too, and the result scaled back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from h3core import stock
from h3core.custom_modules.memory.compiling import Compiler

CHUNK_ELEMENTS = 2**25  # of one product's input or int32 result
ROW_MULTIPLE = 32  # CUDA's kernel refuses 16 rows or fewer, and is fastest on whole tiles
SIZE_MULTIPLE = 8  # of the other two sizes, for the same kernel


def round_rows(rows: torch.Tensor, column_scales: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Scale the columns, and return int8 codes, padded with rows of zeros, and each row's float32 scale."""
    values = rows.float() if column_scales is None else rows * column_scales
    row_scales = values.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
    codes = (values / row_scales).round_().to(torch.int8)
    return torch.nn.functional.pad(codes, (0, 0, 0, -len(rows) % ROW_MULTIPLE)), row_scales


def scale_into(
    output: torch.Tensor, sums: torch.Tensor, row_scales: torch.Tensor, column_scales: torch.Tensor | None
) -> None:
    values = sums * row_scales
    output.copy_(values if column_scales is None else values.mul_(column_scales))


def transpose(codes: torch.Tensor) -> torch.Tensor:
    return codes.T.contiguous()


class Steps(NamedTuple):
    """The work around the product. Unfused, it takes back most of what int8 gains."""

    round_rows: Callable[..., tuple[torch.Tensor, torch.Tensor]] = round_rows
    scale_into: Callable[..., None] = scale_into
    transpose: Callable[..., torch.Tensor] = transpose


UNFUSED = Steps()
COMPILER = Compiler("the steps around int8 products", dynamic=True)


def forward_product(inputs: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, fused: bool) -> torch.Tensor:
    """`inputs @ (codes * scales).T`, for codes of (out, in) and scales of (out, 1)."""
    return multiply(inputs, codes.T, steps_for(fused), after=scales.reshape(1, -1))


def backward_product(grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, fused: bool) -> torch.Tensor:
    """`grad @ (codes * scales)`. The scales lie on the summed axis, so they go into `grad` before it is rounded."""
    steps = steps_for(fused)
    column_major = steps.transpose(codes.detach()).T  # three times as fast on CUDA
    return multiply(grad, column_major, steps, before=scales.reshape(1, -1))


def steps_for(fused: bool) -> Steps:
    if not fused or torch.compiler.is_compiling():
        return UNFUSED
    return Steps(partial(COMPILER.run, round_rows), partial(COMPILER.run, scale_into), partial(COMPILER.run, transpose))


def multiply(
    inputs: torch.Tensor,
    codes: torch.Tensor,
    steps: Steps,
    before: torch.Tensor | None = None,
    after: torch.Tensor | None = None,
) -> torch.Tensor:
    """`((inputs * before) @ codes) * after`, in chunks of rows. Chunks do not change the result."""
    output = inputs.new_empty(*inputs.shape[:-1], codes.shape[1])
    rows, output_rows = inputs.detach().flatten(0, -2), output.flatten(0, -2)
    size = max(1, CHUNK_ELEMENTS // max(codes.shape) // ROW_MULTIPLE) * ROW_MULTIPLE
    for number in range((len(rows) + size - 1) // size):
        span = slice(number * size, (number + 1) * size)
        row_codes, row_scales = steps.round_rows(rows[span], before)
        sums = stock.int8_product(row_codes, codes)[: len(row_scales)]
        steps.scale_into(output_rows[span], sums, row_scales, after)
        del row_codes, sums
    return output
