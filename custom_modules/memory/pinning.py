"""Pinned host memory up to a limit, and pageable memory beyond it."""

from __future__ import annotations

import gc
import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch

from h3core import stock
from h3core.device import GIB

logger = logging.getLogger(__name__)


def allocate_pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class PinnedPool:
    """Lends pinned buffers, each for copies on one stream.

    A buffer that comes back is lent again at once, since the stream orders its copies. torch's own pool waits until
    they have finished, so a host that runs a sample ahead of the device would pin everything twice.
    """

    def __init__(self, limit: float, reuses: bool = True) -> None:
        self.limit, self.reuses = limit, reuses
        self.pinned = 0  # bytes, lent or idle
        self._idle: dict[tuple[Hashable, int], list[torch.Tensor]] = defaultdict(list)
        self._failed = self._warned = False

    def borrow(self, size: int, stream: Hashable) -> torch.Tensor | None:
        """A buffer of at least `size` bytes, or None if no more can be pinned."""
        size = 2 ** (size - 1).bit_length()  # as torch rounds it
        if self._idle[stream, size]:
            return self._idle[stream, size].pop()
        if self._failed:
            return None
        if self.pinned + size > self.limit:
            at_limit = f"Pinned memory is at its limit of {self.limit / GIB:.3g} GiB"
            self._warn(at_limit if self.limit else "Pinned memory is turned off")
            return None
        try:
            buffer = allocate_pinned(size)
        except RuntimeError as error:
            self._failed = True
            reason = str(error).partition("\n")[0]
            self._warn(f"No more memory can be pinned ({reason})")
            return None
        self.pinned += size
        return buffer

    def give_back(self, buffer: torch.Tensor, stream: Hashable) -> None:
        if self.reuses:
            self._idle[stream, len(buffer)].append(buffer)

    def close(self) -> None:
        """Return the idle buffers to the system."""
        self.reuses = False
        self._idle.clear()
        if self.pinned and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # torch keeps a buffer until its copies have finished
            stock.empty_host_cache()

    def _warn(self, reason: str) -> None:
        if not self._warned:
            logger.warning("%s, so pageable memory is used. Results are the same, and steps are slower.", reason)
        self._warned = True


_pools = [PinnedPool(math.inf, reuses=False)]  # no ContextVar: autograd has threads of its own


def current_pool() -> PinnedPool:
    return _pools[-1]


@contextmanager
def pinned_pool(limit: float) -> Iterator[PinnedPool]:
    """Within the scope, host tensors pin at most `limit` bytes. At its end, what they no longer use is unpinned."""
    pool = PinnedPool(limit)
    _pools.append(pool)
    try:
        yield pool
    finally:
        _pools.remove(pool)
        if pool.pinned:
            gc.collect()  # host tensors in a dropped graph
        pool.close()
