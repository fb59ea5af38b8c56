"""Put the results beside the baseline's, and find those that should equal it and do not."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping

import torch

from benchmarks.peers.entries import BASELINE, ENTRIES
from benchmarks.peers.lora import gradient_distance
from benchmarks.peers.measuring import Counts
from benchmarks.peers.race import Result
from benchmarks.step import speed_against

MIB = 2**20
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.1}  # of a relative distance


def distances(found: Counts, expected: Counts) -> tuple[float, float]:
    """Return the relative distance of the loss, and that of the LoRA matrix whose gradient is furthest off."""
    return abs(found.loss / expected.loss - 1), gradient_distance(found.gradients, expected.gradients)


def table(results: Mapping[str, Result]) -> Iterator[str]:
    stock = results[BASELINE]
    yield "| | Seconds | Speed | FLOPs | Activations, MiB | Loss's distance | Gradients' distance |"
    yield "|---" * 7 + "|"
    for name, (counts, seconds) in results.items():
        cells = [
            ENTRIES[name].title,
            f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})",
            speed_against(stock.seconds, seconds),
            f"{counts.flops / stock.counts.flops:.3f}",
            f"{counts.peak_bytes / MIB:.1f}",
            *(f"{distance:.1g}" for distance in distances(counts, stock.counts)),
        ]
        yield f"| {' | '.join(cells)} |"


def against_peers(results: Mapping[str, Result]) -> Iterator[str]:
    """Compare each of our exact steps with each peer's."""
    peers = [name for name in results if ENTRIES[name].peer]
    exact = [name for name in results if ENTRIES[name].is_exact and name not in (BASELINE, *peers)]
    for peer in peers:
        for name in exact:
            speed = speed_against(results[peer].seconds, results[name].seconds)
            memory = results[name].counts.peak_bytes / results[peer].counts.peak_bytes
            yield f"{ENTRIES[name].title} against {ENTRIES[peer].title}: speed {speed}, activations {memory:.2f}"


def mismatches(results: Mapping[str, Result], dtype: torch.dtype) -> Iterator[str]:
    """Describe each step that should give the baseline's loss and gradients, and does not."""
    expected, tolerance = results[BASELINE].counts, TOLERANCES[dtype]
    for name, (counts, _) in results.items():
        if not ENTRIES[name].is_exact:
            continue
        if counts.gradients.keys() != expected.gradients.keys():
            yield f"{ENTRIES[name].title} does not train the same layers as stock diffusers."
            continue
        for what, distance in zip(("loss", "gradient"), distances(counts, expected), strict=True):
            if not distance <= tolerance:  # NaN fails too
                yield f"{ENTRIES[name].title}: the {what} is {distance:.1g} from stock's, and {tolerance:g} is allowed."
