"""Seconds, memory and gradients of LoRA training on a GPU, with random weights of the released size.

The clip is 480x832x124 and the loss is the plain one. Each case has a process of its own. The default limit is for an
H100, by arithmetic: at about 10 s a step, four steps and a minute to start make 100 s for each of three budgets, the
baseline takes up to 95 s and the gradients 45 s. The lower budgets need up to 50 GiB of host memory.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

from benchmarks.gpu.runner import Case, run_cases
from benchmarks.gpu.sizes import RELEASED, SMALL, Size

BUDGETS_GIB = (73, 21, 14)  # for tensors, on cards of 80, 24 and 16 GB
TO_END = 10  # seconds kept back to stop the last case


def list_cases(size: Size, overrides: list[str]) -> list[Case]:
    """A further setting is one more `train` case, with its config keys as overrides."""
    measures = "benchmarks.gpu.measures"
    cases = [Case("gradients", f"{measures}:gradients", (size,))]
    for budget in BUDGETS_GIB:
        cases.append(Case(f"train-{budget}", f"{measures}:training", (size, budget, overrides)))
    cases.append(Case("stock", f"{measures}:stock_training", (size,)))
    # The stock model barely fits 80 GB. With one block's frozen weights in every block, a step takes as long.
    cases.append(Case("stock-shared-weights", f"{measures}:stock_training", (size, True), instead_of="stock"))
    return cases


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for the train cases: memory.quantize=fp8")
    parser.add_argument("--only", action="append", choices=[case.name for case in list_cases(SMALL, [])])
    parser.add_argument("--output", type=Path, default="gpu-results.jsonl", help="appended to; default: %(default)s")
    parser.add_argument("--minutes", type=float, default=9, help="the limit for all cases; default: %(default)s")
    parser.add_argument("--small", action="store_true", help="a tiny model and clip, which also run on the CPU")
    args = parser.parse_args()
    if not args.small:
        import torch

        from h3core.device import why_no_gpu

        if not torch.cuda.is_available():
            parser.error(f"there is no GPU. {why_no_gpu()} --small runs on the CPU.")
    cases = list_cases(SMALL if args.small else RELEASED, args.overrides)
    if args.only:
        cases = [case for case in cases if case.name in args.only or case.instead_of in args.only]
    results = run_cases(cases, args.output, deadline=started + 60 * args.minutes - TO_END)
    return 0 if all(result["status"] in ("done", "out of memory", "skipped") for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
