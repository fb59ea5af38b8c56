"""torch's CUDA allocator: keep its fragments small, and read its peaks."""

from __future__ import annotations

import gc
import itertools
import os
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import psutil
import torch

from h3core.device.host import GIB, host_system

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
DRIVER_ROOM = GIB // 4  # for kernels and library handles, which load later and outside torch's allocator
EXPANDABLE = "expandable_segments:True"
# Windows ignores expandable segments, and under WSL they can fail the first allocation. There, large blocks are never
# split, so that each can be given back when the card is full. Split ones held 1.7 GiB that a 16 GB card then lacked.
WHOLE_BLOCKS = "max_split_size_mb:64"


def configure_allocator() -> None:
    """Set the allocator to leave few fragments.

    A process that has allocator settings of its own, or that already uses GPU memory, is left as it is. That CUDA has
    started says nothing: importing bitsandbytes starts it.
    """
    if torch.version.hip or not torch.cuda.is_available():
        return
    if allocator_settings() or (torch.cuda.is_initialized() and torch.cuda.memory_reserved()):
        return
    from h3core import stock  # imports diffusers

    stock.set_allocator_settings(EXPANDABLE if host_system() == "linux" else WHOLE_BLOCKS)


def allocator_settings() -> str:
    """The user's own settings, from the environment."""
    return ",".join(os.environ[name] for name in ALLOCATOR_VARIABLES if os.environ.get(name))


@contextmanager
def capped_memory(device: torch.device) -> Iterator[None]:
    """Keep the allocator within the card's free memory, unless the user has set a fraction.

    The drivers of Windows and WSL spill to system memory instead of failing, so torch would never free its cache,
    and steps would crawl.
    """
    spills = device.type == "cuda" and host_system() in ("windows", "wsl")
    if not spills or has_own_fraction(device):
        yield
        return
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.memory_reserved(device) + max(0, free - DRIVER_ROOM)
    # torch refuses a device without an index here, and takes None for the current one.
    torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total), device.index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device.index)


def has_own_fraction(device: torch.device) -> bool:
    if "per_process_memory_fraction" in allocator_settings():
        return True
    return torch.cuda.get_per_process_memory_fraction(device.index) < 1


class SizeWatcher:
    """Empties the CUDA cache between samples of different sizes: one's freed blocks are fragments to the other."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._previous: Hashable = None

    def before(self, size: Hashable) -> None:
        """Call this before a sample of this size runs."""
        if self.device.type == "cuda" and self._previous is not None and size != self._previous:
            torch.cuda.empty_cache()
        self._previous = size


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def peak_memory_gib(device: torch.device) -> float:
    """The peak memory of this process: its tensors on a GPU, or its resident memory on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    memory = psutil.Process().memory_info()
    if os.name == "nt":
        return memory.peak_wset / GIB
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(peak, int(memory.rss)) / GIB


def peak_reserved_gib(device: torch.device) -> float:
    """The most that the allocator has taken from a GPU, fragments included. On the CPU, `peak_memory_gib`."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / GIB
    return peak_memory_gib(device)


@contextmanager
def peak_of_tensors(device: torch.device) -> Iterator[list[int]]:
    """Measure the most bytes that the scope's tensors take at once. The list has that number after the scope."""
    peak: list[int] = []
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.append(torch.cuda.max_memory_allocated(device) - before)
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        yield peak
    assert profile.profiler
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    peak.append(max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))))
