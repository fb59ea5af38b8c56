"""When a run does not fit in memory, suggest changes that the planner has checked will make it fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from h3core.custom_modules import ProcessorSpec
from h3core.custom_modules.memory.quantization import Scheme
from h3core.device import GIB
from h3core.engine.planning.plan import Plan
from h3core.engine.planning.planner import Problem, solve
from h3core.engine.planning.sizes import SampleSize
from h3core.engine.planning.tracer import RoughTracer
from h3core.engine.planning.workload import Workload
from h3core.reporting.console import progress

SHARDS = (2, 4, 8, 16, 32, 64)


class Change(NamedTuple):
    words: str
    problem: Problem


Remedy = Callable[[Problem], Iterator[Change]]  # the changes of one kind that apply, the mildest first


def advise(problem: Problem, plan: Plan) -> tuple[str, ...]:
    """Suggest the smallest change of each kind that fits. If none fits alone, combine as few kinds as possible."""
    lines, problem = [], replace(problem, tracer=RoughTracer(problem.tracer, exact_from=exact_from(problem)))
    with progress("Looking for what fits", len(REMEDIES), transient=True) as bar:
        for remedy in REMEDIES:
            changes = list(remedy(problem))
            if changes and fits(changes[-1]):
                lines.append(f"It fits with {next(filter(fits, changes)).words}.")
            bar.update()
    lines = lines or combined(problem)
    return (*more_memory(problem, plan), *lines)


def exact_from(problem: Problem) -> float:
    """The rows from which a sample may decide what fits, also after the largest were made smaller."""
    return max(workload.size.rows(problem.blueprint.shared.geometry) for workload in problem.workloads) / 7


def fits(change: Change) -> bool:
    return solve(change.problem).fits


def combined(problem: Problem) -> list[str]:
    words = []
    for remedy in (automatic_settings, chunked_mlp, quantised, fewer_frames, lower_resolution):
        changes = list(remedy(problem))
        if changes:
            words.append(changes[-1].words)
            problem = changes[-1].problem
            if len(words) > 1 and solve(problem).fits:
                return [f"It fits with all of these: {'; '.join(words)}."]
    return []


def more_memory(problem: Problem, plan: Plan) -> list[str]:
    """Say how much memory the run needs as it is. Name the budget's key if the config sets that budget."""
    memory, lines = problem.memory, []
    with_any_host = solve(replace(problem, memory=replace(memory, host_budget_gib=plan.host_bytes / GIB + 1e-6)))
    if with_any_host.fits:
        gib = rounded_up(with_any_host.host_bytes)
        if memory.host_budget_gib is not None:
            return [f"It fits with memory.host_budget_gib: {gib:g}."]
        return [
            f"It fits with {gib:g} GiB of free host memory. Close other programs, or give WSL or the job more memory."
        ]
    device, host = rounded_up(plan.device_bytes), rounded_up(plan.host_bytes)
    larger = replace(memory, budget_gib=device, host_budget_gib=host or memory.host_budget_gib)
    if solve(replace(problem, memory=larger)).fits:
        place = f"memory.budget_gib: {device:g}" if memory.budget_gib else f"{device:g} GiB for tensors on the device"
        lines.append(f"It fits with {place} and {host:g} GiB on the host." if host else f"It fits with {place}.")
    return lines


def rounded_up(size: int) -> float:
    return math.ceil(100 * size / GIB) / 100


def automatic_settings(problem: Problem) -> Iterator[Change]:
    keys = ("keep", "offload_activations", "stream_blocks", "offload_optimizer") if problem.for_gpu else ("keep",)
    fixed = [f"memory.{key}" for key in keys if getattr(problem.memory, key) != "auto"]
    if fixed:
        automatic: dict[str, Any] = dict.fromkeys(keys, "auto")
        memory = replace(problem.memory, **automatic)
        checkpointing = "" if problem.blueprint.config.gradient_checkpointing else ", and gradient_checkpointing: true"
        yield Change(f"{' and '.join(fixed)} set to auto{checkpointing}", replace(problem, memory=memory))


def chunked_mlp(problem: Problem) -> Iterator[Change]:
    def chunked(workload: Workload) -> Workload:
        if workload.attn_config.mlp.type != "plain":
            return workload
        return replace(workload, attn_config=replace(workload.attn_config, mlp=ProcessorSpec.read("mlp", "chunked")))

    workloads = tuple(map(chunked, problem.workloads))
    if workloads != problem.workloads:
        yield Change("the trainers' attn_config.mlp: chunked", replace(problem, workloads=workloads))


def quantised(problem: Problem) -> Iterator[Change]:
    blueprint, storage = problem.blueprint, problem.blueprint.storage
    frozen = any(storage.is_movable(name) for name, _ in blueprint.transformer.named_parameters())
    if storage.codings or storage.quantize == "nf4" or problem.parallel.shard > 1 or not frozen:
        return
    schemes: tuple[Scheme, ...] = ("nf4",) if storage.quantize else ("int8", "nf4")
    for scheme in schemes:
        smaller = replace(blueprint, storage=replace(storage, quantize=scheme))
        changed = replace(
            problem, blueprint=smaller, tracer=RoughTracer(problem.tracer, smaller.stand_in, exact_from(problem))
        )
        yield Change(f"memory.quantize: {scheme}, which is lossy", changed)


def more_shards(problem: Problem) -> Iterator[Change]:
    """Suggest more shards for a run that is sharded already, or that trains the weights themselves."""
    blueprint, parallel, memory = problem.blueprint, problem.parallel, problem.memory
    wanted = parallel.shard > 1 or (blueprint.config.lora is None and blueprint.config.optimizer.name == "adamw")
    possible = not (blueprint.storage.codings or memory.quantize or memory.compile or memory.stream_blocks is True)
    if not (wanted and possible and blueprint.trains and problem.for_gpu):
        return
    for shard in SHARDS:
        if shard > parallel.shard and max(shard, parallel.sequence) % min(shard, parallel.sequence) == 0:
            changed = replace(problem, parallel=replace(parallel, shard=shard))
            yield Change(f"parallel.shard: {shard}, on that many GPUs", changed)


def sizes_of(problem: Problem) -> list[SampleSize]:
    return [size for workload in problem.workloads for size in (workload.size, workload.validation_size) if size]


def resized(problem: Problem, resize: Callable[[SampleSize], SampleSize]) -> Problem:
    workloads = []
    for workload in problem.workloads:
        validation_size = workload.validation_size and resize(workload.validation_size)
        workloads.append(replace(workload, size=resize(workload.size), validation_size=validation_size))
    return replace(problem, workloads=tuple(workloads))


def fewer_frames(problem: Problem) -> Iterator[Change]:
    geometry, longest = problem.blueprint.shared.geometry, max(size.shape[0] for size in sizes_of(problem))
    for frames in dict.fromkeys(geometry.longest_fit(round(longest * share)) for share in (0.6, 0.35)):
        if frames > geometry.latents_per_chunk:

            def shorten(size: SampleSize, most: int = frames) -> SampleSize:
                return replace(size, shape=(min(size.shape[0], most), *size.shape[1:]))

            yield Change(f"num_frames of {frames} at most, in validation too", resized(problem, shorten))


def lower_resolution(problem: Problem) -> Iterator[Change]:
    geometry = problem.blueprint.shared.geometry
    _, height, width = max(sizes_of(problem), key=lambda size: size.rows(geometry)).shape
    for scale in (0.75, 0.5):
        most = (geometry.snap(height * scale), geometry.snap(width * scale))
        if math.prod(most) < height * width:

            def shrink(size: SampleSize, most: tuple[int, int] = most) -> SampleSize:
                return replace(size, shape=(size.shape[0], *min(size.shape[1:], most, key=math.prod)))

            yield Change(f"a resolution of {list(most)} at most, in validation too", resized(problem, shrink))


REMEDIES: tuple[Remedy, ...] = (automatic_settings, chunked_mlp, quantised, more_shards, fewer_frames, lower_resolution)
