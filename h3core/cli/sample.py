"""h3core sample: generate clips from a run's result. `h3core evaluate` takes the same arguments."""

from __future__ import annotations

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from h3core.data.scan.prompt_file import read_prompt_file
from h3core.engine.sample import sample
from h3core.errors import ConfigError
from h3core.trainers.trainer_config import SCHEDULE_KEYS

FILE_KEYS: tuple[str, ...] = ("first_frame", "last_frame", "references", "edit", "source_prompt", "strength")
FILE_KEYS += ("guides", "extend", "extend_frames", "inpaint", "mask", "audio", "video")
PROMPT_FILE = re.compile(r"\S+\.(txt|ya?ml|jsonl?)", re.IGNORECASE)


def run(args: argparse.Namespace) -> int:
    source, overrides, options = arguments_of(args)
    print(*sample(source, overrides, partition=args.partition, **options), sep="\n")
    return 0


def arguments_of(args: argparse.Namespace) -> tuple[Any, list[str], dict[str, Any]]:
    """Turn the command line into the run, its overrides, and the options that `sample` and `evaluate` share."""
    if args.config is None and not args.overrides:
        raise ConfigError("", "Give a run's folder, or --config.")
    source, *overrides = args.overrides if args.config is None else [args.config, *args.overrides]
    own = args.strengths.get(0, {})
    if "alpha" in own:
        raise ConfigError("--lora-alpha", "must come after the --lora that it belongs to.")
    options = {
        "prompts": prompts_of(args),
        "step": args.step,
        "loras": [added_lora(path, args.strengths.get(count, {})) for count, path in enumerate(args.lora, 1)],
        "lora_qkv": args.lora_qkv,
        "output_dir": args.output,
        "lora_scales": own.get("scale", ()),
    }
    return source, [*flags_as_overrides(args, overrides), *overrides], options


def prompts_of(args: argparse.Namespace) -> list[Any]:
    files = {key: value for key in FILE_KEYS if (value := getattr(args, key)) is not None}
    for prompt in args.prompt:
        if PROMPT_FILE.fullmatch(prompt) or (PROMPT_FILE.search(prompt) and os.path.isfile(prompt)):
            raise ConfigError(
                "--prompt", f"takes the text of a prompt. To read prompts from a file, use --prompts {prompt}"
            )
    prompts = [*args.prompt, *(prompt for path in args.prompts for prompt in read_prompt_file(Path(path)))]
    if files and not prompts:
        raise ConfigError("--prompt", "is required when you give a file, such as a keyframe, a guide or a clip.")
    if "strength" in files and "edit" not in files:
        raise ConfigError("--strength", "has no effect without --edit.")
    if files and not all(isinstance(prompt, str) for prompt in prompts):
        raise ConfigError("--prompts", "has prompts with files of their own, so put the other files there too.")
    return [{"prompt": prompt, **files} for prompt in prompts] if files else prompts


def flags_as_overrides(args: argparse.Namespace, overrides: list[str]) -> list[str]:
    """Turn the flags that choose the seeds and the steps into overrides of every trainer's validation keys."""
    keys = {key: value for key in (*SCHEDULE_KEYS, "seeds") if (value := getattr(args, key)) is not None}
    for flag, value, least in (("--passes", args.passes, 1), ("--inference-steps", args.inference_steps, 2)):
        if value is not None and value < least:
            raise ConfigError(flag, f"must be at least {least}, got {value}.")
    # Each of the three flags replaces both of the run's keys.
    if passes := args.passes or len(args.levels or ()) or (args.inference_steps or 1) - 1:
        keys |= {"num_inference_steps": passes + 1, "levels": args.levels}
    for key in (override.partition("=")[0] for override in overrides):
        if re.search(rf"\bvalidation[._]({'|'.join(keys)})$", key):
            raise ConfigError(key, "is also set by a flag. Remove one of the two.")
    return [f"trainers.*.validation_{key}={json.dumps(value)}" for key, value in keys.items()]


def added_lora(path: str, strengths: dict[str, Any]) -> dict[str, Any]:
    lora = {"path": path, **strengths}
    if "scale" in lora:
        if len(lora["scale"]) > 1:
            raise ConfigError("--lora-scale", "takes one number after a --lora. Put a list before the first --lora.")
        (lora["scale"],) = lora["scale"]
    return lora
