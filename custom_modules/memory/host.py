"""Tensors kept in host memory, copied on a side stream while the device computes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from h3core.custom_modules.memory.pinning import current_pool, pinned_pool

__all__ = ["HostTensor", "pinned_pool"]

SMALLEST_PIECE, LARGEST_PIECE = 2**20, 2**24  # bytes


@cache
def side_stream(device: torch.device) -> Any:
    """The stream for copies to and from `device`, or None if it has no streams."""
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def piece_sizes(total: int) -> list[int]:
    """Split `total` bytes into powers of two and a small rest.

    torch rounds each pinned allocation up to a power of two, which would waste up to half. Pieces are pooled by size,
    so most are equal: then a long clip reuses what a short one had.
    """
    count, rest = divmod(total, LARGEST_PIECE)
    sizes = [LARGEST_PIECE] * count
    while rest >= SMALLEST_PIECE:
        sizes.append(2 ** (rest.bit_length() - 1))
        rest -= sizes[-1]
    return [*sizes, rest] if rest else sizes


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that the tensor spans, whatever its strides."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span,), (1,)).view(torch.uint8)


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu"


class HostTensor:
    """A copy of a tensor on the host, which can be brought to `device` any number of times.

    With pinned memory the host never waits. The compute stream waits for a copy in `settle`, and only then is the
    copy's device memory let go, so that it is reused in order.
    """

    def __init__(self, tensor: torch.Tensor, device: torch.device) -> None:
        self._done: Any = None  # the event after the last copy, until the compute stream has waited for it
        self._compute_stream: Any = None
        self._borrowed: list[torch.Tensor] = []
        self._fetched: torch.Tensor | None = None
        self.device, self.shape, self.strides, self.dtype = device, tensor.shape, tensor.stride(), tensor.dtype
        self._pool, self._stream = current_pool(), side_stream(device)

        source = as_bytes(tensor)
        self._source: torch.Tensor | None = source
        self.sizes = piece_sizes(len(source))
        self.pieces = [self._new_piece(size) for size in self.sizes]
        if self._stream is not None and is_on_host(tensor):
            self._stream.synchronize()  # the host writes at once, and a piece's last owner may have a copy under way
        with self._copying():
            for piece, part in zip(self.pieces, source.split(self.sizes), strict=True):
                piece.copy_(part, non_blocking=True)

    def _new_piece(self, size: int) -> torch.Tensor:
        buffer = None if self._stream is None else self._pool.borrow(size, self._stream)
        if buffer is None:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        self._borrowed.append(buffer)
        return buffer[:size]

    @contextmanager
    def _copying(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        # Earlier kernels may still write the source, or use the memory that the destination was given.
        self._compute_stream = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(self._compute_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._done = self._stream.record_event()

    def settle(self) -> None:
        """Have the compute stream wait for the last copy, and let go of the original."""
        if self._done is not None:
            # Not the current stream: the garbage collector may call this in the middle of another tensor's copy.
            self._compute_stream.wait_event(self._done)
        self._done = self._source = None

    def prefetch(self) -> None:
        """Start the copy to the device."""
        if self._fetched is not None:
            return
        self.settle()
        fetched = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        self._fetched = fetched
        with self._copying():
            for part, piece in zip(as_bytes(fetched).split(self.sizes), self.pieces, strict=True):
                part.copy_(piece, non_blocking=True)

    def take(self) -> torch.Tensor:
        """The tensor on the device, ready for the compute stream."""
        self.prefetch()
        tensor = self._fetched
        assert tensor is not None
        self.cancel()
        return tensor

    def cancel(self) -> None:
        """Let go of what was prefetched."""
        self.settle()
        self._fetched = None

    def __del__(self) -> None:
        self.settle()
        for buffer in self._borrowed:
            self._pool.give_back(buffer, self._stream)
