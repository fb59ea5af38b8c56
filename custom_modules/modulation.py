"""AdaLN by runs of rows. The stock block gathers six tensors of the sequence's size for this."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from h3core.custom_modules.memory.pointwise import normalise
from h3core.packing import PackedLayout

MODALITIES = 3

MOST_RUNS = 32  # that get a call each. A box of given rows makes hundreds
GATHERED_ROWS = 1024  # in one call, which bounds its temporary tensors

Runs = tuple[tuple[int, Any], ...]  # (number of rows, row of the table or a tensor with each row's)


def table_runs(layout: PackedLayout) -> Runs:
    return tuple((run.length, run.time_index * MODALITIES + run.tag) for run in layout.runs)


def gathered(runs: Runs, table_rows: torch.Tensor) -> Runs:
    """If there are many runs, join the short ones into pieces in which each row looks its values up by itself."""
    if len(runs) <= MOST_RUNS:
        return runs
    joined: list[tuple[int, Any]] = []
    for is_long, group in itertools.groupby(spans(runs), lambda run: run[0].stop - run[0].start >= GATHERED_ROWS // 4):
        own = list(group)
        if is_long:
            joined += [(span.stop - span.start, row) for span, row in own]
        else:
            joined += [(len(rows), rows) for rows in table_rows[own[0][0].start : own[-1][0].stop].split(GATHERED_ROWS)]
    return tuple(joined)


def runs_between(runs: Runs, start: int, stop: int) -> Runs:
    """Cut out the runs of the rows from `start` up to `stop`."""
    cut = []
    for span, row in spans(runs):
        first, end = max(start, span.start) - span.start, min(stop, span.stop) - span.start
        if first < end:
            cut.append((end - first, row if isinstance(row, int) else row[first:end]))
    return tuple(cut)


@dataclass(frozen=True)
class Modulation:
    """The norm, shift, scale and gate around one half of a block."""

    norm: torch.nn.Module
    table: torch.Tensor  # (times x modalities, 3, hidden): shift, scale, gate
    # A compiled block has each row's index instead: there the gather is fused,
    # and the runs' lengths would make a new graph for each caption.
    runs: Runs | torch.Tensor

    def for_rows(self, start: int, stop: int) -> Modulation:
        if isinstance(self.runs, torch.Tensor):
            return Modulation(self.norm, self.table, self.runs[start:stop])
        return Modulation(self.norm, self.table, runs_between(self.runs, start, stop))

    def enter(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Normalise, scale and shift the half's input."""
        shift, scale = self.table[:, 0], 1 + self.table[:, 1]
        normalised = normalise(self.norm, hidden_states)
        if self._is_frozen_with_runs():
            return ScaleByRuns.apply(normalised, scale, shift, None, self.runs)
        return self._by_runs(lambda row, x: torch.addcmul(shift[row], x, scale[row]), normalised)

    def leave(self, hidden_states: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        """Add the half's gated output to its input."""
        gate = self.table[:, 2]
        if self._is_frozen_with_runs():
            return ScaleByRuns.apply(update, gate, None, hidden_states, self.runs)
        return self._by_runs(lambda row, x, y: torch.addcmul(x, y, gate[row]), hidden_states, update)

    def _is_frozen_with_runs(self) -> bool:
        return not isinstance(self.runs, torch.Tensor) and not self.table.requires_grad

    def _by_runs(self, function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        if isinstance(self.runs, torch.Tensor):
            return function(self.runs, *tensors)
        lengths, rows = zip(*self.runs, strict=True)
        if len(rows) == 1:
            return function(rows[0], *tensors)
        return torch.cat(list(map(function, rows, *(tensor.split(lengths, dim=1) for tensor in tensors))), dim=1)


def spans(runs: Runs) -> Iterator[tuple[slice, Any]]:
    """Each run's rows, and its row of the table."""
    start = 0
    for length, row in runs:
        yield slice(start, start + length), row
        start += length


class ScaleByRuns(torch.autograd.Function):
    """`values * scale + shift`, or `+ residual`, with frozen tables. Each run is written straight into its place."""

    @staticmethod
    def forward(
        ctx: Any,
        values: torch.Tensor,
        scale: torch.Tensor,
        shift: torch.Tensor | None,
        residual: torch.Tensor | None,
        runs: Runs,
    ) -> torch.Tensor:
        added = residual if shift is None else shift
        assert added is not None
        ctx.save_for_backward(scale)
        ctx.runs = runs
        output = values.new_empty(values.shape, dtype=torch.promote_types(values.dtype, added.dtype))
        for span, row in spans(runs):
            addend = added[:, span] if shift is None else added[row]
            torch.addcmul(addend, values[:, span], scale[row], out=output[:, span])
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (scale,) = ctx.saved_tensors
        values_grad = grad.new_empty(grad.shape)
        for span, row in spans(ctx.runs):
            torch.mul(grad[:, span], scale[row], out=values_grad[:, span])
        return values_grad, None, None, grad if ctx.needs_input_grad[3] else None, None
