"""report.html: a run's progress, warnings, best step, samples and curves, on one page without server or script."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote

import jinja2

from h3core.evaluation import damage
from h3core.evaluation.best_step import BestStep, Metrics, by_step
from h3core.evaluation.damage import Protection, damage_warnings
from h3core.files import read_json, write_text
from h3core.reporting.charts import BOX, Chart, Curve, chart
from h3core.reporting.merges import LEAST_SURVIVAL, Merge, merge_warnings
from h3core.reporting.metrics import MetricsFile

REFRESH_SECONDS = 30
MOST_SHOWN_STEPS = 12  # with players; the table links all
BANDS = ("_low", "_mid", "_high")
MEANINGS = {
    "likeness": "How much the samples of the concept look like the training data.",
    "prompt_leak": "How far prompts without the concept have moved from the base model. It should stay near 0.",
    "guidance_gap": "How strongly the prompt changes the picture. The base model has 1.",
    "audio_guidance_gap": "How strongly the prompt changes the sound. The base model has 1.",
    "audio_drift": "How far the audio prediction is from the base model's, as a share of its size.",
    "held_out": "The loss on held-out samples with fixed noise, by noise band. A rise means overfitting.",
    "training_data": "The loss on training data, because nothing is held out. It cannot show overfitting.",
}
TABLE_METRICS = ("likeness", "held_out_video_loss", "prompt_leak", "guidance_gap", "audio_guidance_gap")

State = Literal["training", "finished", "stopped", "failed"]


@dataclass(frozen=True, kw_only=True)
class Status:
    """What the report cannot read from the run's metrics and samples."""

    state: State
    step: int
    last_step: int
    seconds_left: float | None = None
    best: BestStep | None = None
    best_files: Mapping[str, Path] = field(default_factory=dict)  # by what each is for
    results: Mapping[int, Path] = field(default_factory=dict)  # one file or folder for each saved step
    protections: Mapping[str, Protection] = field(default_factory=dict)  # by the trainers' names in the metrics
    base_warnings: Sequence[str] = ()
    merges: Mapping[int, list[Merge]] = field(default_factory=dict)  # by step


class Player(NamedTuple):
    step: int
    video: Path
    poster: Path | None  # earlier versions wrote none
    title: str


class Strip(NamedTuple):
    """One prompt, seed and scale through the steps."""

    title: str
    players: list[Player]


class Row(NamedTuple):
    """One row of the table of all validations."""

    step: int
    values: list[float | None]
    grids: dict[str, Path]  # by trainer


def write_report(folder: Path, status: Status) -> None:
    training = curves(MetricsFile(folder / "metrics.jsonl").read())
    health_lines = MetricsFile(folder / "validation" / "metrics.jsonl").read()
    health, sampled = by_step(health_lines), sampled_steps(folder)
    best = status.best.step if status.best else None
    last_steps = {trainer: step for step in sorted(health) for trainer in health[step]}
    warnings = [*status.base_warnings, *warnings_at(health, last_steps, status), *merge_warnings(status.merges, best)]
    if dropped := training.pop("dropped", None):
        last = dropped[-1][0]
        warnings.append(f"{len(dropped)} step(s) were dropped because they were not finite. The last was step {last}.")
    columns, rows = table(health, sampled)
    page = template().render(
        name=folder.name,
        status=status,
        now=datetime.now().astimezone(),
        refresh=REFRESH_SECONDS,
        warnings=warnings,
        best_warnings=warnings_at(health, dict.fromkeys(health[best], best), status) if best else [],
        samples={trainer: strips(steps, best) for trainer, steps in sampled.items()},
        hides_steps=any(len(steps) > MOST_SHOWN_STEPS for steps in sampled.values()),
        sections={"Health": charts(curves(health_lines), status), "Training": charts(training, status)},
        least_survival=LEAST_SURVIVAL,
        box=BOX,
        columns=columns,
        rows=rows,
        link=lambda path: quote(path.relative_to(folder).as_posix(), errors="replace"),
    )
    write_text(folder / "report.html", page.encode(errors="replace").decode())


@cache
def template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = duration
    return environment.get_template("report.html")


def duration(seconds: float) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def warnings_at(health: Mapping[int, Metrics], steps: Mapping[str, int], status: Status) -> list[str]:
    """List the warnings of each trainer, at the step that `steps` gives for it."""
    return [
        warning
        for name, step in steps.items()
        for warning in damage_warnings(name, step, health[step][name], status.protections.get(name, Protection()))
    ]


def curves(lines: Sequence[Mapping[str, float | None]]) -> dict[str, Curve]:
    found: dict[str, Curve] = defaultdict(list)
    for line in lines:
        for name, value in line.items():
            if name != "step" and value is not None and math.isfinite(value):
                found[name].append((int(line["step"] or 0), value))
    return found


def charts(found: Mapping[str, Curve], status: Status) -> list[Chart]:
    """Lay out the charts, those with a known meaning first. A loss shares its chart with its noise bands."""

    def kind_of(name: str) -> str | None:
        return next((kind for kind in MEANINGS if name.rpartition("/")[2].startswith(kind)), None)

    drawn, order = [], [*MEANINGS, None]
    for name in sorted(found, key=lambda name: order.index(kind_of(name))):
        if name.endswith(BANDS) and name.rpartition("_")[0] in found:
            continue
        trainer, _, metric = name.rpartition("/")
        bands = {f"{band[1:]} noise": found[name + band] for band in BANDS if name + band in found}
        limits = damage.limits(metric, status.protections.get(trainer, Protection()))
        best = status.best.step if status.best else None
        drawn.append(chart(name, MEANINGS.get(kind_of(name) or "", ""), {"all": found[name], **bands}, limits, best))
    return drawn


def sampled_steps(folder: Path) -> dict[str, dict[int, Path]]:
    """Each trainer's folders of samples, in the steps' order."""
    sampled = {}
    for trainer in sorted((folder / "validation").glob("*/")):
        steps = {int(path.name[5:]): path for path in trainer.glob("step-*") if path.name[5:].isdecimal()}
        if steps:
            sampled[trainer.name] = dict(sorted(steps.items()))
    return sampled


def strips(steps: Mapping[int, Path], best: int | None) -> list[Strip]:
    """Build the strips from the first step, the last, the best, and evenly spaced ones between."""
    numbers, count = list(steps), min(MOST_SHOWN_STEPS, len(steps))
    shown = {numbers[round(index * (len(numbers) - 1) / max(1, count - 1))] for index in range(count)}
    players: dict[str, list[Player]] = defaultdict(list)
    last_titles = {}
    for step in (step for step in numbers if step in shown or step == best):
        titles = read_json(steps[step] / "titles.json")
        for file, title in titles.items() if isinstance(titles, dict) else ():
            video = steps[step] / Path(file).name
            poster = video.with_suffix(".jpg")
            players[file].append(Player(step, video, poster if poster.is_file() else None, str(title)))
            last_titles[file] = str(title)
    return [Strip(last_titles[file], own) for file, own in players.items()]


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
