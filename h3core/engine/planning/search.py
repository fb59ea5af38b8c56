"""Decide, block by block, what is kept, offloaded and streamed. Pure arithmetic on traced costs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from h3core.custom_modules.memory.host import LARGEST_PIECE
from h3core.custom_modules.memory.recompute import BlockPlan, Keep
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.config import MemoryConfig
from h3core.engine.planning.tracing import StepCosts

Plans = list[BlockPlan]


class StepDemand(NamedTuple):
    """One trainer's share of an optimizer step."""

    costs: StepCosts  # on its largest sample
    calls: int


@dataclass(frozen=True)
class Demand:
    """All that a run needs, in bytes."""

    steps: Sequence[StepDemand]
    resident: int  # weights, gradients and the optimizer's state, were nothing streamed
    movable: Sequence[int]  # of each block's weights
    between_steps: int = 0  # the most that validation needs beside the weights

    def weights(self, plans: Plans) -> int:
        streamed = sorted(size for size, plan in zip(self.movable, plans, strict=True) if plan.stream)
        return self.resident - sum(streamed[:-2])  # one is in use and one is on its way

    def activations(self, plans: Plans) -> int:
        return max(activation_peak(costs, plans) for costs, _ in self.steps)

    def device(self, plans: Plans) -> int:
        return self.weights(plans) + max(self.activations(plans), self.between_steps)

    def streamed(self, plans: Plans) -> int:
        return sum(size for size, plan in zip(self.movable, plans, strict=True) if plan.stream)

    def host(self, plans: Plans) -> int:
        """Streamed weights and offloaded activations. Trainers share the pool's pieces, but for each tensor's rest."""
        *smaller, largest = sorted(offloaded(costs, plans) for costs, _ in self.steps)
        rests = 2 * LARGEST_PIECE * sum(plan.offload for plan in plans)
        return self.streamed(plans) + largest + min(sum(smaller), rests)

    def moved(self, plans: Plans) -> int:
        """In a step: streamed weights come in for each pass, and offloaded activations go out and come back."""
        return sum(
            calls * ((2 * costs.passes + costs.extra_passes) * self.streamed(plans) + 2 * offloaded(costs, plans))
            for costs, calls in self.steps
        )

    def flops(self, plans: Plans) -> int:
        return sum(count * costs.flops([plan.keep for plan in plans]) for costs, count in self.steps)


def offloaded(costs: StepCosts, plans: Plans) -> int:
    kept = (block[plan.keep].kept for block, plan in zip(costs.blocks, plans, strict=True) if plan.offload)
    return costs.passes * sum(kept)


def activation_peak(costs: StepCosts, plans: Plans) -> int:
    held, peak, in_transit = costs.before.kept, costs.before.peak, 0
    for block, plan in zip(costs.blocks, plans, strict=True):
        cost = block[plan.keep]
        peak = max(peak, held + in_transit + cost.peak)
        held, in_transit = (held, cost.kept) if plan.offload else (held + cost.kept, 0)
    earlier_passes = (costs.passes - 1) * (held + in_transit + costs.after.kept)
    return earlier_passes + max(peak, held + in_transit + costs.after.peak)


def choose_within(demand: Demand, config: MemoryConfig, budgets: Budgets) -> Plans:
    """Prefer a plan whose host memory can all be pinned: pageable copies do not hide behind the computation."""
    if budgets.pinned < budgets.host:
        plans = choose(demand, config, budgets.device, budgets.pinned)
        if demand.device(plans) <= budgets.device and demand.host(plans) <= budgets.pinned:
            return plans
    return choose(demand, config, budgets.device, budgets.host)


def choose(demand: Demand, config: MemoryConfig, budget: float, host_budget: float) -> Plans:
    """The plan with the fewest FLOPs that moves nothing; failing that, the one with the fewest that moves the least.

    If none fits, the one that comes closest.
    """

    def fits(plans: Plans) -> bool:
        return demand.device(plans) <= budget and demand.host(plans) <= host_budget

    def uniform(keep: Keep) -> Plans:
        return [
            BlockPlan(keep, config.offload_activations is True, config.stream_blocks is True and size > 0)
            for size in demand.movable
        ]

    if config.keep != "auto":
        return make_room(uniform(config.keep), demand, config, budget)
    plans = uniform("inputs")
    if not fits(plans):
        # Copies hide behind the computation, and recomputing attention does not.
        richer = make_room(uniform("attention"), demand, config, budget)
        plans = richer if fits(richer) else make_room(plans, demand, config, budget)
    if not fits(plans):
        return plans
    # Attention first, as it saves the most for its bytes. The last blocks first, as they are freed the soonest.
    for poorer, keep in (("inputs", "attention"), ("attention", "all")):
        for index in reversed(range(len(plans))):
            plan = plans[index]
            if plan.keep == poorer and not (keep == "all" and (plan.offload or plan.stream)):
                trial = with_block(plans, index, keep=keep)
                plans = trial if fits(trial) else plans
    return plans


def make_room(plans: Plans, demand: Demand, config: MemoryConfig, budget: float) -> Plans:
    """Offload, then stream, from the first block on, until the device's budget is met."""
    if plans[0].keep == "all":
        return plans
    for index in range(len(plans)) if config.offload_activations == "auto" else ():
        if demand.device(plans) > budget and demand.activations(plans) > demand.between_steps:
            plans = with_block(plans, index, offload=True)
    for index in range(len(plans)) if config.stream_blocks == "auto" else ():
        if demand.device(plans) > budget and demand.movable[index]:
            plans = with_block(plans, index, stream=True)
    return plans


def with_block(plans: Plans, index: int, **changes: object) -> Plans:
    return [replace(plan, **changes) if i == index else plan for i, plan in enumerate(plans)]  # type: ignore[arg-type]
