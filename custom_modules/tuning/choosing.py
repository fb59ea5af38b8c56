"""Try the candidates and choose the one with which the whole run is shortest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from h3core.custom_modules.processors.attention import DenseAttention
from h3core.custom_modules.tuning.bench import BlockBench
from h3core.custom_modules.tuning.job import TuningJob
from h3core.custom_modules.tuning.record import Setting, Timing, Trial, Tuning
from h3core.device import describe_device, own_randomness, release_memory
from h3core.errors import ConfigError

# diffusers' backends that have a backward pass and need no download.
KERNELS = ("_native_cudnn", "_native_flash", "_native_efficient", "flash", "_flash_3", "xformers")
KERNEL_GAIN = 0.03  # a smaller one may be noise
INT8_GAIN = 0.05  # each step toward int8 costs accuracy, so it must buy more

Measure = Callable[[Setting], Timing]  # raises if the setting fails or is wrong


def tune(job: TuningJob, seconds: float = 1.0) -> Tuning:
    """Time the job's block with each candidate, for about `seconds` and at least four passes, and choose.

    With nothing to choose it still times the block. Call it before the weights load, while the device has room.
    """
    backends = installed_kernels() if job.chooses_backend else []
    start = Setting(int8_products="none" if job.int8_products == "auto" else job.int8_products)
    block_passes = job.passes * job.model.config.num_layers
    with own_randomness(job.device, seed=0):
        bench = BlockBench(job, seconds)
        chosen, trials = choose(bench.measure, start, backends, job.chooses_int8, block_passes, job.lengths)
    del bench
    release_memory()
    return Tuning(
        key=job.key,
        device=describe_device(job.device),
        block_index=job.block.index,
        rows=job.layout.num_rows,
        keep=job.keep,
        trials=tuple(trials),
        chosen=chosen,
    )


def installed_kernels() -> list[str]:
    found = []
    for name in KERNELS:
        try:
            DenseAttention(name)
        except ConfigError:
            continue
        found.append(name)
    return found


def choose(
    measure: Measure, start: Setting, backends: Sequence[str], tries_int8: bool, block_passes: int, lengths: int
) -> tuple[Setting, list[Trial]]:
    """Choose the kernel, and then the int8 products with that kernel. `start` must work, and wins close calls."""

    def run_seconds(timing: Timing) -> float:
        return block_passes * timing.forward_backward + lengths * timing.new_length

    timing = measure(start)
    chosen, shortest, trials = start, run_seconds(timing), [Trial(start, timing)]

    def consider(setting: Setting, least_gain: float) -> None:
        nonlocal chosen, shortest
        try:
            timing = measure(setting)
        except Exception as error:  # kernels raise all sorts, running out of memory among them
            reason = str(error).partition("\n")[0]
            trials.append(Trial(setting, problem=f"{type(error).__name__}: {reason:.200}"))
            return
        trials.append(Trial(setting, timing))
        if run_seconds(timing) < (1 - least_gain) * shortest:
            chosen, shortest = setting, run_seconds(timing)

    for backend in backends:
        consider(replace(start, backend=backend), KERNEL_GAIN)
    if tries_int8:
        consider(replace(chosen, int8_products="forward"), INT8_GAIN)
        consider(replace(chosen, int8_products="all"), INT8_GAIN)
    return chosen, trials
