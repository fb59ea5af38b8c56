"""Frozen weights that live on the host and visit the device block by block. They are never copied back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container
from typing import NamedTuple

import torch

from h3core.custom_modules.memory.host import HostTensor


class Streamed(NamedTuple):
    owner: torch.nn.Module
    name: str
    placeholder: torch.nn.Parameter  # on `meta`, while the weight is away
    on_host: HostTensor


class Streamer:
    """Brings blocks' weights to the device. Two blocks are there, the one in use and the next, and any held ones."""

    def __init__(self) -> None:
        self.blocks: dict[int, list[Streamed]] = defaultdict(list)
        self._current: int | None = None
        self._next: int | None = None
        self._released = False
        self._held: Container[int] = ()
        self._here: set[int] = set()

    def add(self, index: int, owner: torch.nn.Module, name: str, device: torch.device) -> None:
        """Move a weight of block `index` to the host."""
        tensor = owner.get_parameter(name).contiguous()  # a view's gaps would be held and copied too
        placeholder = torch.nn.Parameter(torch.empty_like(tensor, device="meta"), requires_grad=False)
        owner.register_parameter(name, placeholder)
        on_host = HostTensor(tensor, device)
        on_host.settle()
        self.blocks[index].append(Streamed(owner, name, placeholder, on_host))

    def release(self) -> None:
        """Drop the streamed weights from the host and the device. The model cannot run afterwards."""
        self._cancel()
        self._current = None
        self.hold(())
        self._released = self._released or bool(self.blocks)
        self.blocks.clear()

    def hold(self, indices: Container[int]) -> None:
        """Let these blocks stay once they are fetched, so that one fetch serves many passes. Others are let go."""
        self._held = indices
        for index in [index for index in self._here if index not in indices and index != self._current]:
            self._here.remove(index)
            for weight in self._weights(index):
                weight.owner.register_parameter(weight.name, weight.placeholder)

    def enter(self, index: int, backward: bool) -> None:
        """Fetch block `index` to run it. It stays until another block runs, since its backward pass may need it."""
        if self._released:
            raise RuntimeError("This transformer's streamed weights were released when its run ended. Load it again.")
        if not self.blocks:
            return
        away = [other for other in self.blocks if not (other in self._here and other in self._held)]
        if backward:
            upcoming = max((other for other in away if other < index), default=None)
        else:
            upcoming = min((other for other in away if other > index), default=None)
        if self._next not in (index, upcoming):
            self._cancel()
        self._current = index
        self.hold(self._held)
        if index not in self._here:
            for weight in self._weights(index):
                weight.owner.register_parameter(weight.name, torch.nn.Parameter(weight.on_host.take(), False))
            self._here.add(index)
        self._next = upcoming
        for weight in self._weights(upcoming):
            weight.on_host.prefetch()

    def refer_to(self, index: int, tensor: torch.Tensor) -> Callable[[], torch.Tensor] | None:
        """If `tensor` is a streamed weight of block `index`, or a view of one, return a call that brings it back.

        A graph saves that in its place, since the tensor would keep the weight on the device.
        """
        for weight in self._weights(index):
            if weight.owner.get_parameter(weight.name).untyped_storage() is tensor.untyped_storage():
                break
        else:
            return None
        dtype, shape, strides, offset = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()

        def bring_back() -> torch.Tensor:
            self.enter(index, backward=True)
            return weight.owner.get_parameter(weight.name).detach().view(dtype).as_strided(shape, strides, offset)

        return bring_back

    def _weights(self, index: int | None) -> list[Streamed]:
        return [] if index is None else self.blocks.get(index, [])

    def _cancel(self) -> None:
        for weight in self._weights(self._next):
            weight.on_host.cancel()
        self._next = None
