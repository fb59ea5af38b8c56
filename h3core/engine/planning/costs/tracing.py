"""What a step costs, block by block, from one run of the real code on fake tensors.

Tracing all 50 blocks would take a minute. Blocks of one kind cost the same, so the traced model has one block for
each kind and each choice of what to keep.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.attn_config import BlockSpecs
from h3core.custom_modules.memory.recompute import BlockPlan, Keep
from h3core.engine.planning.costs.fake import simulating
from h3core.engine.planning.costs.meter import Meter

Forward = Callable[[], torch.Tensor]  # a forward pass through the model that is being traced, to its loss
AFTER_THE_ROWS = ("transformer_blocks", "norm_out", "proj_out", "audio_proj_out")  # modules that the input skips


class Flops(NamedTuple):
    """Counts of FLOPs. `total` includes the other two, and the rest of it are products in the model's dtype."""

    total: int = 0
    attention: int = 0
    int8: int = 0


@dataclass
class Cost:
    """The cost of one block, or of what comes before or after the blocks. Bytes count from where it begins."""

    kept: int = 0  # still in memory when the next part begins
    peak: int = 0  # in its forward or its backward pass
    flops: int = 0  # the next two included
    attention_flops: int = 0
    int8_flops: int = 0


@dataclass
class StepCosts:
    """The costs of one `forward_step` call. Those of the parts are for one pass."""

    before: Cost
    after: Cost
    blocks: list[dict[Keep, Cost]] = field(default_factory=list)
    first_trained: int = 0  # the blocks before it keep nothing, and have no backward pass
    passes: int = 1  # that are in memory together
    extra_passes: float = 0  # forward only, on average
    extra: Flops = field(default_factory=Flops)  # of all those extra passes

    def flops(self, keeps: Sequence[Keep]) -> int:
        return self.flops_by_kind(keeps).total

    def flops_by_kind(self, keeps: Sequence[Keep]) -> Flops:
        parts = [self.before, *(block[keep] for block, keep in zip(self.blocks, keeps, strict=True)), self.after]
        return Flops(
            self.passes * sum(part.flops for part in parts) + self.extra.total,
            self.passes * sum(part.attention_flops for part in parts) + self.extra.attention,
            self.passes * sum(part.int8_flops for part in parts) + self.extra.int8,
        )

    def with_extra_passes(self, forward: StepCosts, count: float) -> StepCosts:
        """These costs, with `count` passes without gradient that each cost `forward`."""
        each = forward.flops_by_kind(["all"] * len(forward.blocks))
        return replace(self, extra_passes=count, extra=Flops(*(round(count * flops) for flops in each)))


@dataclass
class Segment:
    part: str
    start: int  # live bytes
    cost: Cost = field(default_factory=Cost)


class Segments:
    """Charges the meter's readings to the part of the model that is running."""

    def __init__(self, meter: Meter) -> None:
        self.meter, self.current = meter, Segment("embedding", 0)
        self.segments = [self.current]

    def switch(self, segment: Segment, *_: object) -> None:
        cost, meter = self.current.cost, self.meter
        cost.peak = max(cost.peak, meter.peak - self.current.start)
        cost.flops += meter.flops
        cost.attention_flops += meter.attention_flops
        cost.int8_flops += meter.int8_flops
        meter.flops = meter.attention_flops = meter.int8_flops = 0
        meter.peak, self.current = meter.live, segment

    def begin(self, part: str, rows: torch.Tensor) -> None:
        """The next part starts its forward pass. When `rows` get their gradient, the one before starts its backward."""
        self.end_forward()
        if rows.requires_grad:
            rows.register_hook(partial(self.switch, self.segments[-1]))
        self.segments.append(Segment(part, self.meter.live))
        self.switch(self.segments[-1])

    def end_forward(self) -> None:
        self.segments[-1].cost.kept = self.meter.live - self.segments[-1].start

    def costs(self, part: str) -> list[Cost]:
        return [segment.cost for segment in self.segments if segment.part == part]


class Kind(NamedTuple):
    """Blocks of one kind cost the same."""

    specs: BlockSpecs
    trained: tuple[str, ...]
    has_backward: bool
    is_routed: bool


def kinds_of(model: ConfigurableH3Transformer, attn_config: AttnConfig) -> list[Kind]:
    has_backward = any(w.requires_grad for name, w in model.named_parameters() if not name.startswith(AFTER_THE_ROWS))
    kinds = []
    for block in model.transformer_blocks:
        trained = tuple(name for name, weight in block.named_parameters() if weight.requires_grad)
        has_backward = has_backward or bool(trained)
        is_routed = block.index in attn_config.routed_blocks
        kinds.append(Kind(attn_config.for_block(block.index), trained, has_backward, is_routed))
    return kinds


def trace(
    model: ConfigurableH3Transformer, attn_config: AttnConfig, forward: Forward, keeps: Sequence[Keep]
) -> StepCosts:
    """Run a forward pass, and its backward pass if it has one, through an empty transformer."""
    model.install(attn_config)
    kinds = kinds_of(model, attn_config)
    first_trained = next((index for index, kind in enumerate(kinds) if kind.has_backward), len(kinds))
    order: list[tuple[Kind, Keep | None]] = []
    for kind in dict.fromkeys(kinds):
        if kinds.index(kind) == first_trained:  # once more and unmeasured, as it alone has no gradient for its input
            order.append((kind, None))
        order += [(kind, keep) for keep in keeps]
    examples = [(model.transformer_blocks[kinds.index(kind)], keep or "all") for kind, keep in order]

    with model.activate(attn_config), model.routed_by(0), simulating(model) as meter:
        segments = Segments(meter)
        with shortened(model, examples, segments):
            loss = forward()
            segments.end_forward()
            if loss.requires_grad:
                loss.backward()
        segments.switch(segments.current)
    by_kind = dict(zip(order, segments.costs("block"), strict=True))
    blocks = [{keep: replace(by_kind[kind, keep]) for keep in keeps} for kind in kinds]
    (before,), (after,) = segments.costs("embedding"), segments.costs("head")
    costs = StepCosts(before, after, blocks, first_trained)
    for leaving, rejoining in zip(segments.costs("route"), segments.costs("rejoin"), strict=False):
        add_route(costs, attn_config.routed_blocks, leaving, rejoining)
    return costs


def add_route(costs: StepCosts, routed: range, leaving: Cost, rejoining: Cost) -> None:
    """Count what a route keeps in the peaks of the parts that run meanwhile: no block's plan can offload it."""
    for cost in costs.blocks[routed[-1]].values():
        cost.peak = max(cost.peak, cost.kept + rejoining.peak)
    left_over = max(0, leaving.kept + rejoining.kept)
    for index in range(routed[0], len(costs.blocks)):
        for cost in costs.blocks[index].values():
            cost.peak += leaving.kept if index in routed else left_over
    for cost in costs.blocks[routed[0]].values():
        cost.peak = max(cost.peak, leaving.peak)
    costs.after.peak += left_over
    costs.after.kept += left_over
    costs.before.flops += leaving.flops  # a router's own products


@contextmanager
def shortened(
    model: ConfigurableH3Transformer, blocks: Sequence[tuple[Any, Keep]], segments: Segments
) -> Iterator[None]:
    """The model has only these blocks, and tells `segments` of each part."""
    whole = model.transformer_blocks, model.block_plans, model.on_part
    model.transformer_blocks = torch.nn.ModuleList(block for block, _ in blocks)
    model.block_plans, model.on_part = [BlockPlan(keep) for _, keep in blocks], segments.begin
    try:
        yield
    finally:
        model.transformer_blocks, model.block_plans, model.on_part = whole
