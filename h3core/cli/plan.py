"""h3core plan: show the settings, memory and time of a run, without weights."""

from __future__ import annotations

import argparse
import gc
import json
import logging
import math
import shlex
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from h3core.device import GIB, describe_device
from h3core.engine.base_model import open_base
from h3core.engine.config import RunConfig, load_config
from h3core.engine.planning.budgets import Budgets, machine_budgets
from h3core.engine.planning.jobs import USUAL_TEXT_ROWS
from h3core.engine.planning.plan import Plan
from h3core.engine.planning.saving.savings import Planned, Saving
from h3core.engine.planning.saving.shortcuts import overrides_of
from h3core.engine.planning.time.cards import Card, card_named
from h3core.engine.preflight import disk_use, warn_of_time, warn_without_gpu
from h3core.engine.stages.blueprint import Blueprint, make_blueprint
from h3core.engine.stages.tuning import tuned
from h3core.errors import ConfigError
from h3core.weights.pretrained import RELEASED, Released

logger = logging.getLogger(__name__)

# The job without a config: a rank-32 LoRA with the plain flow loss.
USUAL_JOB: dict[str, Any] = {
    "pretrained_model_name_or_path": RELEASED,
    "output_dir": "unused",
    "trainers": [
        {
            "trainer_name": "audio_video",
            "dataset_name": "unused",
            "attn_config": {"mlp": "chunked"},
            "guidance_loss_scale": 1,
        }
    ],
}


class Machine(NamedTuple):
    """Another machine, as `--gpu` and `--ram-gb` describe it."""

    card: Card
    ram_gb: float

    @classmethod
    def of(cls, args: argparse.Namespace) -> Machine | None:
        if args.ram_gb is not None and not args.gpu:
            raise ConfigError("--ram-gb", "describes another machine, together with --gpu. Give that too.")
        if args.ram_gb is not None and not 0 < args.ram_gb < math.inf:
            raise ConfigError("--ram-gb", f"must be above 0, got {args.ram_gb:g}.")
        card = card_named(args.gpu) if args.gpu else None
        return cls(card, args.ram_gb or card.usual_ram_gb) if card else None

    def __str__(self) -> str:
        return f"a machine with one {self.card.name} and {self.ram_gb:g} GB of RAM"


def read_config(args: argparse.Namespace) -> RunConfig:
    """Load the config, or else the usual job, and apply the flags as overrides."""
    flags = {
        "memory.budget_gib": args.budget_gib,
        "memory.host_budget_gib": args.host_budget_gib,
        "memory.keep": args.keep,
    }
    source = args.config or USUAL_JOB
    for index in range(len(load_config(source, args.overrides).trainers)):
        flags |= {f"trainers.{index}.resolution": args.resolution, f"trainers.{index}.num_frames": args.frames}
    overrides = [*args.overrides, *(f"{key}={value}" for key, value in flags.items() if value is not None)]
    return load_config(source, overrides)


def make(args: argparse.Namespace) -> tuple[Blueprint, Plan]:
    planned = plan_arguments(args)
    return planned.problem.blueprint, planned.plan


def plan_arguments(args: argparse.Namespace) -> Planned:
    if args.text_rows < 1:
        raise ConfigError("--text-rows", "must be at least 1.")
    return plan_config(read_config(args), Machine.of(args), args.text_rows, is_usual_job=args.config is None)


def plan_config(
    config: RunConfig, machine: Machine | None, text_rows: int = USUAL_TEXT_ROWS, is_usual_job: bool = False
) -> Planned:
    """Make the plan: for a GPU if a machine or a budget is given, and otherwise as `train` would on this one."""
    has_gpu = torch.cuda.is_available()
    is_elsewhere = machine is not None or config.memory.budget_gib is not None
    for_gpu = is_elsewhere or is_usual_job
    if for_gpu and not is_elsewhere and not has_gpu:
        raise ConfigError("--budget-gib", "this machine has no GPU to measure. Give --budget-gib or --gpu.")
    if for_gpu and config.mixed_precision == "auto":
        config.mixed_precision = "bf16"
    model = Released() if is_usual_job else open_base(config, dimensions_only=True)
    blueprint = make_blueprint(config, model=model, speed=machine.card.speed() if machine else None)
    if not is_elsewhere:
        logger.info("Device: %s", describe_device(blueprint.device))
        blueprint = tuned(blueprint, "config")
    if not for_gpu:
        if not has_gpu:
            warn_without_gpu(blueprint)
            logger.info("There is no GPU here, so this plan is for the CPU. Give --budget-gib to plan for a GPU.")
        return Planned.of(blueprint, None, text_rows)
    if machine:
        return Planned.of(blueprint, Budgets.of_machine(machine.card, machine.ram_gb), text_rows)
    budgets = machine_budgets(blueprint.device)
    return Planned.of(blueprint, replace(budgets, host=math.inf) if is_usual_job else budgets, text_rows)


def describe_savings(savings: list[Saving]) -> list[str]:
    lines = ["These changes would save the most, each by itself. `h3core init --hours` combines them:"]
    for shortcut, changes, hours in savings:
        lines.append(f"  about {hours:.2g} hours: {shortcut.name}. {shortcut.risk}")
        lines.append(f"    {shlex.join(overrides_of(changes))}")
    return lines if savings else []


def run(args: argparse.Namespace) -> int:
    gc.freeze()  # or the collector would walk through all that was imported, again and again
    planned, machine = plan_arguments(args), Machine.of(args)
    plan, use, savings = planned.plan, disk_use(planned.problem.blueprint), []
    if args.config is None:  # the usual job has no folder and no length
        use = replace(use, output_bytes=0)
        plan = replace(plan, time=plan.time and replace(plan.time, hours=None))
    elif plan.time:
        savings = planned.best_savings()
    warn_of_time(plan)
    if args.json:
        more: dict[str, Any] = {"download_gib": use.downloads.total_bytes / GIB, "output_gib": use.output_bytes / GIB}
        more["ram_gb"] = machine and machine.ram_gb
        more["savings"] = [
            {"name": shortcut.name, "hours": hours, "overrides": overrides_of(changes), "risk": shortcut.risk}
            for shortcut, changes, hours in savings
        ]
        print(json.dumps(plan.to_dict() | more))
    else:
        assumed = [f"For {machine}. To change that, give --ram-gb."] if machine else []
        print(*assumed, plan, *describe_savings(savings), use, sep="\n")
    return 0
