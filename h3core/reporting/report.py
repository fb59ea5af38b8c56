"""report.html: a run's curves, warnings and videos on one page that needs no server and no script."""

from __future__ import annotations

from collections import defaultdict
from html import escape
from pathlib import Path
from urllib.parse import quote

from h3core.files import read_json, write_text
from h3core.reporting.charts import Curve, chart
from h3core.reporting.metrics import MetricsFile

LEAST_GAP = 0.7
BANDS = ("_low", "_mid", "_high")
MEANINGS = {
    "guidance_gap": "How far the prompt moves the picture, as a share of the base model's. It should stay near 1.",
    "audio_guidance_gap": "The same for the sound.",
    "audio_drift": "How far the audio prediction is from the base model's, as a share of its size.",
    "held_out": "On held-out samples and fixed noise, by noise band. A rise means overfitting.",
    "training_data": "On training data, since nothing is held out: it cannot show overfitting.",
}
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b22; margin: 2rem auto; max-width: 76rem; padding: 0 1rem }
h2 { margin-top: 2rem; border-bottom: 1px solid #ddd } figure { margin: 0; overflow-wrap: anywhere }
.charts { display: grid; gap: 1.2rem; grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)) }
.warning { background: #fdecea; border-left: 4px solid #c0392b; padding: .6rem 1rem }
.strip { display: flex; gap: .6rem; overflow-x: auto; margin-bottom: 1rem } .strip figure { flex: 0 0 16rem }
video { width: 100%; background: #000; display: block }
small { color: #555; display: block } svg text { font-size: 11px; fill: #555 }
"""


def gap_warning(trainer: str, step: int, gap: float) -> str:
    return (
        f"At step {step} the model responds to the prompts of trainer '{trainer}' only {gap:.0%} as strongly as the "
        "base model. Its built-in guidance is wearing off, so samples may look washed out and ignore the prompt. "
        "Use an earlier step, lower the learning rate, or train with guidance_loss_scale above 1."
    )


def write_report(folder: Path) -> None:
    training, health = (curves(path / "metrics.jsonl") for path in (folder, folder / "validation"))
    warnings = [
        gap_warning(name.split("/")[-2], *curve[-1])
        for name, curve in health.items()
        if name.endswith("/guidance_gap") and curve[-1][1] < LEAST_GAP
    ]
    if dropped := training.pop("dropped", None):
        warnings.append(f"{len(dropped)} step(s) were not finite and were dropped, the last at step {dropped[-1][0]}.")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{escape(folder.name)}</title><style>{STYLE}</style><h1>{escape(folder.name)}</h1>",
        *(f'<p class="warning">{escape(text)}</p>' for text in warnings),
        section("Health", health),
        *(videos(folder, trainer) for trainer in sorted((folder / "validation").glob("*/"))),
        section("Training", training),
    ]
    write_text(folder / "report.html", "\n".join(parts).encode(errors="replace").decode())


def curves(path: Path) -> dict[str, Curve]:
    found: dict[str, Curve] = defaultdict(list)
    for line in MetricsFile(path).read():
        step = int(line.pop("step") or 0)
        for name, value in line.items():
            if value is not None:
                found[name].append((step, value))
    return found


def section(title: str, found: dict[str, Curve]) -> str:
    """A loss shares its chart with its noise bands."""
    figures = []
    for name in sorted(found, key=lambda name: not name.endswith(tuple(MEANINGS))):
        if name.endswith(BANDS) and name.rpartition("_")[0] in found:
            continue
        figure = name.rpartition("/")[2]
        lines = {"all": found[name]} | {
            f"{band[1:]} noise": found[name + band] for band in BANDS if name + band in found
        }
        meaning = next((text for start, text in MEANINGS.items() if figure.startswith(start)), "")
        drawn = chart(lines, LEAST_GAP if figure == "guidance_gap" else None)
        figures.append(f"<figure><b>{escape(name)}</b>{drawn}<small>{meaning}</small></figure>")
    return f'<h2>{title}</h2><div class="charts">{"".join(figures)}</div>' if figures else ""


def videos(folder: Path, trainer: Path) -> str:
    """A strip for each sample, from the first step to the last."""
    steps = sorted((int(path.name[5:]), path) for path in trainer.glob("step-*") if path.name[5:].isdecimal())
    strips: dict[str, list[str]] = defaultdict(list)
    for step, path in steps:
        titles = read_json(path / "titles.json")
        for file, title in titles.items() if isinstance(titles, dict) else ():
            source = quote((path / file).relative_to(folder).as_posix(), errors="replace")
            player = f'<video src="{source}" controls loop preload="metadata"></video>'
            strips[file].append(f"<figure>{player}<b>step {step}</b><small>{escape(title)}</small></figure>")
    rows = "".join(f'<div class="strip">{"".join(cells)}</div>' for cells in strips.values())
    return f"<h2>Samples of {escape(trainer.name)}</h2>{rows}" if rows else ""
