"""Run a row-wise function in chunks, keeping only its input for the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.checkpoint import get_device_states, set_device_states

from h3core.custom_modules.passes import Report, Visit

RowFunction = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]  # (chunk, table, first row) -> chunk


@dataclass
class Chunking:
    """One call of `map_rows`, as its backward pass needs it."""

    function: RowFunction
    chunk_size: int
    visit: Visit
    report_grads: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)  # by first row and number

    def spans(self, rows: torch.Tensor) -> list[slice]:
        return [slice(start, start + self.chunk_size) for start in range(0, rows.shape[1], self.chunk_size)]

    def run(self, chunk: torch.Tensor, table: torch.Tensor, start: int) -> tuple[torch.Tensor, list[Report]]:
        with self.visit.holding_back_reports() as reports:
            return self.function(chunk, table, start), reports


def map_rows(
    chunking: Chunking, rows: torch.Tensor, table: torch.Tensor, weights: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Apply a function to each chunk of (batch, rows, width). `weights` are all that it uses and that need gradients.

    The graph node is made first and the values after. A checkpoint around this call stops recomputing once the
    node has its input, so the function runs once here and once in the backward pass, and never a third time.
    """
    output: torch.Tensor
    output, link = RecomputeByChunks.apply(chunking, rows, table, *weights)
    values = output.detach()
    for span in chunking.spans(rows):
        with torch.no_grad():
            values[:, span], reports = chunking.run(rows[:, span], table, span.start)
        for number, (name, tensor) in enumerate(reports):
            if link.requires_grad and tensor.is_floating_point():
                tensor = LinkReport.apply(link, tensor.detach(), chunking, (span.start, number))
            chunking.visit.report(name, tensor)
    return output


class LinkReport(torch.autograd.Function):
    """Puts a reported tensor into the graph, and leaves its gradient for the node that `link` came from."""

    @staticmethod
    def forward(
        ctx: Any, link: torch.Tensor, tensor: torch.Tensor, chunking: Chunking, place: tuple[int, int]
    ) -> torch.Tensor:
        ctx.chunking, ctx.place = chunking, place
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, ...]:
        ctx.chunking.report_grads[ctx.place] = grad
        return None, None, None, None


class RecomputeByChunks(torch.autograd.Function):
    """Returns the output, still empty, and an empty tensor that makes reports precede it in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, chunking: Chunking, rows: torch.Tensor, table: torch.Tensor, *weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.chunking, ctx.weights, ctx.surroundings = chunking, weights, Surroundings(rows)
        ctx.table_needs_grad = table.requires_grad
        ctx.save_for_backward(rows, table)
        return torch.empty_like(rows), rows.new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_grad: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        chunking = ctx.chunking
        rows, table = (tensor.detach() for tensor in ctx.saved_tensors)
        shared = [table.requires_grad_(), *ctx.weights] if ctx.table_needs_grad else ctx.weights
        rows_grad = torch.empty_like(rows)
        totals: list[torch.Tensor | None] = [None] * len(shared)
        with chunking.visit.again(), ctx.surroundings.same_randomness():
            for span in chunking.spans(rows):
                chunk = rows[:, span].requires_grad_()
                with torch.enable_grad(), ctx.surroundings.same_autocast():
                    output, reports = chunking.run(chunk, table, span.start)
                outputs, output_grads = [output], [output_grad[:, span]]
                for number, report in enumerate(reports):
                    grad = chunking.report_grads.pop((span.start, number), None)
                    if grad is not None and report.tensor.requires_grad:
                        outputs.append(report.tensor)
                        output_grads.append(grad)
                rows_grad[:, span], *grads = torch.autograd.grad(
                    outputs, [chunk, *shared], output_grads, allow_unused=True
                )
                totals = [add(total, grad) for total, grad in zip(totals, grads, strict=True)]
        if not ctx.table_needs_grad:
            totals.insert(0, None)
        return None, rows_grad, *totals


class Surroundings:
    """The random state and autocast setting of the forward pass: dropout must fall, and products round, as then."""

    def __init__(self, rows: torch.Tensor) -> None:
        self.device_type, self.autocast_dtype = rows.device.type, None
        if not rows.is_meta and torch.is_autocast_enabled(self.device_type):
            self.autocast_dtype = torch.get_autocast_dtype(self.device_type)
        self.host_state = torch.get_rng_state()
        self.devices, self.device_states = get_device_states(rows) if torch.cuda.is_initialized() else ([], [])

    @contextmanager
    def same_randomness(self) -> Iterator[None]:
        with torch.random.fork_rng(self.devices):
            torch.set_rng_state(self.host_state)
            if self.devices:
                set_device_states(self.devices, self.device_states)
            yield

    def same_autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device_type, self.autocast_dtype) if self.autocast_dtype else nullcontext()


def add(total: torch.Tensor | None, grad: torch.Tensor | None) -> torch.Tensor | None:
    """Add up gradients, in float32 at least: dozens of additions in bf16 would lose the smaller terms."""
    if grad is None:
        return total
    return grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True) if total is None else total.add_(grad)
