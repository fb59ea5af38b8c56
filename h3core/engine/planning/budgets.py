"""How much memory one process of a run may use."""

from __future__ import annotations

import logging
import math
import os
from dataclasses import dataclass

import torch

from h3core.custom_modules.parallel.collectives import gather
from h3core.device import GIB, free_host_memory, pinning_limit
from h3core.engine.planning.config import MemoryConfig
from h3core.engine.planning.time.cards import Card

logger = logging.getLogger(__name__)

# For the allocator's fragments and the kernels' workspaces, which are no tensors.
DEVICE_MARGIN, LEAST_MARGIN = 0.08, GIB
HOST_MARGIN = 0.15
TAKEN_RAM_GIB = 5.5  # on another machine: 3 by its system, and 2.5 by this process with CUDA loaded


@dataclass(frozen=True)
class Budgets:
    """Memory limits in bytes. Host memory beyond `pinned` can be used, but copies from it make the device wait."""

    device: float
    host: float
    pinned: float = math.inf

    @classmethod
    def of_free(cls, device: float, host: float, pinned: float = math.inf) -> Budgets:
        """The default budgets of a machine with so many bytes free."""
        return cls(device - max(LEAST_MARGIN, DEVICE_MARGIN * device), host * (1 - HOST_MARGIN), pinned)

    @classmethod
    def of_machine(cls, card: Card, ram_gb: float) -> Budgets:
        """The default budgets of another machine, which has this card and this much RAM."""
        return cls.of_free(card.free_gib * GIB, max(0, ram_gb - TAKEN_RAM_GIB) * GIB)

    def under(self, config: MemoryConfig) -> Budgets:
        """Return these budgets, with any that the config sets in their place."""
        return Budgets(
            self.device if config.budget_gib is None else config.budget_gib * GIB,
            self.host if config.host_budget_gib is None else config.host_budget_gib * GIB,
            self.pinned if config.pinned_budget_gib is None else config.pinned_budget_gib * GIB,
        )


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def pinned_budget(config: MemoryConfig) -> float:
    return pinning_limit() / local_processes() if config.pinned_budget_gib is None else config.pinned_budget_gib * GIB


def machine_budgets(device: torch.device) -> Budgets:
    """Find the free memory, minus the margins. All processes take the smallest, since they must recompute alike."""
    host, pinned = free_host_memory() / local_processes(), pinning_limit() / local_processes()
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        own = Budgets.of_free(torch.cuda.mem_get_info(device)[0] + cached, host, pinned)
    else:
        own = Budgets(host * (1 - HOST_MARGIN), host * (1 - HOST_MARGIN))
    everyone = gather(own)
    return Budgets(min(b.device for b in everyone), min(b.host for b in everyone), min(b.pinned for b in everyone))
