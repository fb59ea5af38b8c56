"""A plan: what each block keeps and moves, and what the run then needs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from h3core.custom_modules.loading import Storage
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.device import GIB
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.config import MemoryConfig
from h3core.engine.planning.generation import Generation
from h3core.engine.planning.search import Demand, leanest_block, pageable_share
from h3core.engine.planning.time.cards import Rates
from h3core.engine.planning.time.estimate import RunTime
from h3core.engine.planning.time.step import PAGEABLE_BYTES
from h3core.engine.planning.workload import Workload
from h3core.engine.runner.plans import SizedPlan
from h3core.geometry import Geometry


@dataclass(frozen=True)
class Placement:
    """What a run takes from its plan."""

    blocks: list[BlockPlan] | None = None  # for the largest sample; all sizes stream the same blocks
    by_trainer: Mapping[str, Sequence[SizedPlan]] = field(default_factory=dict)
    optimizer_on_host: bool = False


@dataclass(frozen=True, kw_only=True)
class Plan:
    workloads: Sequence[Workload]
    choice: list[list[BlockPlan]]  # the blocks' plans for each workload
    geometry: Geometry
    storage: Storage
    demand: Demand
    budgets: Budgets
    config: MemoryConfig
    int8_products: str
    shards: int = 1
    sequence: int = 1
    notes: tuple[str, ...] = ()  # where the peak may be higher
    advice: tuple[str, ...] = ()  # what would fit, if this does not
    time: RunTime | None = None  # where the card is known
    generations: tuple[Generation, ...] = ()  # of the clips that components ask the base for

    @property
    def rows(self) -> int:
        """The number of rows of the largest sample."""
        return max(workload.size.rows(self.geometry) for workload in self.workloads)

    def by_size(self) -> list[tuple[Workload, list[BlockPlan]]]:
        """Pair each workload with its plans, the largest sample first."""
        pairs = zip(self.workloads, self.choice, strict=True)
        return sorted(pairs, key=lambda pair: (-pair[0].size.rows(self.geometry), pair[0].size.routed))

    @property
    def blocks(self) -> list[BlockPlan]:
        """The largest sample's plans."""
        _, blocks = self.by_size()[0]
        return blocks

    def placement(self) -> Placement:
        by_trainer = defaultdict(list)
        for workload, blocks in self.by_size():
            safe = [leanest_block(self.config, block.stream) for block in blocks]
            rows = workload.size.media_rows(self.geometry)
            by_trainer[workload.name].append(SizedPlan(rows, blocks, safe, workload.size.routed))
        return Placement(self.blocks, dict(by_trainer), optimizer_on_host=self.demand.on_host > 0)

    @property
    def device_bytes(self) -> int:
        return self.demand.device(self.choice)

    @property
    def host_bytes(self) -> int:
        return self.demand.host(self.choice)

    @property
    def pinned_bytes(self) -> float:
        return min(self.demand.pooled(self.choice), self.budgets.pinned)

    @property
    def pageable_share(self) -> float:
        """The share of the streamed weights and offloaded activations that is not pinned."""
        return pageable_share(self.demand.pooled(self.choice), self.budgets.pinned)

    @property
    def fits(self) -> bool:
        return self.demand.fits(self.choice, self.budgets)

    def step_seconds(self, rates: Rates) -> float:
        seconds = self.demand.seconds(self.choice, rates, self.budgets.pinned)
        return seconds + 2 * self.demand.on_host / PAGEABLE_BYTES

    def settings(self) -> dict[str, Any]:
        return {
            **kept_by(self.blocks),
            "streamed_blocks": sum(block.stream for block in self.blocks),
            "offload_optimizer": self.demand.on_host > 0,
            "fold_adaln": self.storage.fold_adaln,
            "quantize": self.storage.quantize,
            "int8_products": self.int8_products,
            "compile": self.config.compile,
            "gradient_passes": max(step.costs.passes for step in self.demand.steps),
            "extra_passes": max(step.costs.extra_passes for step in self.demand.steps),
            "shard": self.shards,
            "sequence": self.sequence,
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "fits": self.fits,
            "device_gib": self.device_bytes / GIB,
            "host_gib": self.host_bytes / GIB,
            "pinned_gib": self.pinned_bytes / GIB,
            "step_flops": self.demand.flops(self.choice),
            "settings": self.settings(),
            "activation_gib": self.demand.activations(self.choice) / GIB,
            "moved_gib": self.demand.moved(self.choice) / GIB,
            "sizes": [
                {"trainer": workload.name, "rows": workload.size.rows(self.geometry), **kept_by(blocks)}
                for workload, blocks in self.by_size()
            ],
            "generated_clips": sum(generation.clips for generation in self.generations),
            "generation_passes": sum(generation.passes for generation in self.generations),
            **(self.time.to_dict() if self.time else {"step_seconds": None}),
            "notes": list(self.notes),
            "advice": list(self.advice),
        }

    def choices(self) -> str:
        """The settings in words."""
        settings = self.settings()
        choices = [describe_kept(self.blocks)]
        if settings["streamed_blocks"]:
            choices.append(f"{settings['streamed_blocks']} streamed")
        if settings["offload_optimizer"]:
            choices.append("optimizer state on the host")
        if settings["fold_adaln"]:
            choices.append("AdaLN folded")
        if settings["compile"]:
            choices.append("compiled")
        if settings["quantize"]:
            choices.append(f"weights in {settings['quantize']}")
        if self.int8_products != "none":
            choices.append(f"int8 products: {self.int8_products}")
        if settings["gradient_passes"] > 1:
            choices.append(f"{settings['gradient_passes']} passes with gradient at once")
        if settings["extra_passes"]:
            choices.append(f"{settings['extra_passes']:g} more forward pass(es) a sample")
        if self.shards * self.sequence > 1:
            choices.append(f"on each process of shard {self.shards}, sequence {self.sequence}")
        return ", ".join(choices)

    def __str__(self) -> str:
        plan = self.to_dict()
        device = share_of(self.device_bytes, self.budgets.device)
        host = f"  host {share_of(self.host_bytes, self.budgets.host)}"
        if self.pageable_share:
            host += f", of which only {plan['pinned_gib']:.3g} can be pinned; copies of the rest are slower"
        lines = [
            f"{'Plan' if self.fits else 'Nothing fits. The nearest plan'} for {self.rows:,} rows: {self.choices()}",
            *dict.fromkeys(
                f"  up to {workload.size.rows(self.geometry):,} rows of '{workload.name}'"
                f"{', routed' * workload.size.routed}: {describe_kept(blocks)}"
                for workload, blocks in self.by_size()
                if blocks != self.blocks
            ),
            f"  device {device}, {plan['activation_gib']:.3g} of them activations",
            host,
            f"  {plan['step_flops']:.3g} FLOP and {plan['moved_gib']:.3g} GiB of copies a step (simulated)",
        ]
        lines += [f"  - {line}" for line in (*self.notes, *self.advice)]
        lines += map(str, self.generations)
        if self.time:
            lines.append(str(self.time))
        return "\n".join(lines)


def kept_by(blocks: list[BlockPlan]) -> dict[str, Any]:
    keeps = Counter(block.keep for block in blocks)
    return {
        "keep": blocks[0].keep if len(keeps) == 1 else "mixed",
        "keep_blocks": dict(keeps),
        "offloaded_blocks": sum(block.offload for block in blocks),
        "held_blocks": sum(block.hold for block in blocks),
    }


def describe_kept(blocks: list[BlockPlan]) -> str:
    kept = kept_by(blocks)
    parts = [f"keep {keep} in {count} blocks" for keep, count in kept["keep_blocks"].items()]
    if kept["offloaded_blocks"]:
        parts.append(f"{kept['offloaded_blocks']} offloaded")
    if kept["held_blocks"]:
        parts.append(f"{kept['held_blocks']} fetched only once")
    return ", ".join(parts)


def share_of(size: float, budget: float) -> str:
    return f"{size / GIB:.3g} of {budget / GIB:.3g} GiB" if math.isfinite(budget) else f"{size / GIB:.3g} GiB"
