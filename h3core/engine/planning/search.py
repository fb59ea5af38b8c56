"""Decide, block by block, what is kept, offloaded and streamed. Pure arithmetic on traced costs.

One set of blocks is streamed for the whole run. Each size of sample then has its own plan for the memory that is left.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from h3core.custom_modules.memory.host import LARGEST_PIECE
from h3core.custom_modules.memory.recompute import BlockPlan, Keep
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.config import MemoryConfig
from h3core.engine.planning.costs.tracing import StepCosts
from h3core.engine.planning.time.cards import Rates
from h3core.engine.planning.time.step import call_seconds, copied_bytes

T = TypeVar("T")
# The gain in speed that is worth moving more: to a run that need not stream, and to one that streams anyway.
WORTH_IT, WORTH_IT_STREAMING = 1.03, 1.001
Plans = list[BlockPlan]
MORE_STREAMED = (0, 1, 2, 4, 8, 16, 32)  # blocks beyond the fewest possible that are tried


class StepDemand(NamedTuple):
    """One trainer's work on one size of sample."""

    costs: StepCosts
    calls: float  # in a step that the trainer takes part in
    turns: float = 1.0  # the share of the steps that it takes part in
    may_hold: bool = True  # not if the step needs the free memory for more than its passes


@dataclass(frozen=True)
class Demand:
    """All that a run needs, in bytes. A `choice` is a list of `Plans`, one for each of `steps`."""

    steps: Sequence[StepDemand]
    resident: int  # weights, gradients and the optimizer's state, if nothing is streamed
    movable: Sequence[int]  # of each block's weights
    between_steps: int = 0  # the most that validation or the optimizer's step needs beside the weights
    on_host: int = 0  # whatever the choice, and never pinned

    def streamed(self, plans: Plans) -> list[int]:
        return [size for size, plan in zip(self.movable, plans, strict=True) if plan.stream]

    def weights(self, plans: Plans) -> int:
        away = (size for size, plan in zip(self.movable, plans, strict=True) if plan.stream and not plan.hold)
        return self.resident - sum(sorted(away)[:-2])  # one is in use and one is on its way

    def activations(self, choice: Sequence[Plans]) -> int:
        return max(activation_peak(step.costs, plans) for step, plans in zip(self.steps, choice, strict=True))

    def device(self, choice: Sequence[Plans]) -> int:
        pairs = zip(self.steps, choice, strict=True)
        in_steps = max(self.weights(plans) + activation_peak(step.costs, plans) for step, plans in pairs)
        return max(in_steps, self.resident - sum(sorted(self.streamed(choice[0]))[:-2]) + self.between_steps)

    def pooled(self, choice: Sequence[Plans]) -> int:
        """Streamed weights and offloaded activations. The sizes share the pool's pieces, but for each tensor's rest."""
        *smaller, largest = sorted(offloaded(step.costs, plans) for step, plans in zip(self.steps, choice, strict=True))
        return sum(self.streamed(choice[0])) + largest + min(sum(smaller), self.rests)

    @property
    def rests(self) -> int:
        return 2 * LARGEST_PIECE * len(self.movable) if len(self.steps) > 1 else 0

    def host(self, choice: Sequence[Plans]) -> int:
        return self.on_host + self.pooled(choice)

    def fits(self, choice: Sequence[Plans], budgets: Budgets) -> bool:
        return self.device(choice) <= budgets.device and self.host(choice) <= budgets.host

    def moved(self, choice: Sequence[Plans]) -> float:
        """The bytes copied in a step that all trainers take part in."""
        return sum(
            step.calls * copied_bytes(step.costs, index, plan, self.movable[index])
            for step, plans in zip(self.steps, choice, strict=True)
            for index, plan in enumerate(plans)
        )

    def flops(self, choice: Sequence[Plans]) -> int:
        """Count the FLOPs of a step that all trainers take part in."""
        pairs = zip(self.steps, choice, strict=True)
        return round(sum(step.calls * step.costs.flops([plan.keep for plan in plans]) for step, plans in pairs))

    def seconds(self, choice: Sequence[Plans], rates: Rates, pinned: float) -> float:
        """Estimate the seconds of the average step."""
        share = pageable_share(self.pooled(choice), pinned)
        return sum(
            step.turns * step.calls * call_seconds(step.costs, plans, self.movable, rates, share)
            for step, plans in zip(self.steps, choice, strict=True)
        )


def pageable_share(pooled: int, pinned: float) -> float:
    return 1 - pinned / pooled if pooled > pinned else 0.0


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


@dataclass(frozen=True)
class Search:
    demand: Demand
    config: MemoryConfig
    budgets: Budgets
    rates: Rates

    def choose(self) -> list[Plans]:
        """The fastest choice that fits. If none does, the one that comes closest."""
        counts = self.streamed_counts()
        fewest = next((count for count in counts if self.fits_the_device(count)), counts[-1])
        tried = [self.choice_with(count) for count in counts if count - fewest in MORE_STREAMED]
        fitting = [choice for choice in tried if self.demand.fits(choice, self.budgets)]
        if not fitting:
            return tried[0]
        seconds = partial(self.demand.seconds, rates=self.rates, pinned=self.budgets.pinned)
        return simplest_of(fitting, seconds, streams=fewest > 0)

    def streamed_counts(self) -> Sequence[int]:
        """How many blocks may be streamed, from the first on."""
        if self.config.stream_blocks is False or not any(self.demand.movable):
            return [0]
        blocks = len(self.demand.movable)
        return [blocks] if self.config.stream_blocks is True else range(blocks + 1)

    def uniform(self, keep: Keep, streamed: int, offload: bool) -> Plans:
        return [
            BlockPlan(keep, offload, stream=index < streamed and size > 0)
            for index, size in enumerate(self.demand.movable)
        ]

    def fits_the_device(self, streamed: int) -> bool:
        block = leanest_block(self.config)
        leanest = self.uniform(block.keep, streamed, block.offload)
        return self.demand.device([leanest] * len(self.demand.steps)) <= self.budgets.device

    def choice_with(self, streamed: int) -> list[Plans]:
        return [self.plans_for(step, streamed) for step in self.demand.steps]

    def plans_for(self, step: StepDemand, streamed: int) -> Plans:
        """The fastest plans for one size of sample that fit beside the weights, or else the leanest."""
        costs, demand, is_free = step.costs, self.demand, self.config.keep == "auto"
        keeps: tuple[Keep, ...] = ("inputs", "attention") if self.config.keep == "auto" else (self.config.keep,)
        starts = [self.uniform(keep, streamed, self.config.offload_activations is True) for keep in keeps]
        on_host = sum(demand.streamed(starts[0]))
        room = Room(
            costs,
            device=self.budgets.device - demand.weights(starts[0]),
            host=self.budgets.host - demand.on_host - on_host - demand.rests,
        )
        if self.config.offload_activations == "auto":
            starts = [offload_as_needed(plans, room) for plans in starts]
        fitting = [keep_more(plans, room) if is_free else plans for plans in starts if room.fits(plans)]
        if streamed and step.may_hold and (self.config.stream_blocks == "auto" or self.config.budget_gib):
            fitting += [held for plans in starts if room.fits(plans) and (held := self.holding(plans, room))]

        def seconds(plans: Plans) -> float:
            share = pageable_share(on_host + offloaded(costs, plans), self.budgets.pinned)
            return call_seconds(costs, plans, demand.movable, self.rates, share)

        if not fitting:
            return starts[0]
        return simplest_of(sorted(fitting, key=partial(offloaded, costs)), seconds, streams=streamed > 0)

    def holding(self, plans: Plans, room: Room) -> Plans | None:
        """Spend the free memory first on holding streamed blocks, and only the rest on recomputing less.

        The last blocks come first, since the backward pass may not reach the others. None if no block fits.
        """
        spare, held = room.device - activation_peak(room.costs, plans), list(plans)
        for index in reversed(range(len(plans))):
            if plans[index].stream and self.demand.movable[index] <= spare:
                spare -= self.demand.movable[index]
                held[index] = replace(plans[index], hold=True)
        if held == plans:
            return None
        left = room._replace(device=room.device - self.demand.weights(held) + self.demand.weights(plans))
        return keep_more(held, left) if self.config.keep == "auto" else held


def leanest_block(config: MemoryConfig, stream: bool = False) -> BlockPlan:
    """Leave as little of a block's activations on the device as the config allows."""
    keep = "inputs" if config.keep == "auto" else config.keep
    return BlockPlan(keep, keep != "all" and config.offload_activations is not False, stream)


def simplest_of(candidates: Sequence[T], seconds: Callable[[T], float], streams: bool) -> T:
    """The first that is about as fast as the fastest. Later ones move more, which must be worth its risk."""
    times = list(map(seconds, candidates))
    limit = min(times) * (WORTH_IT_STREAMING if streams else WORTH_IT)
    return next(candidate for candidate, time in zip(candidates, times, strict=True) if time <= limit)


class Room(NamedTuple):
    """The bytes that are left for one size of sample's activations."""

    costs: StepCosts
    device: float
    host: float

    def fits(self, plans: Plans) -> bool:
        return activation_peak(self.costs, plans) <= self.device and offloaded(self.costs, plans) <= max(0, self.host)


def offload_as_needed(plans: Plans, room: Room) -> Plans:
    """Offload from the first block on, until the rest fits on the device."""
    plans = list(plans)
    for index in range(room.costs.first_trained, len(plans)):
        if plans[index].keep == "all" or activation_peak(room.costs, plans) <= room.device:
            break
        plans[index] = replace(plans[index], offload=True)
    return plans


def keep_more(plans: Plans, room: Room) -> Plans:
    """Recompute less, as far as there is room.

    Attention first, as it saves the most for its bytes. The last blocks first, as they are freed the soonest.
    """
    upgrades: tuple[tuple[Keep, Keep], ...] = (("inputs", "attention"), ("attention", "all"))
    for poorer, richer in upgrades:
        refused = []  # an earlier block of the same costs keeps its activations longer, and would not fit either
        for index, plan in reversed(list(enumerate(plans))):
            kind = room.costs.blocks[index], index if plan.offload else None
            if plan.keep == poorer and not (richer == "all" and plan.offload) and kind not in refused:
                trial = [*plans[:index], replace(plan, keep=richer), *plans[index + 1 :]]
                if room.fits(trial):
                    plans = trial
                else:
                    refused.append(kind)
    return plans
