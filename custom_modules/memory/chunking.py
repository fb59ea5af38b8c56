"""Run a row-wise function in chunks, keeping only its input for the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.checkpoint import get_device_states, set_device_states

from h3core.custom_modules.memory.replay import recomputing

RowFunction = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]  # (chunk, table, first row) -> chunk


def map_rows(
    function: RowFunction, rows: torch.Tensor, table: torch.Tensor, weights: Sequence[torch.Tensor], chunk_size: int
) -> torch.Tensor:
    """`function` on each chunk of (batch, rows, width). `weights` are all that it uses and that need gradients.

    The graph node is made first and the values after. A checkpoint around this call stops recomputing once the
    node has its input, so `function` runs once here and once in the backward pass, and never a third time.
    """
    output: torch.Tensor = RecomputeByChunks.apply(function, chunk_size, rows, table, *weights)
    values = output.detach()
    with torch.no_grad():
        for start in range(0, rows.shape[1], chunk_size):
            values[:, start : start + chunk_size] = function(rows[:, start : start + chunk_size], table, start)
    return output


class RecomputeByChunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        function: RowFunction,
        chunk_size: int,
        rows: torch.Tensor,
        table: torch.Tensor,
        *weights: torch.Tensor,
    ) -> torch.Tensor:
        ctx.function, ctx.chunk_size, ctx.weights = function, chunk_size, weights
        kind = rows.device.type
        ctx.autocast = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
        ctx.random_state = torch.get_rng_state(), get_device_states(rows) if torch.cuda.is_initialized() else ([], [])
        ctx.save_for_backward(rows, table)
        return torch.empty_like(rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, table = (tensor.detach() for tensor in ctx.saved_tensors)
        shared = [table.requires_grad_()] if ctx.needs_input_grad[3] else []
        shared += ctx.weights
        rows_grad = torch.empty_like(rows)
        totals: list[torch.Tensor | None] = [None] * len(shared)
        host_state, (devices, device_states) = ctx.random_state
        with torch.random.fork_rng(devices):  # dropout must fall as it did
            torch.set_rng_state(host_state)
            if devices:
                set_device_states(devices, device_states)
            for start in range(0, rows.shape[1], ctx.chunk_size):
                span = slice(start, start + ctx.chunk_size)
                chunk = rows[:, span].requires_grad_()
                with torch.enable_grad(), recomputing(), autocast(rows.device, ctx.autocast):
                    output = ctx.function(chunk, table, start)
                rows_grad[:, span], *grads = torch.autograd.grad(
                    output, [chunk, *shared], output_grad[:, span], allow_unused=True
                )
                totals = [add(total, grad) for total, grad in zip(totals, grads, strict=True)]
        return None, None, rows_grad, *([] if ctx.needs_input_grad[3] else [None]), *totals


def autocast(device: torch.device, dtype: torch.dtype | None) -> Any:
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


def add(total: torch.Tensor | None, grad: torch.Tensor | None) -> torch.Tensor | None:
    """In float32 at least: dozens of additions in bf16 would lose the smaller terms."""
    if grad is None:
        return total
    return grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True) if total is None else total.add_(grad)
