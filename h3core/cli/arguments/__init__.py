"""The command line's arguments. Nothing here imports torch, so `--help` is quick."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from h3core import __version__
from h3core.cli.arguments import data, results, runs, weights

COMMANDS = (  # in the order of the help
    runs.add_ui,
    *(data.add_prepare, runs.add_init, data.add_check, runs.add_plan, runs.add_train, runs.add_bundle),
    *(results.add_sample, results.add_evaluate, results.add_compare, results.add_export),
    *(weights.add_lora, weights.add_convert, data.add_preprocess, data.add_cache, weights.add_verify, runs.add_demo),
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="h3core", description="Fine-tune MiniMax H3.")
    parser.add_argument("--version", action="version", version=f"h3core {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in COMMANDS:
        add(commands)
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)  # overrides may stand on both sides of a flag
    if any(word.startswith("-") or not hasattr(args, "overrides") for word in rest):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.overrides = [*getattr(args, "overrides", []), *rest]
    if len(getattr(args, "config", None) or ()) == 1:
        (args.config,) = args.config
    return args
