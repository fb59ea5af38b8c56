"""h3core export: write the result of an earlier step of a run."""

from __future__ import annotations

import argparse

from h3core.engine.results import export


def run(args: argparse.Namespace) -> int:
    folder = export(args.run, args.step, output_dir=args.output, partition=args.partition)
    print(f"The best step is in {folder}." if args.step == "best" else f"Step {args.step} is in {folder}.")
    return 0
