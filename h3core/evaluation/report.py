"""report.html: a run's progress, warnings, best step, samples and curves, on one page without server or script."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from h3core.evaluation import damage
from h3core.evaluation.curves import BANDS, TABLE_METRICS, chart_names, in_parts, meaning_of, read_curves
from h3core.evaluation.damage import Concern, Protection
from h3core.evaluation.history import History, Metrics, read_history
from h3core.evaluation.pages import write_page
from h3core.evaluation.status import Status, concerns_of_run, concerns_of_step
from h3core.reporting.charts import Chart, Curve, chart
from h3core.reporting.merges import LEAST_SURVIVAL
from h3core.reporting.samples import SavedSample, by_request, read_samples, sampled_steps

REPORT_FILE = "report.html"
REFRESH_SECONDS = 30
MOST_SHOWN_STEPS = 12  # with players; the table links all


class Row(NamedTuple):
    """One row of the table of all validations."""

    step: int
    values: list[float | None]
    grids: dict[str, Path]  # by trainer


def write_report(folder: Path, status: Status) -> None:
    validation, training = folder / "validation", read_curves(folder)
    history, sampled = read_history(validation), sampled_steps(validation)
    concerns = concerns_of_run(status, history, training.pop("dropped", []))
    columns, rows = table(history.steps, sampled)
    write_page(
        folder / REPORT_FILE,
        "report.html",
        folder=folder,
        status=status,
        now=datetime.now().astimezone(),
        refresh=REFRESH_SECONDS,
        warnings=by_title(concerns),
        best_warnings=by_title(concerns_of_step(history, status.best_step, status.protections)),
        samples={trainer: strips(steps, status.best_step) for trainer, steps in sampled.items()},
        hides_steps=any(len(steps) > MOST_SHOWN_STEPS for steps in sampled.values()),
        sections={
            "Health": charts(read_curves(validation), status, history),
            "Training": charts(training, status, history),
        },
        least_survival=LEAST_SURVIVAL,
        columns=columns,
        rows=rows,
    )


def by_title(concerns: Sequence[Concern]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for title, text in concerns:
        groups[title].append(text)
    return groups


def charts(found: Mapping[str, Curve], status: Status, history: History) -> list[Chart]:
    """Lay out the charts. A loss shares its chart with its noise bands."""
    drawn = []
    for name in chart_names(found):
        trainer, _, metric = name.rpartition("/")
        own = {"all": found[name]} | {f"{band[1:]} noise": found[name + band] for band in BANDS if name + band in found}
        lines = {label: in_parts(name, curve, history) for label, curve in own.items()}
        limits = damage.limits(metric, status.protections.get(trainer, Protection()))
        drawn.append(chart(name, meaning_of(name), lines, limits, status.best_step))
    return drawn


def strips(steps: Mapping[int, Path], best: int | None) -> list[dict[int, SavedSample]]:
    """Follow each prompt, seed and scale through the first step, the last, the best, and evenly spaced ones between."""
    numbers, count = list(steps), min(MOST_SHOWN_STEPS, len(steps))
    shown = {numbers[round(index * (len(numbers) - 1) / max(1, count - 1))] for index in range(count)}
    found: dict[Hashable, dict[int, SavedSample]] = defaultdict(dict)
    for step in (step for step in numbers if step in shown or step == best):
        for request, sample in by_request(read_samples(steps[step])).items():
            found[request][step] = sample
    return sorted(found.values(), key=lambda strip: -max(strip))  # prompts that were given up come last


def table(
    health: Mapping[int, Metrics], sampled: Mapping[str, Mapping[int, Path]]
) -> tuple[list[tuple[str, str]], list[Row]]:
    """The columns, as trainers and metrics, and a row for each validated step."""
    present = {(trainer, name) for metrics in health.values() for trainer, own in metrics.items() for name in own}
    trainers = sorted({trainer for trainer, _ in present})
    columns = [(trainer, name) for trainer in trainers for name in TABLE_METRICS if (trainer, name) in present]
    rows = []
    for step in sorted({*health, *(step for steps in sampled.values() for step in steps)}):
        values = [health.get(step, {}).get(trainer, {}).get(name) for trainer, name in columns]
        grids = {name: steps[step] / "grid.png" for name, steps in sampled.items() if step in steps}
        rows.append(Row(step, values, grids))
    return columns, rows
