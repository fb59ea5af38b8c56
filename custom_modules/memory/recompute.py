"""Run a block so that the backward pass keeps only what its plan says."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from h3core.custom_modules.memory.host import HostTensor
from h3core.custom_modules.memory.replay import Kept, is_attention, keep_on_device
from h3core.custom_modules.memory.streaming import Streamer

if TYPE_CHECKING:
    from h3core.custom_modules.block import BlockCall

Block = Callable[..., torch.Tensor]
Keep = Literal["inputs", "attention", "all"]
SMALL = 64  # elements: a kernel's random state stays where it is


@dataclass(frozen=True)
class BlockPlan:
    """What one block keeps for the backward pass, and what of it waits on the host."""

    keep: Keep = "all"
    offload: bool = False  # what is kept waits on the host
    stream: bool = False  # so do the frozen weights
    hold: bool = False  # but once they are fetched, they stay for all passes of the sample

    def __post_init__(self) -> None:
        if self.keep == "all" and self.offload:
            raise ValueError("A block that keeps all its activations cannot be offloaded.")


class Offload:
    """What one block keeps in one forward pass. Taking it back starts the copies of the block before."""

    def __init__(self, earlier: Offload | None) -> None:
        self.earlier = earlier
        self.tensors: list[HostTensor] = []

    def keep(self, tensor: torch.Tensor) -> Kept:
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


def saving_elsewhere(
    streamer: Streamer, index: int, offload: Offload | None, staying: Iterable[torch.Tensor]
) -> AbstractContextManager[Any]:
    """A scope in which the graph keeps no streamed weight of block `index`.

    With `offload`, all else that it saves goes to the host, but for `staying`: tensors that outlive the block anyway.
    """
    staying_ids = {id(tensor.untyped_storage()) for tensor in staying}

    def pack(tensor: torch.Tensor) -> Kept:
        reference = streamer.refer_to(index, tensor)
        if reference is not None:
            return reference
        if offload and id(tensor.untyped_storage()) not in staying_ids:
            return offload.keep(tensor)
        return keep_on_device(tensor)

    def unpack(kept: Kept) -> torch.Tensor:
        tensor = kept()
        if offload:
            offload.hand_on()
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def run_recomputed(block: Block, rows: torch.Tensor, temb: torch.Tensor, call: BlockCall) -> torch.Tensor:
    """Run a block under a checkpoint, which keeps its rows and whatever `call.kept_attention` records."""

    def run(rows: torch.Tensor, temb: torch.Tensor) -> torch.Tensor:
        with call.visit.again():
            return block(rows, temb, call)

    return checkpoint(run, rows, temb, use_reentrant=False)


def keep_attention(_: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_attention(op) else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = partial(create_selective_checkpoint_contexts, keep_attention)


def run_compilable(block: Block, keep: Keep, rows: torch.Tensor, temb: torch.Tensor, call: BlockCall) -> torch.Tensor:
    """Run a block as one graph for `torch.compile`, which drops from the recomputation whatever no gradient needs."""

    def run(rows: torch.Tensor, temb: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return block(rows, temb, call)
        with call.visit.again():  # a processor broke the graph, so torch recomputes eagerly
            return block(rows, temb, call)

    if keep == "all":
        return block(rows, temb, call)
    options: dict[str, Any] = {"context_fn": SELECTIVE} if keep == "attention" else {}
    return checkpoint(run, rows, temb, use_reentrant=False, **options)
