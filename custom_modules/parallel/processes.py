"""The processes of a run: how they are laid out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import DeviceMesh

from h3core.config.schema import setting
from h3core.custom_modules.parallel.sequence import SequenceGroup
from h3core.errors import ConfigError

T = TypeVar("T")
WAIT = timedelta(hours=6)  # for one process to download, encode or export while the others stand by


@dataclass(kw_only=True)
class ParallelConfig:
    shard: int = setting(1, "How many processes the weights are sharded over. Further ones are replicas.", least=1)
    sequence: int = setting(1, "How many processes share a sample's rows. Further ones take other samples.", least=1)

    def __post_init__(self) -> None:
        if max(self.shard, self.sequence) % min(self.shard, self.sequence):
            raise ConfigError("sequence", f"must divide shard ({self.shard}) or be a multiple of it, to share a mesh.")


@dataclass(frozen=True)
class Processes:
    """This process's place. Neighbouring ranks form the groups, so that a group stays within a node if it can."""

    rank: int = 0
    count: int = 1
    weights_mesh: DeviceMesh | None = None  # (replicas, shards), or (shards,)
    sequence_group: SequenceGroup | None = None
    replica_group: Any = None  # the processes that share weights or rows with this one, if any do

    @classmethod
    def arrange(cls, config: ParallelConfig, accelerator: Accelerator) -> Processes:
        rank, count = accelerator.process_index, accelerator.num_processes
        for key in ("shard", "sequence"):
            if count % (size := getattr(config, key)):
                launch = "torchrun --nproc-per-node, or accelerate launch --multi_gpu"
                fix = f"Start a multiple of {size} with {launch}, or lower parallel.{key}."
                raise ConfigError(f"parallel.{key}", f"is {size}, but the run has {count} process(es). {fix}")

        sizes = sorted({config.shard, config.sequence} - {1})
        meshes = {size: make_mesh(size, count, accelerator.device) for size in sizes}
        rows = meshes.get(config.sequence)
        return cls(
            rank,
            count,
            meshes.get(config.shard),
            SequenceGroup(config.sequence, rank % config.sequence, rows.get_group("within")) if rows else None,
            meshes[max(sizes)].get_group("within") if sizes else None,
        )

    @property
    def replica_size(self) -> int:
        """How many processes must take part in one transformer pass."""
        return max(self.shards, self.sequence_group.size if self.sequence_group else 1)

    @property
    def replicas(self) -> int:
        """How many passes can run apart from one another."""
        return self.count // self.replica_size

    def share_of(self, items: Sequence[T]) -> Sequence[T]:
        """The items that fall to this process's replica."""
        return items[self.rank // self.replica_size :: self.replicas]

    @property
    def data_size(self) -> int:
        """How many different samples the processes work on at once."""
        return self.count // (self.sequence_group.size if self.sequence_group else 1)

    @property
    def data_rank(self) -> int:
        return self.rank * self.data_size // self.count

    @property
    def leads_sequence(self) -> bool:
        return not self.sequence_group or self.sequence_group.rank == 0

    @property
    def in_lockstep(self) -> bool:
        """Whether processes with different samples must call the transformer equally often."""
        return self.weights_mesh is not None

    @property
    def shards(self) -> int:
        return self.weights_mesh.shape[-1] if self.weights_mesh else 1

    def over_shards(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor, in place, over the processes that share one copy of the weights."""
        if self.weights_mesh:
            dist.all_reduce(tensor, group=self.weights_mesh.get_group("within"))
        return tensor


def make_mesh(size: int, count: int, device: torch.device) -> DeviceMesh:
    """Groups of `size` neighbours, as (across, within). torch's own meshes would time out after minutes."""
    ranks = torch.arange(count).view(-1, size)
    within = own_group(ranks)
    if size == count:
        return DeviceMesh.from_group(within, device.type, mesh_dim_names=("within",))
    return DeviceMesh.from_group([own_group(ranks.T), within], device.type, ranks, mesh_dim_names=("across", "within"))


def own_group(ranks: torch.Tensor) -> dist.ProcessGroup:
    """Make a group of each row of ranks, and return this process's."""
    group, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), timeout=WAIT)
    assert isinstance(group, dist.ProcessGroup)
    return group
