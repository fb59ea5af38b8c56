"""How a run stands, its warnings, and `results.json`, which has both for programs to read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from h3core.evaluation.best_step import BestStep, Protections
from h3core.evaluation.damage import Concern, Protection, damage_concerns
from h3core.evaluation.history import CHANGES, History
from h3core.files import read_json, write_json
from h3core.reporting.charts import Curve
from h3core.reporting.merges import Merge, merge_warnings

RESULTS_FILE = "results.json"
RESULTS_VERSION = 1

State = Literal["training", "finished", "stopped", "failed"]


@dataclass(frozen=True, kw_only=True)
class Status:
    """What cannot be read from the run's metrics and samples."""

    state: State
    step: int
    last_step: int
    seconds_left: float | None = None
    error: str | None = None  # of a run that has failed
    best: BestStep | None = None
    why_no_best: str | None = None  # if steps were measured, and none is usable
    best_files: Mapping[str, Path] = field(default_factory=dict)  # by what each is for
    results: Mapping[int, Path] = field(default_factory=dict)  # one file or folder for each saved step
    protections: Protections = field(default_factory=dict)
    base_warnings: Sequence[str] = ()
    merges: Mapping[int, list[Merge]] = field(default_factory=dict)  # by step
    settings: Mapping[str, Any] = field(default_factory=dict)  # those that differ from their defaults

    @property
    def best_step(self) -> int | None:
        return self.best.step if self.best else None


def concerns_of_run(status: Status, history: History, dropped: Curve) -> list[Concern]:
    """List the run's warnings, the gravest first. Those of the health are about each trainer's latest validation."""
    concerns = [Concern("The base model looks broken", text) for text in status.base_warnings]
    if status.why_no_best:
        concerns.append(Concern("No step is usable", status.why_no_best))
    latest = {trainer: step for step in sorted(history.steps) for trainer in history.steps[step]}
    concerns += concerns_at(history, latest, status.protections)
    concerns += [
        Concern("ComfyUI loses part of the LoRA", text) for text in merge_warnings(status.merges, status.best_step)
    ]
    if dropped:
        text = f"{len(dropped)} step(s) were dropped because they were not finite. The last was step {dropped[-1][0]}."
        concerns.append(Concern("Steps were dropped", text))
    for kind, what in CHANGES.items():
        for step in history.changes(kind):
            text = f"After step {step - 1} {what} changed, so the values before and after it cannot be compared."
            concerns.append(Concern("The measured samples have changed", text))
    return concerns


def concerns_at(history: History, steps: Mapping[str, int], protections: Protections) -> list[Concern]:
    """List the warnings of each trainer, at the step that `steps` gives for it."""
    return [
        concern
        for name, step in steps.items()
        for concern in damage_concerns(name, step, history.steps[step][name], protections.get(name, Protection()))
    ]


def concerns_of_step(history: History, step: int | None, protections: Protections) -> list[Concern]:
    return [] if step is None else concerns_at(history, dict.fromkeys(history.steps.get(step, ()), step), protections)


def read_results(folder: Path) -> dict[str, Any] | None:
    """Read a run's `results.json`. Return None if it is missing, damaged, or a file that somebody else wrote."""
    results = read_json(folder / RESULTS_FILE) if (folder / RESULTS_FILE).is_file() else None
    return results if isinstance(results, dict) and {"format_version", "status", "best_step"} <= {*results} else None


def write_results(
    folder: Path, status: Status, history: History, concerns: Sequence[Concern], files: Mapping[str, Any]
) -> None:
    """Write `results.json`. Its paths start at the run's folder, so they stay right when that moves."""

    def relative(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: relative(item) for name, item in value.items()}
        return value.relative_to(folder).as_posix()

    if (folder / RESULTS_FILE).exists() and read_results(folder) is None:
        raise FileExistsError("h3core did not write the file of this name. Rename it")
    best = status.best_step
    results = {
        "format_version": RESULTS_VERSION,
        "status": "completed" if status.state == "finished" else status.state,  # the word of TrainResult
        "step": status.step,
        "last_step": status.last_step,
        "seconds_left": status.seconds_left,
        "error": status.error,
        "best_step": best,
        "best_step_reason": status.best.rule if status.best else status.why_no_best,
        "best_step_metrics": history.steps[best] if best else None,
        "best_step_warnings": [concern.text for concern in concerns_of_step(history, best, status.protections)],
        "warnings": [concern.text for concern in concerns],
        "files": relative(files),
    }
    write_json(folder / RESULTS_FILE, results)
