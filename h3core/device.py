"""Small services that differ between the CPU and an accelerator."""

from __future__ import annotations

import gc
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

GIB = 2**30


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def peak_memory_gib(device: torch.device) -> float:
    """The most that this process has held: of tensors on a GPU, of resident memory on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / GIB
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(peak, int(psutil.Process().memory_info().rss)) / GIB


@contextmanager
def peak_of_tensors(device: torch.device) -> Iterator[list[int]]:
    """Afterwards the list holds the most bytes that the scope's tensors took at once, by the allocator's records."""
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


def free_host_memory() -> int:
    """In bytes, within a container's or a Slurm job's limit. Windows pins at most half of its memory."""
    memory = psutil.virtual_memory()
    limits = [memory.available, memory.total // 2 if sys.platform == "win32" else memory.total]
    return int(min(limits + [limit - psutil.Process().memory_info().rss for limit in cgroup_limits()]))


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    limits = []
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2, or version 1
            own = Path(name.lstrip("/"))
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            paths = (root / "sys/fs/cgroup" / controllers / group / file for group in (own, *own.parents))
            limits += [
                int(text)
                for path in paths
                if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdecimal()
            ]
    return limits


def seed_globally(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def own_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Leave torch's global random state as it was found."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        if seed is not None:
            seed_globally(seed, device)
        yield
