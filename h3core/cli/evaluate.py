"""h3core evaluate: sample a run's results, and write their health metrics as JSON."""

from __future__ import annotations

import argparse

from h3core.cli.sample import arguments_of
from h3core.engine.sample import evaluate
from h3core.reporting.console import is_first_process


def run(args: argparse.Namespace) -> int:
    source, overrides, options = arguments_of(args)
    path = evaluate(source, overrides, **options)
    if is_first_process():
        print(path.read_text(encoding="utf-8").rstrip() if args.json else path)
    return 0
