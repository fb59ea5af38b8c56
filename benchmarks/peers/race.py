"""Let the trainers take their steps in turn, each in a process of its own."""

from __future__ import annotations

import multiprocessing
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.measuring import Counts, prepare, start_process, time_step
from benchmarks.step import Job


class Result(NamedTuple):
    counts: Counts
    seconds: list[float]  # of each round


def own_process() -> Executor:
    """Start a process for one trainer. What a peer changes in torch or diffusers then affects no other trainer."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_process)


def race(names: Sequence[str], job: Job, rounds: int) -> dict[str, Result]:
    """Measure these entries. Only one runs at a time, and every other round has them in reverse order."""
    if job.device.type == "cuda" and len(names) > 1:  # a card has room for one model, and no other load to even out
        return {name: race([name], job, rounds)[name] for name in names}
    with ExitStack() as stack:
        workers, results = {}, {}
        for name in names:
            print(f"Setting up {name}", file=sys.stderr)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            workers[name] = stack.enter_context(own_process())
            results[name] = Result(workers[name].submit(prepare, name, job, folder).result(), [])
        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", file=sys.stderr)
            for name in reversed(names) if number % 2 else names:
                results[name].seconds.append(workers[name].submit(time_step, name).result())
    return results
