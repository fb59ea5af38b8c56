"""Processes and data parallelism."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs

from h3core.errors import ConfigError

T = TypeVar("T")
BUCKET_ELEMENTS = 2**24
WAIT = timedelta(hours=6)  # the others wait while the first process validates


def start_accelerator(**options: Any) -> Accelerator:
    """No model is ever `prepare`d: that would autocast H3's float32 modules."""
    on_cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    handlers = [InitProcessGroupKwargs(timeout=WAIT, backend="gloo" if on_cpu else "nccl")] if several else []
    accelerator = Accelerator(cpu=on_cpu and several, kwargs_handlers=handlers, **options)
    if accelerator.distributed_type not in (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU):
        kind = accelerator.distributed_type.value
        raise ConfigError("", f"accelerate is set up for {kind}, which h3core does not use. Launch with --multi_gpu.")
    return accelerator


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every process's value, on every process."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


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
