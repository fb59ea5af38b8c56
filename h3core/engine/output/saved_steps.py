"""Find the steps that a run has saved, their files, and the best of them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from h3core.custom_modules.lora.adapters import lora_path
from h3core.engine.config import RunConfig
from h3core.engine.output.checkpoints import all_checkpoints, numbered, step_of
from h3core.engine.output.export import comfyui_name, exported_step
from h3core.evaluation.best_step import Verdict, judge
from h3core.evaluation.damage import CLASS_DATASET, Protection, protection_in_run
from h3core.evaluation.history import read_history
from h3core.evaluation.report import REPORT_FILE
from h3core.reporting.run_log import LOG_FILE
from h3core.weights.lora_file import COMFYUI_FILE

RUN_FILES = {"config": "config.yaml", "report": REPORT_FILE, "log": LOG_FILE, "model_card": "README.md"}
RUN_FILES |= {"metrics": "metrics.jsonl", "validation_metrics": "validation/metrics.jsonl"}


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
        files[f"For ComfyUI{which}"] = comfyui_file(folder, plain, name, step)
        files[f"For diffusers{which}"] = plain
    return files


def files_of_run(config: RunConfig, folder: Path, saved: Mapping[int, Path], best: int | None) -> dict[str, Any]:
    """List the run's files that exist, under the names that results.json has for them."""

    def of_result(place: Path, step: int) -> dict[str, Any]:
        loras = {name: path for name in config.exported_adapters() if (path := lora_path(place, name)).is_file()}
        comfyui = {name: comfyui_file(folder, path, name, step) for name, path in loras.items()}
        return {"loras": loras, "comfyui_loras": comfyui} if config.lora else {}

    files: dict[str, Any] = {name: folder / file for name, file in RUN_FILES.items() if (folder / file).exists()}
    if checkpoints := all_checkpoints(folder / "checkpoints"):
        files["checkpoint"] = checkpoints[-1]
    if (folder / config.partition).is_dir():
        files["transformer"] = folder / config.partition
    files |= of_result(folder, 0) | {"steps": {str(step): path for step, path in saved.items()}}
    return files | ({"best": {"folder": saved[best], **of_result(saved[best], best)}} if best else {})


def comfyui_file(folder: Path, plain: Path, adapter: str, step: int) -> Path:
    """Find the ComfyUI file beside a LoRA: the one that is named by run and step, if there is one."""
    named = plain.with_name(comfyui_name(folder, adapter, step))
    return named if named.is_file() else plain.with_name(COMFYUI_FILE)


def verdict_on(config: RunConfig, folder: Path) -> Verdict:
    """Pick a run's best step, for commands that build no trainers."""
    return judge(read_history(folder / "validation"), saved_steps(config, folder), protections_by_config(config))


def protections_by_config(config: RunConfig) -> dict[str, Protection]:
    """Read from the config the protections that the best step depends on, for commands that build no trainers."""
    protection = protection_in_run([], [part for cfg in config.trainers for part in cfg.configured_components()])
    return {prefix + trainer.name: protection for trainer in config.trainers for prefix in ("", CLASS_DATASET)}
