"""h3core plan: show the settings, memory and time of a run, without weights."""

from __future__ import annotations

import argparse
import json
import logging
import math
from dataclasses import replace
from typing import Any

import torch

from h3core.device import GIB, describe_device
from h3core.engine.base_model import open_base
from h3core.engine.config import RunConfig, load_config
from h3core.engine.planning.budgets import Budgets, machine_budgets
from h3core.engine.planning.jobs import plan_from_config
from h3core.engine.planning.plan import Plan
from h3core.engine.planning.time.cards import card_named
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
    """Make the plan: for a GPU if a card or a budget is given, and otherwise as `train` would on this machine."""
    config, has_gpu = read_config(args), torch.cuda.is_available()
    if args.text_rows < 1:
        raise ConfigError("--text-rows", "must be at least 1.")
    card = card_named(args.gpu) if args.gpu else None
    is_elsewhere = card is not None or config.memory.budget_gib is not None
    for_gpu = is_elsewhere or args.config is None
    if for_gpu and not is_elsewhere and not has_gpu:
        raise ConfigError("--budget-gib", "this machine has no GPU to measure. Give --budget-gib or --gpu.")
    if for_gpu and config.mixed_precision == "auto":
        config.mixed_precision = "bf16"
    model = open_base(config, dimensions_only=True) if args.config else Released()
    blueprint = make_blueprint(config, model=model, speed=card.speed() if card else None)
    if not is_elsewhere:
        logger.info("Device: %s", describe_device(blueprint.device))
        blueprint = tuned(blueprint, "config")
    if not for_gpu:
        if not has_gpu:
            warn_without_gpu(blueprint)
            logger.info("There is no GPU here, so this plan is for the CPU. Give --budget-gib to plan for a GPU.")
        return blueprint, plan_from_config(blueprint, args.text_rows)
    budgets = machine_budgets(blueprint.device)
    if card:
        budgets = replace(budgets, device=Budgets.of_free(card.free_gib * GIB, 0).device)
    if args.config is None:
        budgets = replace(budgets, host=math.inf)
    return blueprint, plan_from_config(blueprint, args.text_rows, gpu=budgets)


def run(args: argparse.Namespace) -> int:
    blueprint, plan = make(args)
    use = disk_use(blueprint)
    if args.config is None:  # the usual job has no folder and no length
        use = replace(use, output_bytes=0)
        plan = replace(plan, time=plan.time and replace(plan.time, hours=None))
    warn_of_time(plan)
    if args.json:
        sizes = {"download_gib": use.downloads.total_bytes / GIB, "output_gib": use.output_bytes / GIB}
        print(json.dumps(plan.to_dict() | sizes))
    else:
        print(plan, use, sep="\n")
    return 0
