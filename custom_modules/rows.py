"""Which rows of a packed sequence a block gets: this process's span of them, and those that a route lets pass."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from h3core.custom_modules.memory.pointwise import Rotary
from h3core.custom_modules.modulation import Runs, gathered, runs_between, table_runs
from h3core.custom_modules.parallel.sequence import SequenceGroup
from h3core.errors import ProcessorError
from h3core.layout import PackedLayout, RoutedLayout


@dataclass(frozen=True)
class PackedSequence:
    """All that the embedding, the blocks and the head know of a sequence, apart from its rows' values.

    Attributes:
        layout: its runs of rows, in plain integers.
        timestep: (times,), the distinct times.
        timestep_indices: (rows,), each row's place in `timestep`.
        table_rows: (rows,), each row's place in a block's AdaLN table.
        text_indices, video_indices, audio_indices: where each modality's rows are.
        rotary_emb: each row's cosines and sines.
        temb: (times, width), the times as the head reads them.
        block_temb: the times as the blocks read them, which differs if AdaLN is folded.
    """

    layout: PackedLayout
    timestep: torch.Tensor
    timestep_indices: torch.Tensor
    table_rows: torch.Tensor
    text_indices: torch.Tensor
    video_indices: torch.Tensor
    audio_indices: torch.Tensor
    rotary_emb: Rotary
    temb: torch.Tensor
    block_temb: torch.Tensor


@dataclass(frozen=True)
class RowSet:
    """Describes the rows that a block gets. `layout` is of all processes' rows, and the rest of this one's."""

    layout: PackedLayout
    rotary_emb: Rotary
    table_rows: torch.Tensor
    runs: Runs

    @classmethod
    def share(
        cls, layout: PackedLayout, rotary_emb: Rotary, table_rows: torch.Tensor, group: SequenceGroup | None
    ) -> RowSet:
        """This process's share of the rows described."""
        if group is None:
            return cls(layout, rotary_emb, table_rows, gathered(table_runs(layout), table_rows))
        span, (cos, sin) = group.span(layout.num_rows), rotary_emb
        runs = gathered(runs_between(table_runs(layout), span.start, span.stop), table_rows[span])
        return cls(layout, (cos[span], sin[span]), table_rows[span], runs)


class Route:
    """Takes the passing rows out of a sequence, and puts them back. `chosen` counts within the target video."""

    def __init__(self, chosen: torch.Tensor, sequence: PackedSequence, group: SequenceGroup | None) -> None:
        layout, device, self.group = sequence.layout, sequence.table_rows.device, group
        parts, end, in_order = [], 0, chosen.sort().values
        for start in layout.aligned_starts:  # a whole guide loses the same rows as its target
            parts += [torch.arange(end, start, device=chosen.device), start + in_order]
            end = start + layout.video_rows
        passing = torch.cat(parts)
        self.indices = passing.to(device, non_blocking=True)
        cos, sin = (part.index_select(0, self.indices) for part in sequence.rotary_emb)
        table_rows = sequence.table_rows.index_select(0, self.indices)
        self.row_set = RowSet.share(RoutedLayout(layout, chosen), (cos, sin), table_rows, group)
        if group:  # the passing rows lie unevenly on the processes, and are shared out anew
            self.even = group.lengths(len(passing))
            ends = torch.tensor(group.lengths(layout.num_rows)).cumsum(0)
            owners = torch.bucketize(passing.cpu(), ends, right=True)
            self.uneven = owners.bincount(minlength=group.size).tolist()
            self.indices = self.indices.split(self.uneven)[group.rank] - group.span(layout.num_rows).start

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        self.waiting = rows
        passing = rows.index_select(1, self.indices)
        return self.group.redistribute(passing, self.uneven, self.even) if self.group else passing

    def put_back(self, passed: torch.Tensor) -> torch.Tensor:
        if self.group:
            passed = self.group.redistribute(passed, self.even, self.uneven)
        rows = self.waiting.index_copy(1, self.indices, passed)
        del self.waiting
        return rows


def check_chosen(chosen: torch.Tensor, layout: PackedLayout, chooser: str) -> None:
    """Refuse indices that would give wrong gradients. Indices on a GPU make the host wait for it here."""
    valid = chosen.dtype == torch.long and chosen.ndim == 1 and len(chosen) > 0
    if valid and not chosen.is_meta:
        distinct = chosen.unique()
        valid = len(distinct) == len(chosen) and bool(distinct[0] >= 0) and bool(distinct[-1] < layout.video_rows)
    if not valid:
        raise ProcessorError(
            f"{chooser} must return a vector of one or more distinct int64 indices from 0 to {layout.video_rows - 1}."
        )
