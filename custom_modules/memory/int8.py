"""Products with int8 weights in int8: each row of the input is rounded to 8 bits too, and the result scaled back."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from h3core import stock
from h3core.custom_modules.memory.compiling import with_many_graphs

logger = logging.getLogger(__name__)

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


@cache
def compiled_steps() -> Steps:
    steps: list[Any] = [with_many_graphs(torch.compile(step, dynamic=True)) for step in UNFUSED]
    return Steps(*steps)


@cache
def can_fuse(device: torch.device) -> bool:
    """Whether `torch.compile` works on this device. It needs Triton, which Windows seldom has."""
    rows = torch.linspace(-1, 1, 40 * 64, device=device).view(40, 64)
    codes, scales = torch.ones(48, 64, dtype=torch.int8, device=device), torch.ones(48, 1, device=device)
    try:
        with torch.no_grad():
            backward_product(forward_product(rows, codes, scales, fused=True), codes, scales, fused=True)
    except Exception as error:  # the compiler's errors share no public base
        logger.info("int8 products run unfused, which is slower: torch.compile fails here (%.200r).", error)
        return False
    return True


def forward_product(inputs: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, fused: bool) -> torch.Tensor:
    """`inputs @ (codes * scales).T`, for codes of (out, in) and scales of (out, 1)."""
    return multiply(inputs, codes.T, steps_for(fused), after=scales.reshape(1, -1))


def backward_product(grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, fused: bool) -> torch.Tensor:
    """`grad @ (codes * scales)`. The scales lie on the summed axis, so they go into `grad` before it is rounded."""
    steps = steps_for(fused)
    column_major = steps.transpose(codes.detach()).T  # three times as fast on CUDA
    return multiply(grad, column_major, steps, before=scales.reshape(1, -1))


def steps_for(fused: bool) -> Steps:
    return compiled_steps() if fused and not torch.compiler.is_compiling() else UNFUSED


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
