"""A plan: what each block keeps and moves, and what the run then needs."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from h3core.custom_modules.loading import Storage
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.device import GIB
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.config import MemoryConfig
from h3core.engine.planning.search import Demand


@dataclass(frozen=True, kw_only=True)
class Plan:
    blocks: list[BlockPlan]
    storage: Storage
    demand: Demand
    rows: int
    budgets: Budgets
    config: MemoryConfig
    shards: int = 1
    sequence: int = 1
    notes: tuple[str, ...] = ()  # where the peak may be higher
    advice: tuple[str, ...] = ()  # what would fit, if this does not

    @property
    def device_bytes(self) -> int:
        return self.demand.device(self.blocks)

    @property
    def host_bytes(self) -> int:
        return self.demand.host(self.blocks)

    @property
    def pinned_bytes(self) -> float:
        return min(self.host_bytes, self.budgets.pinned)

    @property
    def fits(self) -> bool:
        return self.device_bytes <= self.budgets.device and self.host_bytes <= self.budgets.host

    def settings(self) -> dict[str, Any]:
        keeps = Counter(block.keep for block in self.blocks)
        return {
            "keep": self.blocks[0].keep if len(keeps) == 1 else "mixed",
            "keep_blocks": dict(keeps),
            "offloaded_blocks": sum(block.offload for block in self.blocks),
            "streamed_blocks": sum(block.stream for block in self.blocks),
            "fold_adaln": self.storage.fold_adaln,
            "quantize": self.storage.quantize,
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
            "step_flops": self.demand.flops(self.blocks),
            "settings": self.settings(),
            "activation_gib": self.demand.activations(self.blocks) / GIB,
            "moved_gib": self.demand.moved(self.blocks) / GIB,
            "notes": list(self.notes),
            "advice": list(self.advice),
        }

    def choices(self) -> str:
        """The settings in words."""
        settings = self.settings()
        choices = [f"keep {keep} in {count} blocks" for keep, count in settings["keep_blocks"].items()]
        if settings["offloaded_blocks"]:
            choices.append(f"{settings['offloaded_blocks']} offloaded")
        if settings["streamed_blocks"]:
            choices.append(f"{settings['streamed_blocks']} streamed")
        if settings["fold_adaln"]:
            choices.append("AdaLN folded")
        if settings["compile"]:
            choices.append("compiled")
        if settings["quantize"]:
            choices.append(f"weights in {settings['quantize']}")
        if settings["gradient_passes"] > 1:
            choices.append(f"{settings['gradient_passes']} passes with gradient at once")
        if settings["extra_passes"]:
            choices.append(f"{settings['extra_passes']} more forward pass(es) a sample")
        if self.shards * self.sequence > 1:
            choices.append(f"on each process of shard {self.shards}, sequence {self.sequence}")
        return ", ".join(choices)

    def __str__(self) -> str:
        plan = self.to_dict()
        device = share_of(self.device_bytes, self.budgets.device)
        host = f"  host {share_of(self.host_bytes, self.budgets.host)}"
        if self.pinned_bytes < self.host_bytes:
            host += f", of which only {plan['pinned_gib']:.3g} can be pinned; copies of the rest are slower"
        lines = [
            f"{'Plan' if self.fits else 'Nothing fits. The nearest plan'} for {self.rows:,} rows: {self.choices()}",
            f"  device {device}, {plan['activation_gib']:.3g} of them activations",
            host,
            f"  {plan['step_flops']:.3g} FLOP and {plan['moved_gib']:.3g} GiB of copies a step (simulated)",
        ]
        return "\n".join(lines + [f"  - {line}" for line in (*self.notes, *self.advice)])


def share_of(size: float, budget: float) -> str:
    return f"{size / GIB:.3g} of {budget / GIB:.3g} GiB" if math.isfinite(budget) else f"{size / GIB:.3g} GiB"
