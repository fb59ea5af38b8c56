"""Start this process: its device, its connection to the others, and what the launcher's settings mean for a run."""

from __future__ import annotations

import atexit
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.utils import parse_flag_from_env, patch_environment

from h3core.config.schema import parsed
from h3core.custom_modules.parallel.processes import WAIT
from h3core.device import configure_allocator
from h3core.engine.config import ConfigSource, RunConfig, given_values, load_config
from h3core.errors import ConfigError

USE_PARALLEL = "Launch with --multi_gpu or FSDP, and arrange the processes under `parallel:`."
REFUSED_FLAGS = {
    "ACCELERATE_USE_DEEPSPEED": f"DeepSpeed, which h3core does not use. {USE_PARALLEL}",
    "ACCELERATE_USE_MEGATRON_LM": f"Megatron-LM, which h3core does not use. {USE_PARALLEL}",
    "FSDP_OFFLOAD_PARAMS": "fsdp_offload_params. Turn it off; memory.offload_optimizer moves the optimizer's state.",
}
REFUSED_SIZES = {"TP": "tensor parallelism", "CP": "context parallelism"}
# Read above, and hidden from accelerate, which would wrap and autocast a model on their word.
TAKEN_OVER = {
    "ACCELERATE_USE_FSDP": "false",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "false",
    "ACCELERATE_MIXED_PRECISION": "no",
    "ACCELERATE_DYNAMO_BACKEND": "no",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "1",
}


class LauncherSetting(NamedTuple):
    key: str  # in our config
    value: Any
    name: str  # as the launcher's config has it


def start_accelerator() -> Accelerator:
    """Choose the device and join the other processes. No model is `prepare`d: that would autocast float32 modules."""
    refuse_what_cannot_be_honoured()
    configure_allocator()
    atexit.unregister(leave_group)
    # Left alone, accelerate would take Apple's GPU, which lacks the float64 that positions and folding need.
    on_cpu = not torch.cuda.is_available() or parse_flag_from_env("ACCELERATE_USE_CPU")
    handlers = []
    if launched_processes() > 1:
        handlers.append(InitProcessGroupKwargs(timeout=WAIT, backend=backend_for(on_cpu)))
    with patch_environment(**{name: value for name, value in TAKEN_OVER.items() if name in os.environ}):
        accelerator = Accelerator(cpu=on_cpu, kwargs_handlers=handlers)
    if accelerator.distributed_type not in (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU):
        kind = accelerator.distributed_type.value
        raise ConfigError("", f"accelerate is set up for {kind}, which h3core does not use. {USE_PARALLEL}")
    return accelerator


def leave_group_at_exit() -> None:
    """Have the process group destroyed when the program ends. Until then it may start another run in that group.

    Call it once a run has ended well. After a failure the others may wait in a collective, and NCCL would hang.
    """
    atexit.register(leave_group)


def leave_group() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def backend_for(on_cpu: bool) -> str:
    """Choose NCCL on GPUs, and otherwise gloo. Windows has no NCCL."""
    return "nccl" if dist.is_nccl_available() and not on_cpu else "gloo"


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def refuse_what_cannot_be_honoured() -> None:
    for variable, problem in REFUSED_FLAGS.items():
        if parse_flag_from_env(variable):
            raise ConfigError("", f"The launcher is set up for {problem}")
    for short, name in REFUSED_SIZES.items():
        if parallelism_size(short) > 1:
            raise ConfigError("", f"The launcher is set up for {name}. Remove it; use parallel.sequence instead.")
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if precision not in ("no", "bf16"):
        raise ConfigError("", f"The launcher's mixed_precision is {precision}, in which H3 overflows. Set it to bf16.")
    dynamo = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    if dynamo not in ("no", "inductor"):
        raise ConfigError("", f"The launcher's dynamo_backend is {dynamo}. h3core compiles with inductor only.")


def parallelism_size(short: str) -> int:
    return int(os.environ.get(f"PARALLELISM_CONFIG_{short}_SIZE", "1"))


def launcher_settings() -> list[LauncherSetting]:
    """List what the launcher asks for. Its defaults, such as `mixed_precision: "no"`, count as not set."""
    settings = []
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        settings.append(LauncherSetting("parallel.shard", fsdp_shards(), "FSDP"))
    if parallelism_size("SP") > 1:
        settings.append(LauncherSetting("parallel.sequence", parallelism_size("SP"), "parallelism_config_sp_size"))
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "").lower() == "bf16":
        settings.append(LauncherSetting("mixed_precision", "bf16", "mixed_precision"))
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "").lower() == "inductor":
        settings.append(LauncherSetting("memory.compile", True, "dynamo_backend"))
    steps = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
    if steps.isdecimal() and int(steps) > 1:
        settings.append(LauncherSetting("gradient_accumulation_steps", int(steps), "gradient_accumulation_steps"))
    return settings


def fsdp_shards() -> int:
    if parallelism_size("DP_SHARD") > 1:
        return parallelism_size("DP_SHARD")
    strategy = " ".join(os.environ.get(name, "") for name in ("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD"))
    words = set(strategy.upper().split())
    if words & {"NO_SHARD", "3"}:
        return 1
    if words & {"HYBRID_SHARD", "HYBRID_SHARD_ZERO2", "4", "5"}:  # within each node
        return int(os.environ.get("LOCAL_WORLD_SIZE", launched_processes()))
    return launched_processes()


def load_launched_config(source: ConfigSource, overrides: Sequence[str] = ()) -> RunConfig:
    """Load the config, and fill its unset keys from the launcher's settings. Refuse a key that conflicts with them."""
    refuse_what_cannot_be_honoured()
    given, adopted = given_values(source, overrides), []
    for setting in launcher_settings():
        own = value_at(given, setting.key)
        if own is None or own == "auto":
            adopted.append(f"{setting.key}={setting.value}")
        elif own != setting.value:
            problem = f"is {own!r}, but the launcher's {setting.name} makes it {setting.value!r}. Change one of them."
            raise ConfigError(setting.key, problem)
    return load_config(source, [*overrides, *adopted])


def value_at(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = parsed(values.get(part)) if isinstance(values, Mapping) else None
    return values
