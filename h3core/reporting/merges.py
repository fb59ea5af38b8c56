"""Keep, for each exported step, how much of its LoRAs survives ComfyUI's merge, and warn where that is little."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from h3core.files import read_json, write_json

MERGE_FILE = "merge.json"  # in a step's folder
MERGE_VERSION = 1
LEAST_SURVIVAL = 0.75


class Merge(NamedTuple):
    """What a merge does to one adapter at one step. All three numbers are shares."""

    adapter: str
    change: float  # of the weights
    bf16: float  # that survives in such a base
    int8: float


def write_merges(folder: Path, merges: list[Merge]) -> None:
    write_json(folder / MERGE_FILE, {"format_version": MERGE_VERSION, "merges": [m._asdict() for m in merges]})


def read_merges(saved: Mapping[int, Path]) -> dict[int, list[Merge]]:
    """Read the merges, by step, of the `saved` steps that were measured."""
    merges = {}
    for step, folder in sorted(saved.items()):
        record = read_json(folder / MERGE_FILE)
        try:
            stored = [Merge(**fields) for fields in record["merges"]]
            merges[step] = [Merge(str(adapter), *map(float, shares)) for adapter, *shares in stored]
        except (TypeError, KeyError, ValueError):  # absent or damaged
            continue
    return {step: own for step, own in merges.items() if own}


def merge_warnings(merges: Mapping[int, list[Merge]], best: int | None) -> list[str]:
    """Warn of small updates at the steps that a user would take: the best and the last."""
    steps = sorted({step for step in (best, max(merges, default=None)) if step is not None and step in merges})
    return [
        f"At step {step} the LoRA '{merge.adapter}' changes the weights by only {merge.change:.2%}. ComfyUI merges a "
        f"LoRA into rounded weights, where about {merge.bf16:.0%} of this one survives in bf16 and {merge.int8:.0%} in "
        "int8. Use a later step if there is one, train longer or raise the learning rate. On a bf16 base, ComfyUI's "
        "bypass loader avoids the loss."
        for step in steps
        for merge in merges[step]
        if min(merge.bf16, merge.int8) < LEAST_SURVIVAL
    ]
