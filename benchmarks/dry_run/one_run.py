"""One dry run, in a process on the simulated card. It prints its peaks in bytes, as JSON.

All of `train` runs. Only the machine is simulated: the card, its clock, the system's name and its RAM.
"""

from __future__ import annotations

import json
import logging
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest import mock

RECIPE, SYSTEM = sys.argv[1:]
if SYSTEM == "windows":
    sys.modules["triton"] = None  # which Windows seldom has

import torch  # noqa: E402
from torch.utils.flop_counter import flop_registry  # noqa: E402

from benchmarks.machines import JOBS, RECIPES, Job  # noqa: E402
from h3core import load_config, train  # noqa: E402
from h3core.cli.main import prepare_process  # noqa: E402
from h3core.engine import preflight  # noqa: E402
from h3core.engine.planning.time.cards import card_named  # noqa: E402
from tests.simulated_card.sizes import Sizes  # noqa: E402

STEPS = 8
RATES = card_named("rtx4090").speed().usual


class Timed(Sizes):
    """Keeps a clock by an RTX 4090's rates, so that tuning chooses and plans the same in every run."""

    seconds = 0.0

    def on_the_card(self, call: Any) -> Any:
        result, packet = super().on_the_card(call), call.operator.overloadpacket
        if call.name == "_int_mm":
            self.seconds += 2 * result.numel() * call.args[0].shape[1] / RATES.int8_flops
        elif packet in flop_registry:
            self.seconds += flop_registry[packet](*call.args, **call.kwargs, out_val=result) / RATES.flops
        elif call.name == "copy_" and call.args[0].device != call.args[1].device:
            self.seconds += result.nbytes / RATES.bus_bytes
        return result


class Failures(logging.Handler):
    """Counts what a run only reports and then goes on from, such as a validation that ran out of memory."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += record.levelno >= logging.ERROR or "could not be timed" in record.getMessage()


def overrides(job: Job) -> list[str]:
    """The recipe's sizes and settings, with fewer steps, prompts and health samples. None of those changes a peak."""
    keys = ["pretrained_model_name_or_path=base", "text_encoder_path=text_encoder.safetensors", "output_dir=run"]
    keys += ["cache_dir=cache", f"max_train_steps={STEPS}", f"checkpointing_steps={STEPS // 2}"]
    if job.int8:
        keys += ["transformer_path=pruned_int8.safetensors", "vae_path=vae.safetensors"]
        keys += ["audio_vae_path=audio_vae.safetensors"]
    for index, trainer in enumerate(load_config(RECIPES / f"{job.recipe}.yaml").trainers):
        own = ["health_samples=1", "validation_num_inference_steps=2", "preservation_num_inference_steps=2"]
        own += ["preservation_builtin_prompts=false", "preservation_prompts=[a dog runs]"]
        if trainer.validation_held_out:  # these recipes have no preservation
            own = own[:2]
        keys += [f"trainers.{index}.{key}" for key in own]
    return keys


def main() -> None:
    (job,) = (job for job in JOBS if job.recipe == RECIPE)
    prepare_process()
    logging.getLogger("h3core").addHandler(failures := Failures())
    plans, plan_from_samples = [], preflight.plan_from_samples
    with ExitStack() as stack:
        mode = stack.enter_context(Timed())
        replaced = {
            "h3core.device.host.host_system": lambda: SYSTEM,
            "h3core.device.allocator.host_system": lambda: SYSTEM,
            "psutil.virtual_memory": lambda: SimpleNamespace(total=job.ram << 30, available=job.free_ram(SYSTEM)),
            "h3core.device.host.cgroup_limits": list,
            "h3core.custom_modules.tuning.bench.now": lambda _: mode.seconds,
            "h3core.custom_modules.tuning.bandwidth.now": lambda _: mode.seconds,
            "h3core.engine.preflight.plan_from_samples": lambda data: plans.append(plan_from_samples(data)) or plans[0],
        }
        for name, value in replaced.items():
            stack.enter_context(mock.patch(name, value))
        train(RECIPES / f"{job.recipe}.yaml", overrides(job))
    if failures.count or torch.cuda.memory_stats()["num_ooms"]:
        sys.exit("A part of the run failed, or ran out of memory.")
    peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    counts = {name: torch.cuda.memory_stats()[name] for name in ("num_alloc_retries", "num_device_alloc")}
    print("The allocator's counts:", counts, file=sys.stderr)
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.peak"]
    print(json.dumps({"planned": plans[0].device_bytes, **peaks, "host": plans[0].host_bytes, "pinned": pinned}))


main()
