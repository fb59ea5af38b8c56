"""Tensors parked in host memory, copied on a side stream while the device computes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

SMALLEST_PIECE, LARGEST_PIECE = 2**20, 2**24  # bytes


@cache
def side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def piece_sizes(total: int) -> list[int]:
    """Powers of two and a small rest: torch rounds each pinned allocation up to one, which would waste up to half.

    It also pools them by size, so most are equal: then a long clip reuses what a short one had.
    """
    count, left = divmod(total, LARGEST_PIECE)
    sizes = [LARGEST_PIECE] * count
    sizes += [2**bit for bit in reversed(range(left.bit_length())) if left >> bit & 1 and 2**bit >= SMALLEST_PIECE]
    return [*sizes, rest] if (rest := total - sum(sizes)) else sizes


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that the tensor spans, whatever its strides."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8)


class HostTensor:
    """A copy of a tensor on the host, which can be brought to `device` any number of times.

    The host never waits. The device's own stream waits for a copy in `settle`, and only then is the copy's device
    memory let go, so that it is reused in order.
    """

    def __init__(self, tensor: torch.Tensor, device: torch.device) -> None:
        self.device, self.form = device, (tensor.shape, tensor.stride(), tensor.dtype)
        source = as_bytes(tensor)
        self.sizes = piece_sizes(len(source))
        self.pieces = [torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda") for size in self.sizes]
        self._fetched: torch.Tensor | None = None
        self._source: torch.Tensor | None = source
        self._done: Any = None
        with self._copying():
            for piece, part in zip(self.pieces, source.split(self.sizes), strict=True):
                piece.copy_(part, non_blocking=True)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        if self.device.type != "cuda":
            yield
            return
        stream = side_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            yield
        self._done = stream.record_event()

    def settle(self) -> None:
        if self._done is not None:
            torch.cuda.current_stream(self.device).wait_event(self._done)
        self._done = self._source = None

    def prefetch(self) -> None:
        if self._fetched is None:
            self.settle()
            shape, strides, dtype = self.form
            self._fetched = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            with self._copying():
                for part, piece in zip(as_bytes(self._fetched).split(self.sizes), self.pieces, strict=True):
                    part.copy_(piece, non_blocking=True)

    def take(self) -> torch.Tensor:
        self.prefetch()
        tensor = self._fetched
        assert tensor is not None
        self.cancel()
        return tensor

    def cancel(self) -> None:
        self.settle()
        self._fetched = None

    __del__ = settle
