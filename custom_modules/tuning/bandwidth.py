"""How fast the bus brings tensors from the host."""

from __future__ import annotations

import statistics

import torch

from h3core.custom_modules.memory.host import HostTensor
from h3core.custom_modules.tuning.bench import now

REPEATS = 5
MOST_BYTES = 2**28


def measure_bandwidth(device: torch.device, size: int = MOST_BYTES) -> float:
    """Measure the bytes a second from the host to the device, copied as streamed weights are.

    The memory is pinned as far as the open `pinned_pool` allows; within `pinned_pool(0)` this times pageable copies.
    """
    size = min(size, MOST_BYTES)
    on_host = HostTensor(torch.zeros(size, dtype=torch.uint8, device=device), device)
    on_host.take()  # fills the allocator's pool
    seconds = []
    for _ in range(REPEATS):
        started = now(device)
        on_host.take()
        seconds.append(now(device) - started)
    return size / statistics.median(seconds)
