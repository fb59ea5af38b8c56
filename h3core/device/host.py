"""The operating system, and how much of its memory a run may use and pin."""

from __future__ import annotations

import math
import os
import platform
import sys
from pathlib import Path
from typing import Literal

import psutil

GIB = 2**30
WSL_PINNING_LIMIT = GIB  # NVIDIA documents a limit but no number; this is the lowest reported

System = Literal["linux", "windows", "wsl", "macos"]


def host_system() -> System:
    """The system that this process runs on. WSL calls itself Linux, and only its kernel's name tells."""
    name: str = sys.platform
    if name == "win32":
        return "windows"
    if name == "darwin":
        return "macos"
    return "wsl" if "microsoft" in platform.release().lower() else "linux"


def free_host_memory() -> int:
    """The bytes that this process may still take, within a container's or a Slurm job's limit."""
    free = psutil.virtual_memory().available
    for limit in cgroup_limits():
        free = min(free, limit - psutil.Process().memory_info().rss)
    return int(free)


def pinning_limit(total: int | None = None, system: str | None = None) -> float:
    """The most bytes that can be pinned on a `system` with `total` bytes of RAM. Both default to this machine's."""
    system = system or host_system()
    if system == "windows":
        return (psutil.virtual_memory().total if total is None else total) // 2
    return WSL_PINNING_LIMIT if system == "wsl" else math.inf


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The memory limits, in bytes, of this process's control group and of those above it."""
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return []
    limits = []
    for line in listing.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):  # version 2, or version 1
            continue
        own = Path(name.lstrip("/"))
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        for group in (own, *own.parents):
            path = root / "sys/fs/cgroup" / controllers / group / file
            text = path.read_text().strip() if os.access(path, os.R_OK) else ""
            if text.isdecimal():
                limits.append(int(text))
    return limits
