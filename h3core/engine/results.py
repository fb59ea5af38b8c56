"""Find what a run has saved, and export an earlier step."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from h3core.engine.config import ConfigSource, RunConfig, load_config
from h3core.engine.output.export import exported_step, lora_path
from h3core.engine.output.from_checkpoint import export_checkpoint
from h3core.engine.output.saved_steps import best_step, protections_by_config, saved_steps
from h3core.errors import CheckpointError, ConfigError
from h3core.files import atomic

Step = int | Literal["best"]


def step_number(run: RunConfig, folder: Path, step: Step) -> int:
    if isinstance(step, int):
        return step
    if step != "best":
        raise ConfigError("step", f"expected a number or 'best', got {step!r}.")
    best = best_step(run, folder, protections_by_config(run))
    if best is None:
        fix = "Choose a step by its number."
        raise CheckpointError(f"{folder} has no best step, since no saved step has health metrics yet. {fix}")
    return best.step


def export(run: ConfigSource, step: Step, *, output_dir: str | os.PathLike[str] | None = None) -> Path:
    """Export the result of an earlier step, or of the "best", and return its folder. `run` is a run's folder or config.

    A full fine-tune is exported from that step's checkpoint, by default to the run's `exports/step-N`. LoRAs are
    already in `loras/step-N`, and are copied if `output_dir` is given. Nothing that exists is overwritten.
    """
    config, folder = open_run(run, ())
    step = step_number(config, folder, step)
    if output_dir is None:
        return saved_result(config, folder, step)
    destination = Path(output_dir).absolute()
    if destination.exists():
        raise ConfigError("--output", f"{destination} exists already. Choose a new folder.")
    checkpoint = folder / "checkpoints" / f"step-{step}"
    if config.lora is None and checkpoint.is_dir():
        export_checkpoint(config, checkpoint, destination)
    else:
        with atomic(destination) as partial:
            shutil.copytree(saved_result(config, folder, step), partial)
    return destination


def open_run(source: ConfigSource, overrides: Sequence[str]) -> tuple[RunConfig, Path]:
    """Return a run's config and its folder, given either of them."""
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        return load_config(Path(source, "config.yaml"), overrides), Path(source).absolute()
    config = load_config(source, overrides)
    return config, Path(config.output_dir)


def saved_result(run: RunConfig, folder: Path, step: int | None) -> Path:
    """Find the folder of a run's result, or of an earlier `step`, which a full fine-tune exports first."""
    saved = folder if step is None else folder / ("loras" if run.lora else "exports") / f"step-{step}"
    if run.lora is None and step is not None and not saved.exists():
        if exported_step(run, folder) == step:
            return folder
        if (folder / "checkpoints" / f"step-{step}").is_dir():
            export_checkpoint(run, folder / "checkpoints" / f"step-{step}", saved)
    expected = [lora_path(saved, name) for name in run.exported_adapters()] if run.lora else [saved / run.partition]
    if not all(path.exists() for path in expected):
        steps = list(saved_steps(run, folder))
        fix = f"Choose a step from: {', '.join(map(str, steps))}." if steps else "Train first."
        raise CheckpointError(f"{saved} contains no result. {fix}")
    return saved
