"""Count the memory of a run's weights and optimizer state, from their shapes alone."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

import torch

from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.loading import Storage
from h3core.custom_modules.lora.adapters import base_name
from h3core.custom_modules.parallel.sharding import is_shardable
from h3core.engine.planning.costs.meter import tensors_in
from h3core.engine.stages.blueprint import Blueprint
from h3core.trainers.frozen_base import needing_copies
from h3core.trainers.optimizer_config import OptimizerConfig, set_mode


def total(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class Resident(NamedTuple):
    """The bytes that one process keeps on the device between steps, if nothing is streamed."""

    size: int
    optimizer_state: int  # the part of it that could wait on the host


def resident_bytes(blueprint: Blueprint, shards: int) -> Resident:
    model, run = blueprint.stand_in, blueprint.config
    size: float = total(model.parameters()) + total(w for trainer in blueprint.trainers for w in trainer.parameters())
    if not blueprint.trains:
        return Resident(round(size), 0)
    sharded = {name for name, _ in model.named_parameters() if shards > 1 and is_shardable(name, blueprint.storage)}
    trained = blueprint.trained_weights(model)
    copied = set(needing_copies(model)) if blueprint.keeps_base else set()
    movable_state = 0.0
    for assignment in blueprint.assignments(model):
        state_per_element = optimizer_state_per_element(assignment.config)
        for name in assignment.names:
            weight = trained[name]
            elements = weight.numel() / (shards if name in sharded else 1)
            per_element = state_per_element + (4 if weight.element_size() >= 4 else 8)  # gradient, and float32 copy
            if run.ema_decay:
                per_element += 4
            if weight in copied:
                per_element += weight.element_size()
            size += elements * per_element
            if assignment.config.steps_weights_apart:
                movable_state += elements * state_per_element
    return Resident(round(size) - saved_by_sharding(model, sharded, shards), round(movable_state))


def optimizer_state_per_element(config: OptimizerConfig) -> float:
    """Measure the optimizer's state in bytes per element, on one matrix."""
    probe = torch.zeros(256, 256, requires_grad=True)
    probe.grad = torch.ones_like(probe)
    optimizer = config.create([{"params": [probe]}])
    set_mode(optimizer, training=True)
    optimizer.step()
    return total(tensors_in(list(optimizer.state[probe].values()))) / probe.numel()


def saved_by_sharding(model: ConfigurableH3Transformer, sharded: Container[str], shards: int) -> int:
    """Count the bytes that sharding saves. Each process keeps its share and two whole blocks: one in use and one
    arriving. A trained block also has its whole gradient, and a float32 copy of that while it is reduced.
    """
    first = [w for name, w in model.transformer_blocks[0].named_parameters("transformer_blocks.0") if name in sharded]
    in_flight = 2 * total(first) + sum(w.numel() * (w.element_size() + 4) for w in first if w.requires_grad)
    return total(w for name, w in model.named_parameters() if name in sharded) * (shards - 1) // shards - in_flight


def movable_bytes(model: ConfigurableH3Transformer, storage: Storage) -> list[int]:
    """Count, for each block, the bytes of the weights that may be streamed."""
    blocks = (block.named_parameters(f"transformer_blocks.{block.index}") for block in model.transformer_blocks)
    return [total(weight for name, weight in block if storage.is_movable(base_name(name))) for block in blocks]
