"""From a run's workloads and budgets to its plan."""

from __future__ import annotations

from dataclasses import dataclass, replace

from h3core.custom_modules.parallel.processes import ParallelConfig
from h3core.custom_modules.parallel.sequence import SequenceGroup
from h3core.device import GIB
from h3core.engine.optim.host_state import BUCKET_BYTES
from h3core.engine.planning import demand
from h3core.engine.planning.budgets import Budgets
from h3core.engine.planning.config import MemoryConfig
from h3core.engine.planning.costs import vaes
from h3core.engine.planning.plan import Plan
from h3core.engine.planning.search import Demand, Search, StepDemand
from h3core.engine.planning.time.cards import Rates
from h3core.engine.planning.tracer import Tracer
from h3core.engine.planning.workload import Workload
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
    vae: vaes.VaeCosts | None  # where validation or the time needs them
    rates: Rates


def solve(problem: Problem) -> Plan:
    """Find the fastest plan that fits, or else the nearest. Unknown needs get room for more passes, if possible."""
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
        may_hold = workload.declared and not workload.needs.decodes
        steps.append(StepDemand(traced.costs, workload.calls, workload.turns, may_hold))
        between_steps = max(between_steps, traced.sampling_peak)
        if workload.needs.decodes and problem.vae:
            between_steps = max(between_steps, vaes.decoding_bytes(problem.vae, workload.size))
        if workload.validation_size and problem.vae:
            between_steps = max(between_steps, vaes.decoding_bytes(problem.vae, workload.validation_size))
        if not traced.as_configured and memory.keep == "auto":
            memory = replace(memory, keep="inputs")
    extra_gib = {workload.name: workload.needs.extra_gib for workload in problem.workloads}
    resident = demand.resident_bytes(blueprint, parallel.shard)
    movable = demand.movable_bytes(blueprint.stand_in, blueprint.storage)
    needs = Demand(steps, resident.size + round(sum(extra_gib.values()) * GIB), movable, between_steps)

    def plan_of(needs: Demand) -> Plan:
        budgets = problem.machine.under(memory)
        return Plan(
            workloads=problem.workloads,
            choice=Search(needs, memory, budgets, problem.rates).choose(),
            geometry=blueprint.shared.geometry,
            storage=blueprint.storage,
            demand=needs,
            budgets=budgets,
            config=memory,
            int8_products=blueprint.int8_products(blueprint.stand_in),
            shards=parallel.shard,
            sequence=parallel.sequence,
        )

    if memory.offload_optimizer is True:
        return plan_of(with_state_on_host(needs, resident.optimizer_state))
    plan = plan_of(needs)
    if plan.fits or memory.offload_optimizer is False or not problem.for_gpu:
        return plan
    offloaded = plan_of(with_state_on_host(needs, resident.optimizer_state))
    return offloaded if offloaded.fits or plan.device_bytes > plan.budgets.device else plan


def with_state_on_host(needs: Demand, state: int) -> Demand:
    """Move the optimizer's state to the host. It visits the device a bucket at a time, after the backward pass."""
    between_steps = max(needs.between_steps, min(state, 2 * BUCKET_BYTES))  # a bucket may overshoot by one weight
    return replace(needs, resident=needs.resident - state, on_host=state, between_steps=between_steps)
