"""Turn a run's metrics into curves, and say what each means."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from h3core.evaluation.history import History
from h3core.reporting.charts import Curve
from h3core.reporting.metrics import MetricsFile

BANDS = ("_low", "_mid", "_high")
MEANINGS = {  # by how a metric's name starts, in the order of the charts
    "likeness": "How much the samples of the concept look like the training data.",
    "prompt_leak": "How far prompts without the concept have moved from the base model. It should stay near 0.",
    "guidance_gap": "How strongly the prompt changes the picture. The base model has 1.",
    "audio_guidance_gap": "How strongly the prompt changes the sound. The base model has 1.",
    "audio_drift": "How far the audio prediction is from the base model's, as a share of its size.",
    "loss_ratio": "The worse of the picture's and the sound's loss, as a share of the base's. It should be below 1.",
    "held_out": "The loss on held-out samples with fixed noise. A rise means overfitting.",
    "training_data": "The loss on training data, because nothing is held out. It cannot show overfitting.",
}
TABLE_METRICS = ("likeness", "held_out_video_loss", "prompt_leak", "guidance_gap", "audio_guidance_gap")


def read_curves(folder: Path) -> dict[str, Curve]:
    found: dict[str, Curve] = defaultdict(list)
    for line in MetricsFile(folder / "metrics.jsonl").read():
        for name, value in line.items():
            if name != "step" and value is not None and math.isfinite(value):
                found[name].append((int(line["step"] or 0), value))
    return found


def kind_of(name: str) -> str:
    return next((kind for kind in MEANINGS if name.rpartition("/")[2].startswith(kind)), "")


def meaning_of(name: str) -> str:
    return MEANINGS.get(kind_of(name), "")


def chart_names(names: Iterable[str]) -> list[str]:
    """Choose the metrics that get a chart, those with a known meaning first. A loss's noise bands get none."""
    names, order = list(dict.fromkeys(names)), [*MEANINGS, ""]
    own = (name for name in names if not (name.endswith(BANDS) and name.rpartition("_")[0] in names))
    return sorted(own, key=lambda name: order.index(kind_of(name)))


def in_parts(name: str, curve: Curve, history: History) -> list[Curve]:
    """Cut a curve wherever the samples that it is measured on have changed."""
    changes, parts = history.changes(kind_of(name)), defaultdict(list)
    for step, value in curve:
        parts[sum(step >= change for change in changes)].append((step, value))
    return list(parts.values())
