"""Ulysses: each process has a span of the rows, and trades it for all rows of some heads around attention."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from h3core.custom_modules.memory.pointwise import Rotary
from h3core.custom_modules.processors.attention import AttentionProcessor
from h3core.packing import PackedLayout


@dataclass(frozen=True)
class SequenceGroup:
    """The processes that share a sample's rows. Without `group` nothing is sent, which serves the planner."""

    size: int
    rank: int = 0
    group: Any = None

    def lengths(self, num_rows: int) -> list[int]:
        if num_rows < self.size:
            raise ValueError(f"{num_rows} rows cannot be shared by {self.size} processes. Lower parallel.sequence.")
        return [num_rows // self.size + (rank < num_rows % self.size) for rank in range(self.size)]

    def span(self, num_rows: int) -> slice:
        lengths = self.lengths(num_rows)
        return slice(sum(lengths[: self.rank]), sum(lengths[: self.rank + 1]))

    def attend(
        self, processor: AttentionProcessor, attn: Any, rows: torch.Tensor, rotary_emb: Rotary, layout: PackedLayout
    ) -> torch.Tensor:
        lengths = self.lengths(layout.num_rows)
        own = [lengths[self.rank]] * self.size

        def to_heads(states: torch.Tensor) -> torch.Tensor:
            """(batch, own rows, heads, head_dim) -> (batch, rows, own heads, head_dim)"""
            by_receiver = states.unflatten(2, (self.size, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
            received: torch.Tensor = Exchange.apply(by_receiver, own, lengths, self.group)
            return received.transpose(0, 1)

        query, key, value = map(to_heads, processor.project(attn, rows, rotary_emb))
        output = processor.attend(query, key, value, layout)
        by_sender = Exchange.apply(output.transpose(0, 1), lengths, own, self.group).unflatten(0, (self.size, -1))
        return attn.to_out[0](by_sender.permute(2, 1, 0, 3, 4).flatten(2).type_as(rows))

    def redistribute(self, rows: torch.Tensor, old: list[int], new: list[int]) -> torch.Tensor:
        """Move rows between processes, in order. `old` and `new` are the numbers of rows that each one has."""
        sent, received = overlaps(old, self.rank, new), overlaps(new, self.rank, old)
        moved: torch.Tensor = Exchange.apply(rows.transpose(0, 1), sent, received, self.group)
        return moved.transpose(0, 1)

    def gather(self, rows: torch.Tensor, num_rows: int) -> torch.Tensor:
        """Gather all rows on every process."""
        return Gather.apply(rows, self, num_rows)


def overlaps(lengths: list[int], rank: int, other_lengths: list[int]) -> list[int]:
    """How many rows of one span, of a split into `lengths`, lie in each span of another split."""
    start = sum(lengths[:rank])
    stop = start + lengths[rank]
    spans = itertools.pairwise(itertools.accumulate(other_lengths, initial=0))
    return [max(0, min(stop, other_stop) - max(start, other_start)) for other_start, other_stop in spans]


def exchange(tensor: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
    output, tensor = tensor.new_empty(sum(received), *tensor.shape[1:]), tensor.contiguous()
    if group is not None:
        dist.all_to_all_single(output, tensor, received, sent, group=group)
    return output


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.back = (received, sent, group)
        return exchange(tensor, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return exchange(grad, *ctx.back), None, None, None


class Gather(torch.autograd.Function):
    """Gathers all rows on every process, so that each computes the same loss.

    Each takes back its own rows' gradient times the group's size, since gradients are later averaged, not summed.
    """

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, group: SequenceGroup, num_rows: int) -> torch.Tensor:
        ctx.span, ctx.size = group.span(num_rows), group.size
        copies = rows.transpose(0, 1).repeat(group.size, 1, 1)
        return exchange(copies, [rows.shape[1]] * group.size, group.lengths(num_rows), group.group).transpose(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return grad[:, ctx.span] * ctx.size, None, None
