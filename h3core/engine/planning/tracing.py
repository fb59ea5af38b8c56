"""What a step costs, block by block, from one run of the real code on fake tensors.

Tracing all 50 blocks would take a minute. Blocks of one kind cost the same, so the traced model has one block for
each kind and each choice of what to keep.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.memory.recompute import BlockPlan, Keep
from h3core.engine.planning.fake import simulating
from h3core.engine.planning.meter import Meter

Forward = Callable[[], torch.Tensor]  # a forward pass through the model that is being traced, to its loss


@dataclass
class Cost:
    """Of one block, or of what comes before or after the blocks. Bytes count from where it begins."""

    kept: int = 0  # still held when the next part begins
    peak: int = 0  # in its forward or its backward pass
    flops: int = 0


@dataclass
class StepCosts:
    """Of one `forward_step` call. The parts' costs are those of one pass."""

    before: Cost
    after: Cost
    blocks: list[dict[Keep, Cost]] = field(default_factory=list)
    passes: int = 1  # that are held together
    extra_passes: int = 0  # forward only
    extra_flops: int = 0  # of all those

    def flops(self, keeps: Sequence[Keep]) -> int:
        blocks = sum(block[keep].flops for block, keep in zip(self.blocks, keeps, strict=True))
        return self.passes * (self.before.flops + blocks + self.after.flops) + self.extra_flops


class Segments:
    """Charges the meter's readings to the part of the model that is running."""

    def __init__(self, meter: Meter, count: int) -> None:
        self.meter, self.costs = meter, [Cost() for _ in range(count + 2)]
        self.starts, self.current, self.flops = [0], 0, 0

    def switch(self, part: int, *_: object) -> None:
        cost = self.costs[self.current]
        cost.peak = max(cost.peak, self.meter.peak - self.starts[self.current])
        cost.flops += self.meter.flops - self.flops
        self.meter.peak, self.flops, self.current = self.meter.live, self.meter.flops, part

    def begin(self, rows: torch.Tensor) -> None:
        """The next part starts its forward pass. When `rows` get their gradient, the one before starts its backward."""
        part = len(self.starts)
        self.costs[part - 1].kept = self.meter.live - self.starts[-1]
        self.starts.append(self.meter.live)
        self.switch(part)
        if rows.requires_grad:
            rows.register_hook(partial(self.switch, part - 1))

    def end_forward(self) -> None:
        self.costs[-1].kept = self.meter.live - self.starts[-1]


def kinds_of(model: ConfigurableH3Transformer, attn_config: AttnConfig) -> list[Hashable]:
    """Two blocks are of a kind if their processors and trained weights are, and both or neither pass gradients on."""
    later = ("transformer_blocks", "norm_out", "proj_out", "audio_proj_out", "time_embedder")
    passes = any(w.requires_grad for name, w in model.named_parameters() if not name.startswith(later))
    kinds: list[Hashable] = []
    for block in model.transformer_blocks:
        trained = tuple(name for name, weight in block.named_parameters() if weight.requires_grad)
        passes = passes or bool(trained)
        kinds.append((attn_config.for_block(block.index), trained, passes))
    return kinds


def trace(
    model: ConfigurableH3Transformer, attn_config: AttnConfig, forward: Forward, keeps: Sequence[Keep]
) -> StepCosts:
    """Run a forward pass, and its backward pass if it has one, through an empty transformer."""
    kinds = kinds_of(model, attn_config)
    examples: dict[Hashable, Any] = {}
    for kind, block in zip(kinds, model.transformer_blocks, strict=True):
        examples.setdefault(kind, block)
    # The first block with gradients runs once more, ahead of the measured ones, since it alone has none for its input.
    first = next((kind for kind in examples if kind[-1]), None)  # type: ignore[index]
    order: list[tuple[Hashable, Keep | None]] = []
    for kind in examples:
        order += [(kind, None)] * (kind == first) + [(kind, keep) for keep in keeps]

    with shortened(model, [(examples[kind], keep or "all") for kind, keep in order]), simulating(model) as meter:
        segments = Segments(meter, len(order))
        with watching(model, segments), model.activate(attn_config):
            loss = forward()
            segments.end_forward()
            if loss.requires_grad:
                loss.backward()
        segments.switch(0)
    before, *measured, after = segments.costs
    by_kind = dict(zip(order, measured, strict=True))
    return StepCosts(before, after, [{keep: by_kind[kind, keep] for keep in keeps} for kind in kinds])


@contextmanager
def shortened(model: ConfigurableH3Transformer, blocks: Sequence[tuple[Any, Keep]]) -> Iterator[None]:
    whole = model.transformer_blocks, model.block_plans
    model.transformer_blocks = torch.nn.ModuleList(block for block, _ in blocks)
    model.block_plans = [BlockPlan(keep) for _, keep in blocks]
    try:
        yield
    finally:
        model.transformer_blocks, model.block_plans = whole


@contextmanager
def watching(model: ConfigurableH3Transformer, segments: Segments) -> Iterator[None]:
    """The first calls of the blocks and of the final norm are the forward pass; later ones are recomputations."""
    calls, count = itertools.count(), len(model.transformer_blocks) + 1

    def on_call(_: Any, arguments: tuple[Any, ...]) -> None:
        if next(calls) < count:
            segments.begin(arguments[0])

    hooks = [module.register_forward_pre_hook(on_call) for module in {*model.transformer_blocks, model.norm_out}]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
