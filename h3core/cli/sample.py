"""h3core sample"""

from __future__ import annotations

import argparse

from h3core.errors import ConfigError
from h3core.trainers import sample


def run(args: argparse.Namespace) -> int:
    if args.config is None and not args.overrides:
        raise ConfigError("", "Give a run's folder, or --config.")
    source, *overrides = args.overrides if args.config is None else [args.config, *args.overrides]
    print(
        *sample(source, overrides, prompts=args.prompt, step=args.step, loras=args.lora, output_dir=args.output),
        sep="\n",
    )
    return 0
