"""What a run's validations have measured, and the steps from which a metric was measured on other samples."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from h3core.evaluation.damage import HEALTH_METRICS, LOSS_RATIO
from h3core.files import read_json, write_json
from h3core.reporting.metrics import MetricsFile

PROBES_FILE = "measured_on.json"  # beside the validations' metrics
PROBES_VERSION = 1
# The metrics whose values depend on the samples, by how their names start. The others are shares of the base's.
CHANGES = {
    "held_out": "the held-out samples",
    "training_data": "the measured training samples",
    "likeness": "the samples that likeness compares",
}

Metrics = dict[str, dict[str, float]]  # by trainer, and then by name
Probes = dict[str, str]  # for each kind in CHANGES that is measured, a digest of all that it is measured on


class History(NamedTuple):
    steps: dict[int, Metrics]
    probes: dict[int, Probes]  # by the step from which they were used

    def changes(self, kind: str) -> list[int]:
        """List the steps from which the metrics of this kind cannot be compared with the earlier ones."""
        starts = sorted(self.probes)
        pairs = itertools.pairwise(starts)
        return [now for before, now in pairs if self.probes[before].get(kind) != self.probes[now].get(kind)]


def read_history(validation: Path) -> History:
    return History(by_step(MetricsFile(validation / "metrics.jsonl").read()), read_probes(validation))


def by_step(lines: Sequence[Mapping[str, float | None]]) -> dict[int, Metrics]:
    """Group the lines of `validation/metrics.jsonl` by step and trainer. Each name there is `<trainer>/<metric>`.

    A null was not finite. Only a trainer's own metric that never had a value is left out.
    """
    steps: dict[int, Metrics] = {}
    with_values = {key for line in lines for key, value in line.items() if value is not None}
    for line in lines:
        trainers = steps.setdefault(int(line["step"] or 0), {})
        for key, value in line.items():
            trainer, _, name = key.rpartition("/")
            if trainer and (key in with_values or name.startswith(HEALTH_METRICS)):
                trainers.setdefault(trainer, {})[name] = math.nan if value is None else value
    for trainers in steps.values():
        for trainer, metrics in trainers.items():
            add_loss_ratio(metrics, steps.get(0, {}).get(trainer, {}))
    return steps


def add_loss_ratio(metrics: dict[str, float], first: Mapping[str, float]) -> None:
    """Work the ratio out from step 0, for a run of an earlier version. Its sound may be measured without training."""
    for name in (f"{kind}_{stream}_loss" for stream in ("video", "audio") for kind in CHANGES):
        if name in metrics and first.get(name, 0) > 0:
            metrics.setdefault(LOSS_RATIO, metrics[name] / first[name])


def read_probes(validation: Path) -> dict[int, Probes]:
    path = validation / PROBES_FILE
    try:
        return {int(step): dict(probes) for step, probes in read_json(path)["from_step"].items()}
    except (OSError, TypeError, KeyError, ValueError, AttributeError):  # absent or damaged
        return {}


def record_probes(validation: Path, step: int, probes: Probes, earlier: Probes) -> None:
    """Record what the validations from `step` on measure. `earlier` stands in where nothing was recorded before."""
    kept = {start: own for start, own in read_probes(validation).items() if start < step}
    if step and not kept:
        kept = {0: earlier}
    if not kept or (probes and kept[max(kept)] != probes):  # measuring nothing changes nothing
        kept[step] = probes
    write_json(validation / PROBES_FILE, {"format_version": PROBES_VERSION, "from_step": kept})
