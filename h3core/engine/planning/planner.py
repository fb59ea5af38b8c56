"""From a run's workloads and budgets to its plan."""

from __future__ import annotations

from dataclasses import dataclass, replace

from h3core.custom_modules.parallel.processes import ParallelConfig
from h3core.custom_modules.parallel.sequence import SequenceGroup
from h3core.device import GIB
from h3core.engine.planning import demand
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.config import MemoryConfig
from h3core.engine.planning.plan import Plan
from h3core.engine.planning.search import Demand, StepDemand, choose_within
from h3core.engine.planning.workload import Tracer, Workload
from h3core.engine.stages.blueprint import Blueprint

CAUTIOUS_PASSES = 3  # with gradient, for a trainer that has not declared its needs


@dataclass(frozen=True, kw_only=True)
class Problem:
    """All that a plan depends on. The advice tries changed copies of it."""

    blueprint: Blueprint
    tracer: Tracer
    workloads: tuple[Workload, ...]
    memory: MemoryConfig
    parallel: ParallelConfig
    machine: Budgets  # where the config sets none
    for_gpu: bool
    vae_bytes: int


def solve(problem: Problem) -> Plan:
    """The fastest plan that fits, or else the nearest. Unknown needs get room for more passes, if there is any."""
    unknown = [workload.name for workload in problem.workloads if not workload.declared]
    if not unknown:
        return plan_for(problem)
    if problem.memory.keep == "auto":
        problem = replace(problem, memory=replace(problem.memory, keep="inputs"))
    plan = plan_for(replace(problem, workloads=tuple(map(cautious, problem.workloads))))
    if not plan.fits:
        plan = plan_for(problem)
    notes = [
        f"Trainer '{name}' declares no step_needs, so this plan is a cautious guess and the peak may be higher."
        for name in unknown
    ]
    return replace(plan, notes=(*plan.notes, *notes))


def cautious(workload: Workload) -> Workload:
    if workload.declared:
        return workload
    passes = max(workload.needs.gradient_passes, CAUTIOUS_PASSES)
    return replace(workload, needs=replace(workload.needs, gradient_passes=passes))


def plan_for(problem: Problem) -> Plan:
    blueprint, memory, parallel = problem.blueprint, problem.memory, problem.parallel
    if not problem.for_gpu:  # the host is the device, so moving anything gains nothing
        offloads, streams = memory.offload_activations is True, memory.stream_blocks is True
        memory = replace(memory, offload_activations=offloads, stream_blocks=streams)
    if parallel.shard > 1:
        memory = replace(memory, stream_blocks=False)
    blueprint.stand_in.sequence_group = SequenceGroup(parallel.sequence) if parallel.sequence > 1 else None

    steps, between_steps = [], 0
    for workload in problem.workloads:
        traced = problem.tracer.trace(workload)
        steps.append(StepDemand(traced.costs, workload.calls))
        between_steps = max(between_steps, traced.sampling_peak)
        if workload.decoded_pixels:
            between_steps = max(between_steps, problem.vae_bytes + demand.decoding_bytes(workload.decoded_pixels))
        if not traced.as_configured and memory.keep == "auto":
            memory = replace(memory, keep="inputs")
    declared = round(sum(workload.needs.extra_gib for workload in problem.workloads) * GIB)
    resident = demand.resident_bytes(blueprint, parallel.shard) + declared
    needs = Demand(steps, resident, demand.movable_bytes(blueprint.stand_in, blueprint.storage), between_steps)

    budgets = problem.machine.under(memory)
    return Plan(
        blocks=choose_within(needs, memory, budgets),
        storage=blueprint.storage,
        demand=needs,
        rows=max(workload.size.rows(blueprint.shared.geometry) for workload in problem.workloads),
        budgets=budgets,
        config=memory,
        shards=parallel.shard,
        sequence=parallel.sequence,
    )
