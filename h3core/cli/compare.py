"""h3core compare: write one page that compares runs."""

from __future__ import annotations

import argparse

from h3core.engine.compare import compare


def run(args: argparse.Namespace) -> int:
    print(f"Wrote {compare(args.runs, args.output)}.")
    return 0
