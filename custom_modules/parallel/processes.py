"""The processes of a run: how they are laid out, and what they tell one another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from h3core.config.schema import setting
from h3core.custom_modules.parallel.sequence import SequenceGroup
from h3core.errors import CheckpointError, ConfigError, H3Error, TrainingError

T = TypeVar("T")
BUCKET_ELEMENTS = 2**24


@dataclass(kw_only=True)
class ParallelConfig:
    shard: int = setting(1, "Shard the weights over this many processes; further ones hold replicas.", least=1)
    sequence: int = setting(1, "This many processes share each sample's rows; further ones take others.", least=1)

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

    @classmethod
    def arrange(cls, config: ParallelConfig, accelerator: Accelerator) -> Processes:
        rank, count = accelerator.process_index, accelerator.num_processes
        for key in ("shard", "sequence"):
            if count % (size := getattr(config, key)):
                launch = "torchrun --nproc-per-node, or accelerate launch --multi_gpu"
                mend = f"Start a multiple of {size} with {launch}, or lower it."
                raise ConfigError(f"parallel.{key}", f"is {size}, but the run has {count} process(es). {mend}")

        def grouped(size: int) -> DeviceMesh:
            kind = accelerator.device.type
            return init_device_mesh(kind, (count // size, size), mesh_dim_names=("across", "within"))

        meshes = {size: grouped(size) for size in sorted({config.shard, config.sequence} - {1})}
        weights, rows = meshes.get(config.shard), meshes.get(config.sequence)
        return cls(
            rank,
            count,
            weights and (weights["within"] if config.shard == count else weights),
            SequenceGroup(config.sequence, rank % config.sequence, rows.get_group("within")) if rows else None,
        )

    @property
    def data_size(self) -> int:
        """How many different samples are in hand at once."""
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
        """Its sum over the processes that hold one copy of the weights."""
        if self.weights_mesh:
            dist.all_reduce(tensor, group=self.weights_mesh.get_group("within"))
        return tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every process's value, on every process."""
    values = [value] * world_size()
    if len(values) > 1:
        try:
            dist.all_gather_object(values, value)
        except RuntimeError as error:
            raise TrainingError(f"Another process of this run has died; see its output. ({error})") from None
    return values


def run_on_all_ranks(work: Callable[[], T]) -> list[T]:
    """Every process's result of some work on files. If it fails on one, it fails on all."""
    outcome: Any
    try:
        outcome = work()
    except OSError as error:
        outcome = CheckpointError(
            f"{error.filename or 'A file'} cannot be written ({error.strerror}). Is the disk full?"
        )
    except H3Error as error:
        outcome = error
    for found in (outcomes := gather(outcome)):
        if isinstance(found, H3Error):
            raise found
    return outcomes


def average_gradients(weights: Sequence[torch.Tensor]) -> None:
    """Once a step, after all trainers. torch's DDP wrapper would stall on weights that a trainer leaves unused.

    A weight that no process used keeps a gradient of None.
    """
    if world_size() == 1:
        return
    used = [any(flags) for flags in zip(*gather([weight.grad is not None for weight in weights]), strict=True)]
    bucket: list[torch.Tensor] = []
    for weight in (weight for weight, in_use in zip(weights, used, strict=True) if in_use):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        bucket.append(weight.grad)
        if sum(grad.numel() for grad in bucket) >= BUCKET_ELEMENTS:
            average(bucket)
            bucket = []
    if bucket:
        average(bucket)


def average(tensors: list[torch.Tensor]) -> None:
    flat = torch.cat([tensor.flatten() for tensor in tensors]).div_(world_size())
    dist.all_reduce(flat)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor))
