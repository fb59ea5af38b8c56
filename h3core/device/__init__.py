"""What differs between machines: the host, the GPU, its allocator and its random state."""

from h3core.device.allocator import (
    SizeWatcher,
    capped_memory,
    configure_allocator,
    peak_memory_gib,
    peak_of_tensors,
    peak_reserved_gib,
    release_memory,
)
from h3core.device.gpu import describe_device, require_fused_attention, why_no_gpu
from h3core.device.host import GIB, cgroup_limits, free_host_memory, host_system, pinning_limit
from h3core.device.randomness import own_randomness, seed_globally

__all__ = [
    "GIB",
    "SizeWatcher",
    "capped_memory",
    "cgroup_limits",
    "configure_allocator",
    "describe_device",
    "free_host_memory",
    "host_system",
    "own_randomness",
    "peak_memory_gib",
    "peak_of_tensors",
    "peak_reserved_gib",
    "pinning_limit",
    "release_memory",
    "require_fused_attention",
    "seed_globally",
    "why_no_gpu",
]
