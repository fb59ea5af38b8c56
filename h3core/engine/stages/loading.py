"""Fill the transformer, and hand it to the trainers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.loading import load_weights
from h3core.custom_modules.memory.host import pinned_pool
from h3core.custom_modules.parallel.sharding import is_shardable, load_sharded
from h3core.device import capped_memory, release_memory
from h3core.engine.base_model import open_transformer
from h3core.engine.config import RunConfig
from h3core.engine.planning.budgets import pinned_budget
from h3core.engine.planning.plan import Placement
from h3core.engine.stages.blueprint import Blueprint
from h3core.engine.stages.data import EncodedData
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.frozen_base import FrozenBase
from h3core.weights.source import DiffusersSource

EXTRA_STATE = "_extra_state"  # how torch's state dicts end the key of what `get_extra_state` returned


@dataclass(frozen=True)
class LoadedModel:
    """The blueprint's transformer has its weights, adapters and processors."""

    blueprint: Blueprint
    source: DiffusersSource
    placement: Placement
    base: FrozenBase | None


@dataclass(frozen=True)
class Assembly:
    """A loaded transformer with trainers that are ready to sample."""

    blueprint: Blueprint
    source: DiffusersSource
    placement: Placement

    @property
    def config(self) -> RunConfig:
        return self.blueprint.config

    @property
    def transformer(self) -> ConfigurableH3Transformer:
        return self.blueprint.transformer

    @property
    def trainers(self) -> tuple[BasicTrainer, ...]:
        return self.blueprint.trainers

    def trained_weights(self) -> dict[str, torch.nn.Parameter]:
        return self.blueprint.trained_weights(self.transformer)

    def own_modules(self) -> dict[str, torch.nn.Module]:
        """The processors, the trainers and their submodules, under the prefixes of their tensors' names."""
        modules = {name: module for name, module in self.transformer.named_modules() if ".processors." in name}
        for trainer in self.trainers:
            modules |= dict(trainer.named_modules(prefix=f"trainers.{trainer.name}"))
        return modules

    def extra_weights(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers of processors and trainers: what no stock file has a place for."""
        state = {name: value for name, value in self.transformer.state_dict().items() if ".processors." in name}
        for trainer in self.trainers:
            state |= trainer.state_dict(prefix=f"trainers.{trainer.name}.", keep_vars=True)
        borrowed = self.blueprint.shared.frozen_tensors()
        return {
            name: value.detach()
            for name, value in state.items()
            if not name.endswith(EXTRA_STATE) and value not in borrowed
        }

    def stateful_modules(self) -> dict[str, torch.nn.Module]:
        """Those of the own modules that define torch's `get_extra_state`, under the key of that state."""
        return {
            f"{name}.{EXTRA_STATE}": module
            for name, module in self.own_modules().items()
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        }


@contextmanager
def holding_memory(blueprint: Blueprint) -> Iterator[None]:
    """A scope for a run with loaded weights. It limits pinned and device memory, and frees both at its end."""
    with capped_memory(blueprint.device), pinned_pool(pinned_budget(blueprint.config.memory)):
        try:
            yield
        finally:
            blueprint.transformer.streamer.release()
            release_memory()


def load_model(
    blueprint: Blueprint, placement: Placement | None = None, source: DiffusersSource | None = None
) -> LoadedModel:
    """Fill the transformer from `source`, by default the config's, and add what is trained."""
    config, transformer, storage = blueprint.config, blueprint.transformer, blueprint.storage
    source = source or open_transformer(config, blueprint.model)
    placement = placement or Placement()
    transformer.block_plans = placement.blocks
    mesh = blueprint.processes.weights_mesh
    sharded = {name for name in source.meta_tensors if mesh and is_shardable(name, storage)}
    time_embedder = blueprint.adapters.read_time_embedder(source)  # before the long load, since it may fail
    load_weights(transformer, source, blueprint.device, storage, sharded)
    blueprint.make_trainable(transformer, time_embedder)
    if mesh:
        load_sharded(transformer, source, storage, mesh, blueprint.device)
    if config.memory.compile:
        transformer.compile_repeated_blocks()
    base = FrozenBase(transformer, config.adapters_in_use()) if blueprint.keeps_base else None
    return LoadedModel(blueprint, source, placement, base)


def assemble(loaded: LoadedModel, encoded: EncodedData) -> Assembly:
    """Let each trainer load what it shares. It may use both the weights and the cache for that."""
    for runner in encoded.blueprint.runners:
        runner.meet_weights(loaded.base, loaded.placement.by_trainer.get(runner.trainer.name, ()))
    return Assembly(loaded.blueprint, loaded.source, loaded.placement)
