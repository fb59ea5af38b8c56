"""The seconds of one `forward_step` call under a plan."""

from __future__ import annotations

from collections.abc import Sequence

from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.engine.planning.costs.tracing import Cost, StepCosts
from h3core.engine.planning.time.cards import GIGA, Rates

PAGEABLE_BYTES = 10 * GIGA  # a second, through the driver's staging buffer, while the device waits
INTERFERENCE = 0.1  # the share of a hidden copy's time that still shows


def compute_seconds(flops: float, int8_flops: float, rates: Rates) -> float:
    return (flops - int8_flops) / rates.flops + int8_flops / rates.int8_flops


def visits(costs: StepCosts, index: int) -> float:
    """Count the forward and backward passes that come to a block."""
    return costs.passes * (2 if index >= costs.first_trained else 1) + costs.extra_passes


def copied_bytes(costs: StepCosts, index: int, plan: BlockPlan, weights: int) -> float:
    """Count one block's copies: streamed weights come in for each pass unless held, and activations go out and back."""
    size = 0.0
    if plan.stream:
        size += weights * (1 if plan.hold else visits(costs, index))
    if plan.offload:
        size += 2 * costs.passes * costs.blocks[index][plan.keep].kept
    return size


def call_seconds(
    costs: StepCosts, plans: Sequence[BlockPlan], movable: Sequence[int], rates: Rates, pageable_share: float = 0.0
) -> float:
    """Estimate one call's seconds. A block's pinned copies overlap with its computation; pageable ones never do."""

    def seconds_of(cost: Cost) -> float:
        return costs.passes * compute_seconds(cost.flops, cost.int8_flops, rates)

    extra_a_block = compute_seconds(costs.extra.total, costs.extra.int8, rates) / len(plans)
    seconds = seconds_of(costs.before) + seconds_of(costs.after)
    for index, plan in enumerate(plans):
        computing = seconds_of(costs.blocks[index][plan.keep]) + extra_a_block
        size = copied_bytes(costs, index, plan, movable[index])
        copying = (1 - pageable_share) * size / rates.bus_bytes
        hidden = min(copying, computing / visits(costs, index) if plan.hold else computing)  # one fetch, one pass
        seconds += computing + copying - (1 - INTERFERENCE) * hidden
        seconds += pageable_share * size / PAGEABLE_BYTES
    return seconds
