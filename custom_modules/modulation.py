"""AdaLN by runs of rows. The stock block gathers six tensors of the sequence's size for this."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from h3core.custom_modules.memory.pointwise import normalise
from h3core.packing import PackedLayout

MODALITIES = 3


Runs = tuple[tuple[int, int], ...]  # (number of rows, row of the table)


def table_runs(layout: PackedLayout) -> Runs:
    return tuple((run.length, run.time_index * MODALITIES + run.tag) for run in layout.runs)


def runs_between(runs: Runs, start: int, stop: int) -> Runs:
    found, position = [], 0
    for length, row in runs:
        if (overlap := min(stop, position + length) - max(start, position)) > 0:
            found.append((overlap, row))
        position += length
    return tuple(found)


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
        shift, scale = self.table[:, 0], 1 + self.table[:, 1]
        return self._by_runs(
            lambda row, x: torch.addcmul(shift[row], x, scale[row]), normalise(self.norm, hidden_states)
        )

    def leave(self, hidden_states: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        gate = self.table[:, 2]
        return self._by_runs(lambda row, x, y: torch.addcmul(x, y, gate[row]), hidden_states, update)

    def _by_runs(self, function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        if isinstance(self.runs, torch.Tensor):
            return function(self.runs, *tensors)
        lengths, rows = zip(*self.runs, strict=True)
        if len(rows) == 1:
            return function(rows[0], *tensors)
        return torch.cat(list(map(function, rows, *(tensor.split(lengths, dim=1) for tensor in tensors))), dim=1)
