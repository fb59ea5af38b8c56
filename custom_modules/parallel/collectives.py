"""What the processes of a run tell one another. A training step sends only tensors."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from h3core.errors import CheckpointError, H3Error, TrainingError
from h3core.files import advice_on_writing

T = TypeVar("T")
BUCKET_ELEMENTS = 2**24
# How gloo, NCCL and torch's store say that the other end is gone. gloo has no error class of its own for it.
LOST_CONNECTION = re.compile(
    r"closed|reset by peer|broken pipe|connection refused|remote process exited|timed out|timeout", re.IGNORECASE
)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def wire_device() -> torch.device:
    """Where a tensor must be for the backend to send it."""
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


@contextmanager
def noticing_death() -> Iterator[None]:
    """Explain a lost connection. An earlier kernel's CUDA error often shows in a collective too, and stays as it is."""
    try:
        yield
    except RuntimeError as error:
        if "CUDA" in str(error).upper() or not LOST_CONNECTION.search(str(error)):
            raise
        raise TrainingError(f"Another process of this run has died; see its output. ({error})") from None


def gather(value: T) -> list[T]:
    """Every process's Python object, on every process."""
    values = [value] * world_size()
    if len(values) > 1:
        with noticing_death():
            dist.all_gather_object(values, value)
    return values


def gather_on_first(value: T) -> list[T]:
    """Every process's Python object on the first process, and nothing on the others."""
    values = [value] * world_size()
    if len(values) == 1:
        return values
    is_first = dist.get_rank() == 0
    with noticing_death():
        dist.gather_object(value, values if is_first else None)
    return values if is_first else []


def gather_texts(texts: list[str]) -> list[str]:
    """Every process's texts, in the order of the ranks. They travel as a tensor of bytes."""
    if world_size() == 1:
        return texts
    data = json.dumps(texts).encode()
    (longest,) = largest([len(data)])
    own = torch.frombuffer(bytearray(data.ljust(int(longest))), dtype=torch.uint8).to(wire_device())
    parts = [torch.empty_like(own) for _ in range(world_size())]
    with noticing_death():
        dist.all_gather(parts, own)
    return [text for part in parts for text in json.loads(part.cpu().numpy().tobytes())]


def reduce_numbers(numbers: Sequence[float], operation: Any, group: Any = None) -> list[float]:
    if world_size() == 1:
        return list(numbers)
    tensor = torch.tensor(numbers, dtype=torch.float64, device=wire_device())
    with noticing_death():
        dist.all_reduce(tensor, operation, group)
    return tensor.tolist()


def largest(numbers: Sequence[float], group: Any = None) -> list[float]:
    """Each number's maximum over the processes. For flags, whether any process has it set."""
    return reduce_numbers(numbers, dist.ReduceOp.MAX, group)


def summed(numbers: Sequence[float]) -> list[float]:
    """Each number's sum over the processes."""
    return reduce_numbers(numbers, dist.ReduceOp.SUM)


def run_on_all_ranks(work: Callable[[], T]) -> list[T]:
    """Run some work on files on every process, and return all results. If it fails on one, it fails on all."""
    outcome: Any
    try:
        outcome = work()
    except OSError as error:
        problem = f"{error.filename or 'A file'} cannot be written ({error.strerror})."
        outcome = CheckpointError(f"{problem} {advice_on_writing(error)}")
    except H3Error as error:
        outcome = error
    outcomes = gather(outcome)
    for found in outcomes:
        if isinstance(found, H3Error):
            raise found
    return outcomes


def average_gradients(weights: Sequence[torch.Tensor]) -> None:
    """Average over the processes once a step. torch's DDP wrapper would stall on weights that a trainer leaves unused.

    A weight that no process used keeps a gradient of None.
    """
    if world_size() == 1 or not weights:
        return
    used = largest([weight.grad is not None for weight in weights])
    bucket: list[torch.Tensor] = []
    for weight, in_use in zip(weights, used, strict=True):
        if not in_use:
            continue
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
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
