"""Start this process: its device, and its connection to the run's other processes."""

from __future__ import annotations

import os
from datetime import timedelta

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs

from h3core.device import configure_allocator
from h3core.errors import ConfigError

WAIT = timedelta(hours=6)  # the others wait while the first process validates


def start_accelerator() -> Accelerator:
    """Choose the device and join the other processes. No model is `prepare`d: that would autocast float32 modules."""
    configure_allocator()
    # Left alone, accelerate would take Apple's GPU, which lacks the float64 that positions and folding need.
    on_cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    handlers = []
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        handlers.append(InitProcessGroupKwargs(timeout=WAIT, backend="gloo" if on_cpu else "nccl"))
    accelerator = Accelerator(cpu=on_cpu, kwargs_handlers=handlers)
    if accelerator.distributed_type not in (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU):
        kind = accelerator.distributed_type.value
        raise ConfigError(
            "", f"accelerate is set up for {kind}, which h3core does not use. Use --multi_gpu and `parallel:`."
        )
    return accelerator
