"""Checkpoint what trainers and processors return from torch's `get_extra_state`. Each process has its own."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import torch

from h3core.custom_modules.parallel.collectives import run_on_all_ranks
from h3core.custom_modules.parallel.processes import Processes
from h3core.engine.output.checkpoints import Checkpoint
from h3core.engine.output.plain_state import pack_value, unpack_value
from h3core.errors import ConfigError

logger = logging.getLogger(__name__)

Modules = Mapping[str, torch.nn.Module]  # by the key of their state


def pack_extra_state(modules: Modules, tensors: dict[str, torch.Tensor], rank: int = 0) -> dict[str, Any]:
    """Pack this process's state as JSON, with its tensors moved to `tensors`."""
    packed = {}
    for key, module in modules.items():
        if type(module).set_extra_state is torch.nn.Module.set_extra_state:
            raise ConfigError("", f"{type(module).__name__} defines get_extra_state, so it needs set_extra_state too.")
        packed[key] = pack_value(module.get_extra_state(), f"state/{rank}/{key}", tensors)
    return packed


def gather_extra_state(modules: Modules, processes: Processes) -> tuple[list[Any], dict[str, torch.Tensor]]:
    """Gather every process's packed state, by rank, and the tensors of them all."""
    if not modules:
        return [], {}

    def pack_own() -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        tensors: dict[str, torch.Tensor] = {}
        packed = pack_extra_state(modules, tensors, processes.rank)
        return packed, {name: tensor.cpu() for name, tensor in tensors.items()}

    shares = run_on_all_ranks(pack_own)
    return [packed for packed, _ in shares], {name: tensor for _, own in shares for name, tensor in own.items()}


def restore_extra_state(checkpoint: Checkpoint, modules: Modules, processes: Processes, device: torch.device) -> None:
    """Hand each module its state. Processes beyond those that saved take the saved ones' in turn."""
    by_rank = checkpoint.state.get("extra_state") or [{}]
    if by_rank != [{}] and len(by_rank) != processes.count:
        logger.info(
            "The trainers' own state was saved by %d process(es), and is now used by %d.", len(by_rank), processes.count
        )
    saved = by_rank[processes.rank % len(by_rank)]
    for key, module in modules.items():
        if key in saved:
            module.set_extra_state(unpack_value(saved[key], checkpoint.read, device))
        elif f"weights/{key}" in checkpoint.parts[0]:  # version 1 kept a lone tensor among the weights
            module.set_extra_state(checkpoint.read(f"weights/{key}").to(device))
        else:
            logger.warning("%s has no %s, so that state is not restored.", checkpoint.folder, key)
    for key in saved.keys() - modules.keys():
        logger.warning("%s contains %s, which no trainer or processor uses any more.", checkpoint.folder, key)
