"""Sample and evaluate what a run has saved, and compare its steps and strengths."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from h3core.config.schema import build, under
from h3core.custom_modules.lora.adapters import FrozenAdapterConfig
from h3core.engine.config import ConfigSource, RunConfig, default_values, trainer_class
from h3core.engine.evaluation_file import EVALUATION_FILE, write_evaluation
from h3core.engine.launch import leave_group_at_exit
from h3core.engine.output import recorded
from h3core.engine.output.commits import using_recorded_commits
from h3core.engine.output.export import exported_step
from h3core.engine.partitions import Partition, check_loras_fit, folder_of, switch_partition
from h3core.engine.playing import play
from h3core.engine.results import Step, open_run, saved_result, step_number
from h3core.engine.sample_requests import assign_prompts
from h3core.engine.sample_settings import asks_to_measure, check_overrides, overridden, own_name
from h3core.errors import ConfigError
from h3core.files import atomic
from h3core.reporting.console import is_first_process
from h3core.reporting.gallery import Shown, Variant
from h3core.reporting.pictures import Cell, comparison_grid
from h3core.weights.native import Qkv

COMPARISON = "comparison.png"

Prompts = Sequence[str | Mapping[str, Any]]
Loras = Sequence[str | Mapping[str, Any]]


def sample(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    prompts: Prompts = (),
    step: Step | Sequence[Step] | None = None,
    loras: Loras = (),
    lora_qkv: Qkv | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    lora_scales: Sequence[float] = (),
    partition: Partition | None = None,
) -> list[Path]:
    """Validate a saved result again, and return the files written.

    `config` may be the run's folder. `prompts`, texts or mappings as in the config, replace every trainer's own.
    `step` picks an earlier step: 0 is the base model, and "best" the report's pick. `lora_scales` are strengths of the
    run's LoRAs. Several steps or strengths are compared in `comparison.png`, the last file.
    `loras` are added: files of any dialect in `lora_qkv` order, or mappings with `path`, `scale` and `alpha`.
    The processors are those that the result was trained with, unless an override names `attn_config`.
    `partition` plays a LoRA on "fl2va" or "ref2va". Prompts with references choose the second by themselves.
    """
    added = added_loras(loras, lora_qkv)
    return sample_run(config, overrides, prompts, step, added, output_dir, lora_scales, partition, evaluates=False)


def evaluate(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    prompts: Prompts = (),
    step: Step | Sequence[Step] | None = None,
    loras: Loras = (),
    lora_qkv: Qkv | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    lora_scales: Sequence[float] = (),
) -> Path:
    """Sample as `sample` does, measure the health of each result, and return the path of `evaluation.json`.

    It needs the run's dataset or its cache. A full fine-tune is always evaluated at step 0 too, to compare it with.
    """
    added = added_loras(loras, lora_qkv)
    files = sample_run(config, overrides, prompts, step, added, output_dir, lora_scales, None, evaluates=True)
    return next(file for file in files if file.name == EVALUATION_FILE)


def sample_run(
    config: ConfigSource,
    overrides: Sequence[str],
    prompts: Prompts,
    step: Step | Sequence[Step] | None,
    added: list[FrozenAdapterConfig],
    output_dir: str | os.PathLike[str] | None,
    lora_scales: Sequence[float],
    partition: Partition | None,
    evaluates: bool,
) -> list[Path]:
    named = [override.partition("=")[0] for override in overrides]
    # The run's own prompts would not fit another task, and they are about to be replaced.
    no_prompts = ["trainers.*.validation_prompts=[]"] * (bool(prompts) and any(key.endswith(".task") for key in named))
    run, folder = open_run(config, [*no_prompts, *overrides])
    changes = overridden(run, lambda: open_run(config, ())[0]) if overrides else {}
    measures = evaluates or asks_to_measure(changes)
    check_overrides(run, folder, changes, prompts, measures)

    wanted = [step] if step is None or isinstance(step, int | str) else list(step)
    results, best = find_results(run, folder, [0] * (measures and run.lora is None and bool(wanted)) + wanted)
    scales = checked_scales(run, results, lora_scales)
    choose_partition(run, partition, prompts, "transformer_path" in named, measures)
    check_loras_fit(run, filter(None, results.values()))
    saved = next(filter(None, results.values()), None)
    recorded.adopt_adapters(run, saved)
    if not any("attn_config" in key for key in named):
        recorded.adopt_processors(run, saved, [adapter.path for adapter in added])
    run.frozen_adapters += added
    assign_prompts(run, prompts)
    choose_metrics(run, measures, {own_name(key).replace("health.", "health_") for key in named})

    variants = [(number, scale if number else 1.0) for number in results for scale in scales]
    root = choose_folder(
        run, output_dir or folder / ("evaluations" if evaluates else "samples"), variants, not output_dir
    )
    with using_recorded_commits(run, folder):
        files, shown, protections = play(run, results, scales, root, measures)
    leave_group_at_exit()
    if measures:
        files.append(root / EVALUATION_FILE)
        if is_first_process():
            write_evaluation(files[-1], folder, shown, protections)
    if len(variants) > 1 and is_first_process() and any(own.cells for own in shown.values()):
        files.append(write_comparison(root / COMPARISON, shown, list(results), scales, best))
    return files


def choose_partition(run: RunConfig, name: str | None, prompts: Prompts, has_new_file: bool, measures: bool) -> None:
    """Switch to the partition that is asked for by its name, or by prompts with references."""
    has_references = any(isinstance(prompt, Mapping) and prompt.get("references") for prompt in prompts)
    partition = folder_of(name) if name else "transformer_ref" if has_references and run.lora else run.partition
    if partition == run.partition:
        return
    if measures:
        raise ConfigError("", f"The health is measured on the run's own task. To play it on {partition}, use `sample`.")
    if run.transformer_path and not has_new_file:
        fix = f"Add transformer_path=FILE with a file of {partition}, or transformer_path=null to use the base's."
        raise ConfigError("transformer_path", f"is a file of the partition that was trained. {fix}")
    switch_partition(run, partition)


def choose_metrics(run: RunConfig, measures: bool, named: set[str]) -> None:
    """Turn the health report on where the run had it off. Likeness needs samples, and is left out of a plain one."""
    for cfg in run.trainers:
        has_clips = trainer_class(cfg.trainer_name).uses_cache and cfg.media != "prompts"
        if measures and has_clips and cfg.health_samples == 0 and "health_samples" not in named:
            cfg.health_samples = default_values(type(cfg))["health_samples"]
        if not (measures and cfg.validation_prompts):
            cfg.likeness_model = None


def choose_folder(
    run: RunConfig, place: str | os.PathLike[str], variants: Sequence[tuple[int, float]], numbered: bool
) -> Path:
    """Take `place`, or a new numbered folder in it if anything there would be overwritten."""
    root = Path(place)
    names = [f"{t.name}/step-{step}{Variant(scale=scale).suffix}" for t in run.trainers for step, scale in variants]
    names += ["metrics.jsonl", EVALUATION_FILE, *[COMPARISON] * (len(variants) > 1)]
    if not numbered and not any((root / name).exists() for name in names):
        return root
    return next(path for number in itertools.count(1) if not (path := root / f"{number:03d}").exists())


def find_results(
    run: RunConfig, folder: Path, steps: Sequence[Step | None]
) -> tuple[dict[int, Path | None], int | None]:
    """Find each step's folder (None for the base) in the order given, and the best step if that was asked for."""
    if not steps:
        raise ConfigError("step", "is empty. Give a step.")
    results: dict[int, Path | None] = {}
    for step in steps:
        number = None if step is None else step_number(run, folder, step)
        saved = None if number == 0 else saved_result(run, folder, number)
        results[exported_step(run, saved) if saved else 0] = saved
    return results, step_number(run, folder, "best") if "best" in steps else None


def checked_scales(run: RunConfig, results: Mapping[int, Path | None], scales: Sequence[float]) -> list[float]:
    if scales and (run.lora is None or not any(results)):
        problem = "scales the run's LoRA, and a full fine-tune or step 0 has none."
        raise ConfigError("--lora-scale", f"{problem} To scale an added LoRA, put this flag after its --lora.")
    if not all(map(math.isfinite, scales)):
        raise ConfigError("--lora-scale", f"must be finite, got {list(scales)}.")
    return list(dict.fromkeys(scales)) or [1.0]


def write_comparison(
    path: Path,
    shown: Mapping[tuple[int, float], Shown],
    steps: Sequence[int],
    scales: Sequence[float],
    best: int | None,
) -> Path:
    """Write a picture with a column for each step, and a row for each strength."""

    def labelled(step: int, scale: float) -> tuple[str, list[Cell]]:
        if step == 0:
            return "base model", shown[0, 1.0].cells
        name = f"step {step}{' (best)' if step == best else ''}"
        return name if scales == [1] else f"{name}, scale {scale:g}", shown[step, scale].cells

    with atomic(path) as partial:
        comparison_grid([[labelled(step, scale) for step in steps] for scale in scales]).save(partial, "PNG")
    return path


def added_loras(loras: Loras, qkv: Qkv | None) -> list[FrozenAdapterConfig]:
    if qkv and not loras:
        raise ConfigError("--lora-qkv", "has no effect without --lora.")
    with under("loras"):
        listed = (lora if isinstance(lora, Mapping) else {"path": lora} for lora in loras)
        return [build(FrozenAdapterConfig, {"use": "validation", "qkv": qkv, **keys}) for keys in listed]
