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
FASTER_BUDGET_GIB = 21
TO_END = 10  # seconds kept back to stop the last case


def faster_settings(size: Size) -> dict[str, list[str]]:
    """Config keys as overrides. Each setting adds to the one before."""
    first, last, late = (round(block * size.num_layers / 50) for block in (2, 47, 20))
    routing = f"{{type: random, share: 0.5, blocks: [{first}, {last - 1}]}}"
    tuned = ["trainers.0.attn_config.attention={backend: auto}"]
    routed = [*tuned, f"trainers.0.attn_config.routing={routing}"]
    late_blocks = [*routed, f"lora.blocks=[{late}, {size.num_layers - 1}]"]
    int8 = [*late_blocks, "memory.quantize=int8_convrot", "memory.int8_products=all"]
    return {
        "tuned": tuned,
        "routed": routed,
        "late": late_blocks,
        "int8": int8,
        "compiled": [*int8, "memory.compile=true"],
    }


def list_cases(size: Size, overrides: list[str], faster: bool = False) -> list[Case]:
    """The exact settings under each budget, with the baseline; or else the `faster` ones under the middle budget."""
    measures = "benchmarks.gpu.measures"
    if faster:
        cases = [Case("tuning", f"{measures}:tuning", (size,))]
        for name, settings in faster_settings(size).items():
            cases.append(Case(name, f"{measures}:training", (size, FASTER_BUDGET_GIB, [*settings, *overrides])))
        return cases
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
    parser.add_argument("--faster", action="store_true", help="instead: tuning, routing, late blocks, int8, compiling")
    names = [case.name for faster in (False, True) for case in list_cases(SMALL, [], faster)]
    parser.add_argument("--only", action="append", choices=names)
    parser.add_argument("--output", type=Path, default="gpu-results.jsonl", help="appended to; default: %(default)s")
    parser.add_argument("--minutes", type=float, default=9, help="the limit for all cases; default: %(default)s")
    parser.add_argument("--small", action="store_true", help="a tiny model and clip, which also run on the CPU")
    args = parser.parse_args()
    if not args.small:
        import torch

        from h3core.device import why_no_gpu

        if not torch.cuda.is_available():
            parser.error(f"there is no GPU. {why_no_gpu()} --small runs on the CPU.")
    size = SMALL if args.small else RELEASED
    cases = list_cases(size, args.overrides, args.faster)
    if args.only:
        cases = [*list_cases(size, args.overrides), *list_cases(size, args.overrides, faster=True)]
        cases = [case for case in cases if case.name in args.only or case.instead_of in args.only]
    results = run_cases(cases, args.output, deadline=started + 60 * args.minutes - TO_END)
    return 0 if all(result["status"] in ("done", "out of memory", "skipped") for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
