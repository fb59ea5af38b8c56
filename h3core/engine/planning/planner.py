"""From a run's jobs and budgets to its plan."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.loading import Storage
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.device import GIB, free_host_memory
from h3core.engine.planning import demand as needs
from h3core.engine.planning.config import MemoryConfig
from h3core.engine.planning.search import Demand, activation_peak, choose, leanest
from h3core.engine.planning.tracing import trace

# For the allocator's fragments and the kernels' workspaces, which are no tensors.
DEVICE_MARGIN, LEAST_MARGIN, HOST_MARGIN = 0.08, GIB, 0.15
SHARE_OF_BF16 = {"int8": 1 / 2, "nf4": 9 / 32}


@dataclass(frozen=True)
class Plan:
    blocks: list[BlockPlan]
    storage: Storage
    demand: Demand
    rows: int
    budget: float  # bytes
    host_budget: float
    config: MemoryConfig
    shards: int = 1
    sequence: int = 1

    @property
    def fits(self) -> bool:
        return self.demand.device(self.blocks) <= self.budget and self.demand.host(self.blocks) <= self.host_budget

    def to_dict(self) -> dict[str, Any]:
        demand, blocks = self.demand, self.blocks
        keeps = Counter(plan.keep for plan in blocks)
        settings = {
            "keep": blocks[0].keep if len(keeps) == 1 else "mixed",
            "keep_blocks": dict(keeps),
            "offloaded_blocks": sum(plan.offload for plan in blocks),
            "streamed_blocks": sum(plan.stream for plan in blocks),
            "fold_adaln": self.storage.fold_adaln,
            "quantize": self.storage.quantize,
            "compile": self.config.compile,
            "extra_passes": max(costs.extra_passes for costs, _ in demand.steps),
            "shard": self.shards,
            "sequence": self.sequence,
        }
        return {
            "rows": self.rows,
            "fits": self.fits,
            "device_gib": demand.device(blocks) / GIB,
            "host_gib": demand.host(blocks) / GIB,
            "step_flops": demand.flops(blocks),
            "settings": settings,
            "activation_gib": demand.activations(blocks) / GIB,
            "moved_gib": demand.moved(blocks) / GIB,
            "advice": [] if self.fits else self.advice(),
        }

    def __str__(self) -> str:
        plan = self.to_dict()
        settings = plan["settings"]
        choices = [f"keep {keep} in {count} blocks" for keep, count in settings["keep_blocks"].items()]
        choices += [
            f"{settings[f'{how}_blocks']} {how}" for how in ("offloaded", "streamed") if settings[f"{how}_blocks"]
        ]
        choices += ["AdaLN folded"] * settings["fold_adaln"] + ["compiled"] * settings["compile"]
        choices += [f"weights in {settings['quantize']}"] * bool(settings["quantize"])
        choices += [f"{settings['extra_passes']} more forward pass(es) a sample"] * bool(settings["extra_passes"])
        choices += [f"on each process of shard {self.shards}, sequence {self.sequence}"] * (
            self.shards * self.sequence > 1
        )
        lines = [
            f"{'Plan' if self.fits else 'Nothing fits. The nearest plan'} for {self.rows:,} rows: {', '.join(choices)}",
            f"  device {of(plan['device_gib'], self.budget)}, {plan['activation_gib']:.3g} of them activations",
            f"  host {of(plan['host_gib'], self.host_budget)}",
            f"  {plan['step_flops']:.3g} FLOP and {plan['moved_gib']:.3g} GiB of copies a step (simulated)",
        ]
        return "\n".join(lines + [f"  - {line}" for line in plan["advice"]])

    def advice(self) -> list[str]:
        """What would fit."""
        demand, config, lines = self.demand, self.config, []
        free = replace(config, keep="auto", offload_activations="auto", stream_blocks="auto")
        if free != config and replace(self, blocks=choose(demand, free, self.budget, self.host_budget)).fits:
            lines.append("It fits with memory.keep, offload_activations and stream_blocks on auto (on a GPU).")
        if demand.device(self.blocks) <= self.budget:
            lines.append(f"It fits with memory.host_budget_gib: {math.ceil(demand.host(self.blocks) / GIB)}.")
        else:
            least = leanest(demand, config)
            sizes = (math.ceil(100 * size / GIB) / 100 for size in (demand.device(least), demand.host(least)))
            lines.append("It fits with memory.budget_gib: {:g} and {:g} GiB on the host.".format(*sizes))
        for scheme, share in (
            SHARE_OF_BF16.items() if config.quantize is None and any(demand.movable) and self.shards == 1 else ()
        ):
            saved = round(sum(demand.movable) * (1 - share))
            smaller = replace(
                demand, resident=demand.resident - saved, movable=[round(share * m) for m in demand.movable]
            )
            if replace(self, demand=smaller, blocks=choose(smaller, config, self.budget, self.host_budget)).fits:
                lines.append(f"It should fit with memory.quantize: {scheme}, which is lossy.")
                break
        if self.shards > 1 or not any(demand.movable):
            lines.append("A larger parallel.shard spreads the weights and their optimizer state over more GPUs.")
        return [*lines, "A chunked MLP, a lower resolution or num_frames, and a smaller LoRA each need less."]


def of(gib: float, budget: float) -> str:
    return f"{gib:.3g}" + (f" of {budget / GIB:.3g}" if math.isfinite(budget) else "") + " GiB"


def free_memory(device: torch.device) -> tuple[float, float]:
    """The default budgets of one process, in bytes."""
    host = free_host_memory() * (1 - HOST_MARGIN) / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device.type != "cuda":
        return host, host
    free = torch.cuda.mem_get_info(device)[0]
    return free - max(LEAST_MARGIN, DEVICE_MARGIN * free), host


def make_plan(
    model: ConfigurableH3Transformer,
    jobs: Sequence[needs.Job],
    config: MemoryConfig,
    storage: Storage,
    *,
    beside_model: int,
    vae_bytes: int,
    budgets: tuple[float, float],
) -> Plan:
    """`model` is empty, in its final shapes, and is used up. `beside_model` is the training state's bytes."""
    resident, movable = needs.total(model.parameters()) + beside_model, needs.movable_bytes(model, storage)
    steps, between_steps = [], 0
    for job in jobs:
        costs, traced = needs.trace_job(model, job)
        steps.append((costs, job.samples))
        if not traced and config.keep == "auto":
            config = replace(config, keep="inputs")
        if job.extra_passes and job.forward:
            attn_config = job.attn_config if traced else AttnConfig(adapters=job.attn_config.adapters)
            forward = trace(model, attn_config, job.forward, ["all"])
            costs.before.flops += job.extra_passes * forward.flops(["all"] * len(movable))
            costs.extra_passes = job.extra_passes
        if job.predict and traced:
            forward = trace(model, job.attn_config, job.predict, ["all"])
            between_steps = max(between_steps, activation_peak(forward, [BlockPlan()] * len(movable)))
        if job.decoded_pixels:
            between_steps = max(between_steps, vae_bytes + needs.decoding_bytes(job.decoded_pixels))
    demand = Demand(steps, resident, movable, between_steps, on_host=vae_bytes)
    budget, host_budget = (
        default if gib is None else gib * GIB
        for gib, default in zip((config.budget_gib, config.host_budget_gib), budgets, strict=True)
    )
    blocks = choose(demand, config, budget, host_budget)
    return Plan(blocks, storage, demand, max(job.rows for job in jobs), budget, host_budget, config)
