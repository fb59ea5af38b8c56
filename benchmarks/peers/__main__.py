"""Measure a LoRA's training step in stock diffusers, in h3core, and in SimpleTuner and DiffSynth-Studio if installed.

A step is each trainer's own noising, forward pass, loss and backward pass, without the optimizer. All get the same
weights, LoRA, sample, noise and noise level. On the CPU the time is one thread's process time. The exit status is 1 if
a step that should give stock's loss and gradients does not.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator

from benchmarks.peers import report
from benchmarks.peers.entries import BASELINE, ENTRIES
from benchmarks.peers.inputs import Inputs
from benchmarks.peers.race import race
from benchmarks.step import JOBS, add_timing_options


def installed(names: Iterable[str]) -> Iterator[str]:
    """Leave out the peers that are missing. Say how to install them, and which versions the others have."""
    for name in names:
        title, peer = ENTRIES[name].title, ENTRIES[name].peer
        if peer is None:
            yield name
        elif (version := peer.installed_version()) is None:
            print(f"{title} is not installed, and is left out. {peer.how_to_install()}")
        else:
            known = f" This benchmark was written for {peer.known_version}. {peer.how_to_install()}"
            print(f"{title} has version {version}.{'' if version == peer.known_version else known}")
            yield name


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add_timing_options(parser)
    parser.add_argument("--only", nargs="+", choices=list(ENTRIES), help="measure only these, and stock diffusers")
    args = parser.parse_args()
    job = JOBS[args.device]
    names = list(installed(name for name in ENTRIES if name in (BASELINE, *(args.only or ENTRIES))))
    print(f"{Inputs(job).rows:,} rows, rank {job.rank}, {job.dtype} on {job.device}, {args.rounds} rounds", flush=True)
    try:
        results = race(names, job, args.rounds)
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. A peer imports it. Install it beside that peer, also with `--no-deps`.")
    gigaflops = results[BASELINE].counts.flops / 1e9
    print(f"Stock diffusers takes {gigaflops:,.0f} GFLOP. Seconds and speeds are the median and the range.")
    print("", *report.table(results), "", *report.against_peers(results), sep="\n")
    if problems := list(report.mismatches(results, job.dtype)):
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
