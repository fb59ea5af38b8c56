"""The page that compares runs: their results, the settings that differ, their samples and their curves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from h3core.evaluation.curves import TABLE_METRICS, chart_names, in_parts, meaning_of, read_curves
from h3core.evaluation.history import CHANGES, History, read_history
from h3core.evaluation.pages import write_page
from h3core.reporting.charts import Chart, chart, colour_of
from h3core.reporting.samples import SavedSample, by_request, read_samples, sampled_steps

MARK = "Written by h3core compare"
OWN_TO_EACH = ("output_dir", "wandb.name", "hub_model_id")


@dataclass(frozen=True)
class ComparedRun:
    name: str
    folder: Path
    settings: Mapping[str, Any]  # by dotted key; empty if the run failed before its first step
    results: Mapping[str, Any]  # as in results.json

    @cached_property
    def history(self) -> History:
        return read_history(self.folder / "validation")

    @cached_property
    def sampled(self) -> Mapping[str, Mapping[int, Path]]:
        return sampled_steps(self.folder / "validation")

    @cached_property
    def shown_step(self) -> int | None:
        """The step that stands for the run: its best, or else the last that was validated."""
        steps = {*self.history.steps, *(step for own in self.sampled.values() for step in own)}
        return self.results["best_step"] or max(steps, default=None)

    def samples_at(self, step: int | None) -> dict[Hashable, SavedSample]:
        samples = [sample for own in self.sampled.values() if step in own for sample in read_samples(own[step or 0])]
        return by_request([sample for sample in samples if sample.record.get("role") != "source"])


def write_comparison(page: Path, runs: Sequence[ComparedRun]) -> None:
    metrics = [metrics_of(run) for run in runs]
    write_page(
        page,
        "compare.html",
        mark=MARK,
        runs=runs,
        colours=[colour_of(index) for index in range(len(runs))],
        differences=differences(runs),
        metrics={name: [own.get(name) for own in metrics] for name in chart_names(n for own in metrics for n in own)},
        unlike=measured_differently(runs),
        rows=side_by_side(runs),
        sections={"Health": overlaid(runs, "validation"), "Training": overlaid(runs, "")},
    )


def label_of(name: str, run: ComparedRun) -> str:
    """Leave out the trainer's name where a run has only one, so that runs with different trainers share a chart."""
    return name if "trainers.1.name" in run.settings else name.removeprefix(f"{run.settings.get('trainers.0.name')}/")


def metrics_of(run: ComparedRun) -> dict[str, float]:
    trainers = run.history.steps.get(run.shown_step or 0, {}).items()
    return {label_of(f"{trainer}/{n}", run): own[n] for trainer, own in trainers for n in TABLE_METRICS if n in own}


def differences(runs: Sequence[ComparedRun]) -> dict[str, list[Any]]:
    """List each run's value for the keys in which they differ."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in OWN_TO_EACH)
    known = [run.settings for run in runs if run.settings]
    differing = (key for key in keys if any(settings.get(key) != known[0].get(key) for settings in known))
    return {key: [run.settings.get(key) for run in runs] for key in differing}


def measured_differently(runs: Sequence[ComparedRun]) -> list[str]:
    """Name what differs between the runs' measurements, so that those metrics cannot be compared."""
    latest = [probes[max(probes)] for run in runs if (probes := run.history.probes)]
    return [what for kind, what in CHANGES.items() if len({own[kind] for own in latest if kind in own}) > 1]


def side_by_side(runs: Sequence[ComparedRun]) -> list[tuple[SavedSample | None, list[SavedSample | None]]]:
    """Make a row for each prompt, seed and scale: a sample from step 0, and each run's. Full rows come first."""
    rows: dict[Hashable, list[SavedSample | None]] = defaultdict(lambda: [None] * len(runs))
    for index, run in enumerate(runs):
        for request, sample in run.samples_at(run.shown_step).items():
            rows[request][index] = sample
    before = runs[0].samples_at(0)
    return sorted(((before.get(request), row) for request, row in rows.items()), key=lambda pair: pair[1].count(None))


def overlaid(runs: Sequence[ComparedRun], subfolder: str) -> list[Chart]:
    """Lay out a chart for each metric, with a line for each run."""
    found = [read_curves(run.folder / subfolder) for run in runs]
    # A lone trainer's loss would take the name of the run's.
    curves = [
        {
            label_of(name, run): curve
            for name, curve in own.items()
            if label_of(name, run) == name or label_of(name, run) not in own
        }
        for run, own in zip(runs, found, strict=True)
    ]
    charts = []
    for name in chart_names(name for own in curves for name in own):
        lines = {
            run.name: in_parts(name, own.get(name, []), run.history) for run, own in zip(runs, curves, strict=True)
        }
        charts.append(chart(name, meaning_of(name), lines))
    return charts
