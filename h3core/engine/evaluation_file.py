"""`evaluation.json`: the health metrics, warnings and samples of each result that was evaluated."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from h3core.evaluation.best_step import Protections
from h3core.evaluation.damage import Protection, damage_warnings, has_health, why_ruined
from h3core.files import write_json
from h3core.reporting.gallery import Shown

EVALUATION_FILE = "evaluation.json"
EVALUATION_VERSION = 1


def write_evaluation(path: Path, run: Path, shown: Mapping[tuple[int, float], Shown], protections: Protections) -> Path:
    def result(step: int, scale: float, own: Shown) -> dict[str, Any]:
        measured = [(name, metrics, protections.get(name, Protection())) for name, metrics in own.metrics.items()]
        usable = not any(why_ruined(*trainer) for trainer in measured)
        return {
            "step": step,
            "scale": scale,
            "usable": usable if not usable or any(map(has_health, own.metrics.values())) else None,
            "metrics": {
                name: {key: value if math.isfinite(value) else None for key, value in metrics.items()}
                for name, metrics, _ in measured
            },
            "warnings": [
                text for name, metrics, kept in measured for text in damage_warnings(name, step, metrics, kept)
            ],
            "samples": [record | {"file": video.relative_to(path.parent).as_posix()} for video, record in own.samples],
        }

    results = [result(*variant, own) for variant, own in shown.items()]
    write_json(path, {"format_version": EVALUATION_VERSION, "run": str(run), "results": results})
    return path
