"""Find what a run has saved, and export an earlier step."""

from __future__ import annotations

import fnmatch
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from h3core.custom_modules.lora.adapters import lora_path
from h3core.data.cache.bundled import BUNDLE_CONFIG, BUNDLE_FILE
from h3core.engine.config import ConfigSource, RunConfig, load_config
from h3core.engine.output.export import exported_step, lora_run_files
from h3core.engine.output.from_checkpoint import export_checkpoint
from h3core.engine.output.marker import is_run_folder
from h3core.engine.output.model_card import RESULT_FILES, write_model_card
from h3core.engine.output.saved_steps import saved_steps, verdict_on
from h3core.engine.partitions import Partition, check_loras_fit, folder_of, switch_partition
from h3core.errors import CheckpointError, ConfigError
from h3core.files import atomic, copy_file
from h3core.reporting.side_files import SideFiles
from h3core.weights.lora_dialects import read_lora
from h3core.weights.lora_file import COMFYUI_FILE, EXTRA_FILE, write_comfyui_lora, write_diffusers_lora

Step = int | Literal["best"]


def step_number(run: RunConfig, folder: Path, step: Step) -> int:
    if isinstance(step, int):
        return step
    if step != "best":
        raise ConfigError("step", f"expected a number or 'best', got {step!r}.")
    best, problem = verdict_on(run, folder)
    if problem:
        raise CheckpointError(f"{folder} has no best step. {problem} To take a step all the same, give its number.")
    if best is None:
        fix = "Choose a step by its number."
        raise CheckpointError(f"{folder} has no best step, since no saved step has health metrics yet. {fix}")
    return best.step


def export(
    run: ConfigSource,
    step: Step,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    partition: Partition | None = None,
) -> Path:
    """Export a step, or the "best" one, with its model card, and return its folder. `run` is a run's folder or config.

    A full fine-tune is exported from that step's checkpoint, by default to the run's `exports/step-N`. LoRAs are
    already in `loras/step-N`, and are copied if `output_dir` is given. No weights are overwritten.
    `partition` writes LoRAs for "fl2va" or "ref2va", if the other one was trained.
    """
    config, folder = open_run(run, ())
    step, trained = step_number(config, folder, step), as_trained(config, folder)
    other = folder_of(partition) if partition and folder_of(partition) != config.partition else None
    if output_dir is None and other is None:
        saved = saved_result(config, folder, step)
        with SideFiles("The export has no new card.").writing(saved / "README.md"):
            write_model_card(trained, folder, saved, step)
        return saved
    destination = Path(output_dir or folder / "exports" / f"for-{other}-step-{step}").absolute()
    if destination.exists():
        raise ConfigError("--output", f"{destination} exists already. Choose a new folder.")
    checkpoint = folder / "checkpoints" / f"step-{step}"
    played_as = None
    with atomic(destination) as partial:
        if other:
            switch_partition(played_as := load_config(trained), other)
            export_for_other(played_as, saved_result(config, folder, step), partial)
        elif config.lora is None and checkpoint.is_dir():
            export_checkpoint(config, checkpoint, partial)
        else:
            copy_result(saved_result(config, folder, step), partial)
        write_model_card(trained, folder, partial, step, played_as)
    return destination


def as_trained(config: RunConfig, folder: Path) -> RunConfig:
    """Read the config that a run was trained with. The one that was given may have been edited since."""
    return load_config(folder / "config.yaml" if (folder / "config.yaml").is_file() else config)


def copy_result(saved: Path, destination: Path) -> None:
    """Copy a step's folder. Of a run's own folder, copy only the result: its config and logs have the user's paths."""
    if is_run_folder(saved):
        for path in (path for pattern in RESULT_FILES for path in saved.glob(pattern) if path.is_file()):
            copy_file(path, destination / path.relative_to(saved))
    else:
        shutil.copytree(saved, destination)


def export_for_other(config: RunConfig, saved: Path, destination: Path) -> None:
    """Write a step's LoRAs for the partition of `config`, which is not the one that was trained."""
    check_loras_fit(config, [saved])
    shutil.copytree(
        saved, destination, ignore=lambda _, names: set(fnmatch.filter(names, "*.safetensors")) - {EXTRA_FILE}
    )
    for name in config.exported_adapters():
        lora, about = read_lora(lora_path(saved, name))
        about |= {"partition": config.partition, "trained_on": about.get("partition")}
        write_diffusers_lora(path := lora_path(destination, name), lora, about)
        write_comfyui_lora(path.with_name(COMFYUI_FILE), lora, about)


def open_run(source: ConfigSource, overrides: Sequence[str]) -> tuple[RunConfig, Path]:
    """Return a run's config and its folder, given either of them, or the folder of a bundle."""
    if isinstance(source, str | os.PathLike) and Path(source, BUNDLE_FILE).is_file():
        folder = Path(load_config(Path(source, BUNDLE_CONFIG)).output_dir)
        source = folder if (folder / "config.yaml").is_file() else Path(source, BUNDLE_CONFIG)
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
    expected = lora_run_files(run, saved) if run.lora else [saved / run.partition]
    if not all(path.exists() for path in expected):
        if run.lora and not run.exported_adapters() and (saved / "attn_configs").is_dir():  # something was saved
            problem = "is empty, so nothing that the run saved is used."
            fix = "Remove this setting. To sample the base model, use --step 0."
            raise ConfigError("trainers.0.attn_config.adapters", f"{problem} {fix}")
        steps = list(saved_steps(run, folder))
        fix = f"Choose a step from: {', '.join(map(str, steps))}." if steps else "Train first."
        raise CheckpointError(f"{saved} contains no result. {fix}")
    return saved
