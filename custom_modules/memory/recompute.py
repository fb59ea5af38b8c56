"""Run a block so that the backward pass keeps only what its plan says."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from h3core.custom_modules.memory.host import HostTensor
from h3core.custom_modules.memory.replay import KeptAttention, is_attention, keep_on_device, recomputing

Keep = Literal["inputs", "attention", "all"]
SMALL = 64  # elements: a kernel's random state stays where it is


@dataclass(frozen=True)
class BlockPlan:
    keep: Keep = "all"
    offload: bool = False  # what is kept waits on the host
    stream: bool = False  # so do the frozen weights

    def __post_init__(self) -> None:
        if self.keep == "all" and (self.offload or self.stream):
            raise ValueError("A block that keeps all its activations can be neither offloaded nor streamed.")


class Offload:
    """What one block keeps in one forward pass. Taking it back starts the copies of the block before."""

    def __init__(self, earlier: Offload | None) -> None:
        self.earlier = earlier
        self.tensors: list[HostTensor] = []

    def keep(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        if tensor.numel() <= SMALL:
            return keep_on_device(tensor)
        kept = HostTensor(tensor, tensor.device)
        self.tensors.append(kept)
        return kept.take

    def settle(self) -> None:
        for kept in self.tensors:
            kept.settle()

    def hand_on(self) -> None:
        if self.earlier:
            for kept in self.earlier.tensors:
                kept.prefetch()
        self.earlier = None


def run_recomputed(
    block: Callable[..., torch.Tensor],
    keep: Keep,
    offload: Offload | None,
    on_recompute: Callable[[], None],
    *arguments: Any,
) -> torch.Tensor:
    """`arguments` start with the rows."""
    store = offload.keep if offload else keep_on_device
    attention = KeptAttention(store) if keep == "attention" else nullcontext()
    calls, rows = itertools.count(), id(arguments[0])

    def run(*arguments: Any) -> torch.Tensor:
        again = next(calls) > 0
        if again:
            on_recompute()
            if offload:
                offload.hand_on()
        with recomputing() if again else nullcontext(), attention:
            return block(*arguments)

    def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        return store(tensor) if id(tensor) == rows else keep_on_device(tensor)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda get: get()) if offload else nullcontext():
        output: torch.Tensor = checkpoint(run, *arguments, use_reentrant=False)
    return output


def keep_attention(_: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_attention(op) else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = partial(create_selective_checkpoint_contexts, keep_attention)


def run_compilable(block: Callable[..., torch.Tensor], keep: Keep, *arguments: Any) -> torch.Tensor:
    """One graph for `torch.compile`, which drops from the recomputation whatever no gradient needs."""
    if keep == "all":
        return block(*arguments)
    options: dict[str, Any] = {"context_fn": SELECTIVE} if keep == "attention" else {}

    # torch 2.11 guards on every argument of a checkpoint, so the layout would make a new graph for each caption.
    def run(rows: torch.Tensor) -> torch.Tensor:
        return block(rows, *arguments[1:])

    output: torch.Tensor = checkpoint(run, arguments[0], use_reentrant=False, **options)
    return output
