"""h3core plan"""

from __future__ import annotations

import argparse
import json
import logging
from typing import Any

import torch

from h3core.custom_modules.parallel.processes import start_accelerator
from h3core.engine.assembly import Assembly
from h3core.engine.config import load_config
from h3core.engine.planning.jobs import plan_run
from h3core.engine.planning.planner import Plan
from h3core.errors import ConfigError
from h3core.weights.pretrained import RELEASED, Released, dimensions_of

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


def make(args: argparse.Namespace) -> Plan:
    flags = {
        "memory.budget_gib": args.budget_gib,
        "memory.host_budget_gib": args.host_budget_gib,
        "memory.keep": args.keep,
    }
    source = args.config or USUAL_JOB
    for index in range(len(load_config(source, args.overrides).trainers)):
        flags |= {f"trainers.{index}.resolution": args.resolution, f"trainers.{index}.num_frames": args.frames}
    overrides = [*args.overrides, *(f"{key}={value}" for key, value in flags.items() if value is not None)]
    config = load_config(source, overrides)
    if args.text_rows < 1:
        raise ConfigError("--text-rows", "must be at least 1.")
    # With a budget the plan is for a GPU. Without one it is for this machine, as `train` would make it here.
    for_gpu = config.memory.budget_gib is not None or args.config is None
    if for_gpu and config.memory.budget_gib is None and not torch.cuda.is_available():
        raise ConfigError("--budget-gib", "is needed, since there is no GPU here to measure.")
    if not (for_gpu or torch.cuda.is_available()):
        logger.info("There is no GPU here, so this plan is for the CPU. Give --budget-gib to plan for a GPU.")
    if for_gpu and config.mixed_precision == "auto":
        config.mixed_precision = "bf16"
    model = dimensions_of(config.pretrained_model_name_or_path, config.partition) if args.config else Released()
    assembly = Assembly(config, start_accelerator(), model)
    return plan_run(assembly, args.text_rows, for_gpu=for_gpu, free_host=args.config is None)


def run(args: argparse.Namespace) -> int:
    plan = make(args)
    print(json.dumps(plan.to_dict()) if args.json else plan)
    return 0
