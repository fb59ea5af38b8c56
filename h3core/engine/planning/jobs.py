"""Plan a run by what is known of it so far: its config, its scanned files, or its encoded samples."""

from __future__ import annotations

import logging
from dataclasses import replace

from h3core.custom_modules.parallel.processes import ParallelConfig
from h3core.device import GIB, own_randomness
from h3core.engine.planning.advice import advise
from h3core.engine.planning.budgets import Budgets, machine_budgets
from h3core.engine.planning.costs.vaes import VaeCosts, vae_costs
from h3core.engine.planning.generation import planned_generations
from h3core.engine.planning.plan import Plan
from h3core.engine.planning.planner import Problem, solve
from h3core.engine.planning.sizes import Known
from h3core.engine.planning.time.cards import USUAL_CARD
from h3core.engine.planning.time.run import run_time
from h3core.engine.planning.tracer import Tracer
from h3core.engine.planning.workload import workloads_of
from h3core.engine.stages.blueprint import Blueprint
from h3core.engine.stages.data import EncodedData

logger = logging.getLogger(__name__)

USUAL_TEXT_ROWS = 256


def plan_from_config(
    blueprint: Blueprint, text_rows: int = USUAL_TEXT_ROWS, *, gpu: Budgets | None = None, advice: bool = True
) -> Plan:
    """Plan for the configured sizes, on this machine or on a `gpu` machine with those default budgets."""
    return plan_run(blueprint, "config", text_rows, gpu, advice)


def plan_from_samples(encoded: EncodedData) -> Plan:
    return plan_run(encoded.blueprint, "encoded")


def plan_run(
    blueprint: Blueprint,
    known: Known,
    text_rows: int = USUAL_TEXT_ROWS,
    gpu: Budgets | None = None,
    advice: bool = True,
) -> Plan:
    """Plan with what is `known`. A scan gives the clips' real sizes, and the fewest tokens that a caption can have."""
    return plan_problem(pose(blueprint, known, text_rows, gpu), known, advice)


def pose(
    blueprint: Blueprint,
    known: Known,
    text_rows: int,
    gpu: Budgets | None,
    tracer: Tracer | None = None,
    vae: VaeCosts | None = None,
) -> Problem:
    """Collect all that a plan depends on. A `tracer` and the `vae`'s costs may be those of an earlier plan."""
    memory, trains = blueprint.config.memory, blueprint.trains
    machine = gpu or machine_budgets(blueprint.device)
    if gpu is None and blueprint.device.type == "cuda" and (memory.budget_gib or 0) * GIB > machine.device:
        logger.info("memory.budget_gib is more than this GPU has free for tensors. Using %.1f.", machine.device / GIB)
        memory = replace(memory, budget_gib=None)
    trainers = [trainer for trainer in blueprint.trainers if trains or blueprint.plays(trainer)]
    workloads = [part for trainer in trainers for part in workloads_of(trainer, blueprint, known, text_rows)]
    speed = blueprint.speed
    needs_vae = speed or any(part.validation_size or part.needs.decodes for part in workloads)
    return Problem(
        blueprint=blueprint,
        tracer=tracer or Tracer(blueprint.stand_in, blueprint.shared),
        workloads=tuple(workloads),
        memory=memory,
        parallel=blueprint.config.parallel if trains else ParallelConfig(),
        machine=machine,
        for_gpu=gpu is not None or blueprint.device.type != "cpu",
        vae=(vae or vae_costs(blueprint.model, blueprint.dtype)) if needs_vae else None,
        rates=(speed or USUAL_CARD.speed()).usual,
    )


def plan_problem(problem: Problem, known: Known, advice: bool = True) -> Plan:
    blueprint, speed, trains = problem.blueprint, problem.blueprint.speed, problem.blueprint.trains
    with own_randomness(blueprint.device):
        plan = solve(problem)
        if not plan.fits:
            return replace(plan, advice=advise(problem, plan)) if advice else plan
        if trains:
            plan = replace(plan, generations=planned_generations(blueprint))
        if speed and trains:
            return replace(plan, time=run_time(problem, plan, speed, encoded=known == "encoded"))
        return plan
