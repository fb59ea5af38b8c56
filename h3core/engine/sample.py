"""Sample from what a run has saved, and compare its steps and strengths."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from h3core.config.schema import build, under
from h3core.custom_modules.lora.adapters import FrozenAdapterConfig
from h3core.device import own_randomness
from h3core.engine.config import ConfigSource, RunConfig, load_config
from h3core.engine.launch import leave_group_at_exit, start_accelerator
from h3core.engine.output import recorded
from h3core.engine.output.commits import using_recorded_commits
from h3core.engine.output.export import exported_step, load_export
from h3core.engine.preflight import final_plan, name_device, preflight
from h3core.engine.results import Step, open_run, saved_result, step_number
from h3core.engine.sample_requests import assign_prompts
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import encode_data
from h3core.engine.stages.loading import assemble, holding_memory, load_model
from h3core.engine.validation import evaluating
from h3core.errors import ConfigError
from h3core.files import atomic
from h3core.reporting.console import is_first_process
from h3core.reporting.pictures import Cell, comparison_grid
from h3core.trainers.basic import BasicTrainer
from h3core.weights.native import Qkv

COMPARISON = "comparison.png"


class Variant(NamedTuple):
    """One result at one strength."""

    step: int
    scale: float


def sample(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    prompts: Sequence[str | Mapping[str, Any]] = (),
    step: Step | Sequence[Step] | None = None,
    loras: Sequence[str | Mapping[str, Any]] = (),
    lora_qkv: Qkv | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    lora_scales: Sequence[float] = (),
) -> list[Path]:
    """Validate a saved result again, and return the files written.

    `config` may be the run's folder. `prompts`, texts or mappings as in the config, replace every trainer's own.
    `step` picks an earlier step: 0 is the base model, and "best" the report's pick. `lora_scales` are strengths of the
    run's LoRAs. Several steps or strengths are compared in `comparison.png`, the last file.
    `loras` are added: files of any dialect in `lora_qkv` order, or mappings with `path`, `scale` and `alpha`.
    The processors are those that the result was trained with, unless an override names `attn_config`.
    """
    run, folder = open_run(config, overrides)
    wanted = [step] if step is None or isinstance(step, int | str) else list(step)
    results, best = find_results(run, folder, wanted)
    scales = checked_scales(run, results, lora_scales)
    saved = next(filter(None, results.values()), None)
    recorded.adopt_adapters(run, saved)
    added = [added_lora(lora, lora_qkv) for lora in loras]
    if not any("attn_config" in override.partition("=")[0] for override in overrides):
        recorded.adopt_processors(run, saved, [adapter.path for adapter in added])
    run.frozen_adapters += added
    assign_prompts(run, prompts)

    root = Path(output_dir or folder / "samples")
    compares = len(results) * len(scales) > 1
    places = [
        root / trainer.name / f"step-{number}{suffix_of(scale if number else 1)}"
        for trainer, number, scale in itertools.product(run.trainers, results, scales)
    ]
    if output_dir is None or any(place.exists() for place in places) or (compares and (root / COMPARISON).exists()):
        root = unused(root)
    # LoRAs share one loaded model. Each step of a full fine-tune is a model of its own.
    groups = [results] if run.lora else [{number: result} for number, result in results.items()]
    written: list[Path] = []
    cells: dict[Variant, list[Cell]] = {}
    with using_recorded_commits(run, folder):
        for group in groups:
            files, own_cells = sample_results(load_config(run), group, scales, root)
            written, cells = written + files, cells | own_cells
    leave_group_at_exit()
    if compares and is_first_process() and any(cells.values()):
        written.append(write_comparison(root / COMPARISON, cells, list(results), scales, best))
    return written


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


def suffix_of(scale: float) -> str:
    return "" if scale == 1 else f"-scale-{scale:.15g}"


def sample_results(
    run: RunConfig, results: Mapping[int, Path | None], scales: Sequence[float], root: Path
) -> tuple[list[Path], dict[Variant, list[Cell]]]:
    """Load the model once, and sample each result at each strength. Returns the files, and the comparison's cells."""
    if run.lora is None and (saved := next(iter(results.values()))):
        run.transformer_path, run.transformer_qkv = str(saved / run.partition), None
    accelerator = start_accelerator()
    name_device(run, accelerator.device)
    blueprint = make_blueprint(run, accelerator, trains=False, gallery_folder=root)
    trainers = [trainer for trainer in blueprint.trainers if trainer.validates]
    if not trainers:
        raise ConfigError("trainers.0.validation_prompts", "there is nothing to sample. Give a prompt.")
    cells = {}
    with own_randomness(blueprint.device, run.seed), holding_memory(blueprint):
        encoded = encode_data(preflight(blueprint))
        assembly = assemble(load_model(blueprint, final_plan(encoded)), encoded)
        for step, saved in sorted(results.items()):  # the base comes first, while the adapters are still zero
            if saved:
                load_export(assembly, saved)
            for scale in scales if saved else [1.0]:
                with blueprint.gallery.variant(suffix_of(scale)) as cells[Variant(step, scale)]:
                    for trainer in trainers:
                        validate_at(trainer, step, scale)
    return blueprint.gallery.written, cells


def validate_at(trainer: BasicTrainer, step: int, scale: float) -> None:
    in_use = (trainer.cfg.validation_attn_config or trainer.cfg.attn_config).adapters
    with evaluating(trainer), trainer.transformer.activate(strength=scale if scale != 1 and in_use else None):
        trainer.do_validation(step, final=True)


def write_comparison(
    path: Path, cells: Mapping[Variant, list[Cell]], steps: Sequence[int], scales: Sequence[float], best: int | None
) -> Path:
    """Write a picture with a column for each step, and a row for each strength."""

    def labelled(step: int, scale: float) -> tuple[str, list[Cell]]:
        if step == 0:
            return "base model", cells[Variant(0, 1.0)]
        name = f"step {step}{' (best)' if step == best else ''}"
        return name if scales == [1] else f"{name}, scale {scale:g}", cells[Variant(step, scale)]

    with atomic(path) as partial:
        comparison_grid([[labelled(step, scale) for step in steps] for scale in scales]).save(partial, "PNG")
    return path


def added_lora(lora: str | Mapping[str, Any], qkv: Qkv | None) -> FrozenAdapterConfig:
    keys = lora if isinstance(lora, Mapping) else {"path": lora}
    with under("loras"):
        return build(FrozenAdapterConfig, {"use": "validation", "qkv": qkv, **keys})


def unused(root: Path) -> Path:
    """Choose a new numbered folder, so that earlier samples stay."""
    return next(path for number in itertools.count(1) if not (path := root / f"{number:03d}").exists())
