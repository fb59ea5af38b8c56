"""h3core sample"""

from __future__ import annotations

import argparse

from h3core.engine.run import sample
from h3core.errors import ConfigError

FILE_KEYS = ("first_frame", "last_frame", "references", "edit", "source_prompt", "strength")


def run(args: argparse.Namespace) -> int:
    if args.config is None and not args.overrides:
        raise ConfigError("", "Give a run's folder, or --config.")
    source, *overrides = args.overrides if args.config is None else [args.config, *args.overrides]
    files = {key: value for key in FILE_KEYS if (value := getattr(args, key)) is not None}
    if files and not args.prompt:
        raise ConfigError("--prompt", "is needed beside keyframes, references or a clip to edit.")
    if "strength" in files and "edit" not in files:
        raise ConfigError("--strength", "has no effect without --edit.")
    if 0 in args.strengths:
        raise ConfigError("", "--lora-scale and --lora-alpha go after the --lora that they belong to.")
    loras = [{"path": path, **args.strengths.get(count, {})} for count, path in enumerate(args.lora, 1)]
    prompts = [{"prompt": prompt, **files} if files else prompt for prompt in args.prompt]
    print(
        *sample(
            source,
            overrides,
            prompts=prompts,
            step=args.step,
            loras=loras,
            lora_qkv=args.lora_qkv,
            output_dir=args.output,
        ),
        sep="\n",
    )
    return 0
