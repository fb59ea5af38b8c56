"""h3core sample: generate clips from a run's result."""

from __future__ import annotations

import argparse
import json
from typing import Any

from h3core.engine.run import sample
from h3core.errors import ConfigError
from h3core.trainers.trainer_config import SCHEDULE_KEYS

FILE_KEYS: tuple[str, ...] = ("first_frame", "last_frame", "references", "edit", "source_prompt", "strength")
FILE_KEYS += ("guides", "extend", "extend_frames", "inpaint", "mask", "audio", "video")


def run(args: argparse.Namespace) -> int:
    if args.config is None and not args.overrides:
        raise ConfigError("", "Give a run's folder, or --config.")
    source, *overrides = args.overrides if args.config is None else [args.config, *args.overrides]
    files = {key: value for key in FILE_KEYS if (value := getattr(args, key)) is not None}
    if files and not args.prompt:
        raise ConfigError("--prompt", "is required when you give a file, such as a keyframe, a guide or a clip.")
    if "strength" in files and "edit" not in files:
        raise ConfigError("--strength", "has no effect without --edit.")
    own = args.strengths.get(0, {})
    if "alpha" in own:
        raise ConfigError("--lora-alpha", "must come after the --lora that it belongs to.")
    loras = [added_lora(path, args.strengths.get(count, {})) for count, path in enumerate(args.lora, 1)]
    prompts = [{"prompt": prompt, **files} if files else prompt for prompt in args.prompt]
    print(
        *sample(
            source,
            [*schedule_overrides(args), *overrides],
            prompts=prompts,
            step=args.step,
            loras=loras,
            lora_qkv=args.lora_qkv,
            output_dir=args.output,
            lora_scales=own.get("scale", ()),
        ),
        sep="\n",
    )
    return 0


def schedule_overrides(args: argparse.Namespace) -> list[str]:
    """Turn the flags that choose the steps into overrides of every trainer's validation keys."""
    keys = {key: value for key in SCHEDULE_KEYS if (value := getattr(args, key)) is not None}
    if args.passes is not None and args.passes < 1:
        raise ConfigError("--passes", f"must be at least 1, got {args.passes}.")
    if passes := args.passes or len(args.levels or ()):  # either flag replaces both of the run's keys
        keys |= {"num_inference_steps": passes + 1, "levels": args.levels}
    return [f"trainers.*.validation_{key}={json.dumps(value)}" for key, value in keys.items()]


def added_lora(path: str, strengths: dict[str, Any]) -> dict[str, Any]:
    lora = {"path": path, **strengths}
    if "scale" in lora:
        if len(lora["scale"]) > 1:
            raise ConfigError("--lora-scale", "takes one number after a --lora. Put a list before the first --lora.")
        (lora["scale"],) = lora["scale"]
    return lora
