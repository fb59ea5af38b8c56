"""Find the steps that a run has saved, their files, and the best of them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from h3core.engine.config import RunConfig
from h3core.engine.output.checkpoints import numbered, step_of
from h3core.engine.output.export import comfyui_name, exported_step, lora_path
from h3core.evaluation.best_step import BestStep, by_step, pick_best_step
from h3core.evaluation.damage import Protection, protection_in_run
from h3core.reporting.metrics import MetricsFile
from h3core.weights.lora_file import COMFYUI_FILE


def saved_steps(config: RunConfig, folder: Path) -> dict[int, Path]:
    """Find the folder of each step that can be sampled: its LoRAs, or a full fine-tune's export or checkpoint."""
    places = ["loras"] if config.lora else ["checkpoints", "exports"]
    saved = {step_of(path): path for place in places for path in numbered(folder / place)}
    if config.lora is None and (step := exported_step(config, folder)):
        saved[step] = folder / config.partition
    return dict(sorted(saved.items()))


def files_of_step(config: RunConfig, folder: Path, step: int, saved: Path) -> dict[str, Path]:
    """List the files that a user needs of a step whose result is in `saved`, by what each is for."""
    if config.lora is None:
        is_checkpoint = saved.parent.name == "checkpoints"
        return {"The checkpoint, which `h3core export --step best` exports" if is_checkpoint else "The export": saved}
    files, adapters = {}, config.exported_adapters()
    for name in adapters:
        which = f" ({name})" if len(adapters) > 1 else ""
        plain = lora_path(saved, name)
        named = plain.with_name(comfyui_name(folder, name, step))
        files[f"For ComfyUI{which}"] = named if named.is_file() else plain.with_name(COMFYUI_FILE)
        files[f"For diffusers{which}"] = plain
    return files


def best_step(config: RunConfig, folder: Path, protections: Mapping[str, Protection]) -> BestStep | None:
    """Pick the run's best step. Return None until a saved step has been measured."""
    health = by_step(MetricsFile(folder / "validation" / "metrics.jsonl").read())
    return pick_best_step(health, saved_steps(config, folder), protections)


def protections_by_config(config: RunConfig) -> dict[str, Protection]:
    """Read from the config the protections that the best step depends on, for commands that build no trainers."""
    protection = protection_in_run([], [part for cfg in config.trainers for part in cfg.configured_components()])
    return {prefix + trainer.name: protection for trainer in config.trainers for prefix in ("", "regularisation/")}
