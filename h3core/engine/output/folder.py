"""The output folder: who may write to it, and whether a run there can be continued."""

from __future__ import annotations

import itertools
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from h3core.config.schema import to_plain
from h3core.config.text import to_yaml
from h3core.engine.config import RunConfig
from h3core.engine.output.checkpoints import CONFIGURED, Checkpoint, is_unnamed, numbered, step_of
from h3core.engine.output.export import lora_path
from h3core.engine.output.marker import HUB_COMMITS, RUN_MARKER, is_run_folder, read_record
from h3core.errors import ConfigError
from h3core.files import PARTIAL, atomic, remove, rename, write_json, write_text
from h3core.reporting.side_files import SideFiles
from h3core.trainers.optimizer_config import OptimizerConfig
from h3core.weights.commits import chosen_commits
from h3core.weights.lora_file import COMFYUI_FILE, EXTRA_FILE, LORA_FILE
from h3core.weights.pretrained import PARTITIONS

logger = logging.getLogger(__name__)

RUN_VERSION = 1
OUR_NAMES = (
    *("config.yaml", "metrics.jsonl", "report.html", LORA_FILE, EXTRA_FILE, COMFYUI_FILE),
    *(*PARTITIONS, "loras", "adapters", "attn_configs", "checkpoints", "validation"),
)


def check_folder(config: RunConfig) -> None:
    for key in ("output_dir", "cache_dir"):
        if (path := getattr(config, key)) is not None:
            nearest = next(folder for folder in (Path(path), *Path(path).parents) if os.path.exists(folder))
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise ConfigError(key, f"{nearest} is not a folder that you can write to. Choose another.")
    folder = Path(config.output_dir)
    taken = [name for name in OUR_NAMES if (folder / name).exists()]
    if taken and not is_run_folder(folder):
        raise ConfigError(
            "output_dir", f"{folder} contains {taken[0]}, which h3core did not write. Choose another folder."
        )


@contextmanager
def owning(config: RunConfig) -> Iterator[None]:
    """Lock the output folder. The system frees the lock when its process dies, so a dead run never blocks the next."""
    folder = Path(config.output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ConfigError("output_dir", f"another run is using {folder}. Stop it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


def begin(config: RunConfig, finished: bool) -> str:
    """Mark the folder, clear what a killed run left half written, and write the config. Returns the run's id."""
    folder = Path(config.output_dir)
    marker = {"format_version": RUN_VERSION, "id": uuid.uuid4().hex[:12]} | read_record(folder / RUN_MARKER)
    marker |= {"output_dir": config.output_dir, HUB_COMMITS: chosen_commits()}
    write_json(folder / RUN_MARKER, marker if finished else marker | {"result": None})
    for leftover in [*folder.glob(f".*{PARTIAL}"), *(p for n in OUR_NAMES for p in (folder / n).rglob(f".*{PARTIAL}"))]:
        if not is_unnamed(leftover):
            remove(leftover)
    if finished and (folder / "config.yaml").exists():  # it goes on describing what was trained
        limit = "max_train_steps and max_train_hours" if config.max_train_hours else "max_train_steps"
        logger.info("This run has already finished. Raise %s to continue, or choose another output_dir.", limit)
    else:
        with SideFiles().writing(folder / "config.yaml"):
            write_text(folder / "config.yaml", config_text(config))
    return str(marker["id"])


def config_text(config: RunConfig) -> str:
    """Write the config as YAML. A trainer's seed that comes from the run's is left unset, so a copy can change it."""
    values = to_plain(config)
    for index, trainer in enumerate(values["trainers"]):
        trainer["seed"] = None if trainer["seed"] == config.seed + index else trainer["seed"]
    return to_yaml(values)


def note(config: RunConfig, **steps: int | None) -> None:
    """Record steps in the marker: `result` (its export is complete), `first_save` (its checkpoint is being written),
    or `unsaved_loras` (the last one that wrote LoRAs before the first checkpoint).
    """
    marker = Path(config.output_dir, RUN_MARKER)
    write_json(marker, read_record(marker) | steps)


def recover_result(config: RunConfig, step: int) -> bool:
    """Whether the last step's export is there. LoRA files that were taken away come back from that step's copies."""
    folder = Path(config.output_dir)
    if read_record(folder / RUN_MARKER).get("result") != step:
        return False
    places = [lora_path(Path(), name) for name in config.exported_adapters()]
    places += [place.with_name(COMFYUI_FILE) for place in places]
    for place in places:
        if not (folder / place).exists() and (copy := folder / "loras" / f"step-{step}" / place).is_file():
            with atomic(folder / place) as partial:
                shutil.copyfile(copy, partial)
    return any((folder / place).exists() for place in places or [Path(config.partition)])


def identity(config: RunConfig) -> dict[str, Any]:
    """Collect the settings that must stay the same when a run is resumed. Any other may change."""
    values: dict[str, Any] = {
        "output_dir": config.output_dir,  # what other paths are compared from, if the project has moved
        "pretrained_model_name_or_path": config.pretrained_model_name_or_path,
        "revision": config.revision,
        "transformer_path": config.transformer_path,
        "transformer_qkv": config.transformer_qkv,
        "trainers.0.task": "ref2va" if config.partition == "transformer_ref" else "t2va or fl2va",
        "seed": config.seed,
        "trainable_modules": config.trainable_modules,
        **optimizer_identity("optimizer", config.optimizer),
        "lora": config.lora is not None,
        "adapters": sorted(config.adapters_in_use()),
        "trainers": [f"{trainer.name} ({trainer.trainer_name})" for trainer in config.trainers],
    }
    for name, lora in config.adapters_in_use().items():
        section = "lora" if lora is config.lora else f"adapters.{name}"
        values |= {f"{section}.{key}": value for key, value in to_plain(lora).items()}
        values[f"{section}.alpha"] = lora.alpha or lora.rank
    for index, trainer in enumerate(config.trainers):
        values |= {f"trainers.{index}.{key}": getattr(trainer, key) for key in ("dataset_name", "seed")}
        values[f"trainers.{index}.optimizer"] = "its own" if trainer.optimizer else "the run's"
        if trainer.optimizer:
            values |= optimizer_identity(f"trainers.{index}.optimizer", trainer.optimizer)
    return values


def optimizer_identity(section: str, config: OptimizerConfig) -> dict[str, Any]:
    # The options' values may change, but turning one on or off, such as amsgrad, changes what the state contains.
    options = {key for key, value in config.options.items() if value} - CONFIGURED
    return {f"{section}.name": config.name, f"{section}.options": sorted(options)}


def check_nothing_is_lost(config: RunConfig) -> Path | None:
    """Refuse to start from step 0 in a folder that has results, unless the same run stopped before a checkpoint.

    Another run that stopped so early may have left the LoRAs of its validations. Then their folder is returned.
    """
    folder = Path(config.output_dir)
    results = [name for name in (LORA_FILE, "adapters", *PARTITIONS, "loras") if (folder / name).exists()]
    earlier = folder / "config.yaml"
    same_run = earlier.exists() and earlier.read_text(encoding="utf-8", errors="replace") == config_text(config)
    marker = read_record(folder / RUN_MARKER)
    last_unsaved = max(marker.get(key) or 0 for key in ("first_save", "unsaved_loras"))
    are_unsaved = results == ["loras"] and all(step_of(path) <= last_unsaved for path in numbered(folder / "loras"))
    if are_unsaved and not same_run and marker.get("unsaved_loras"):
        return folder / "loras"
    if results and not (same_run and are_unsaved):
        fix = "Choose another folder. To continue training a LoRA, set lora.path to it."
        raise ConfigError("output_dir", f"{folder} has a result ({results[0]}) but no checkpoint to resume. {fix}")
    return None


def set_aside(loras: Path) -> None:
    """Keep an earlier attempt's LoRAs apart from those of the run that starts now."""
    places = (loras.with_name(f"earlier-loras-{number}") for number in itertools.count(1))
    place = next(path for path in places if not path.exists())
    rename(loras, place)
    logger.warning("An earlier run here ended before its first checkpoint. Its LoRAs are now in %s.", place)


def seen_from(folder: str, value: Any) -> Any:
    """Make a path relative to `folder`. Other values stay as they are."""
    if isinstance(value, str) and os.path.isabs(value) and Path(value).drive == Path(folder).drive:
        return Path(os.path.relpath(value, folder))
    return value


def is_same_setting(saved: Any, saved_in: str, value: Any, output_dir: str) -> bool:
    """Whether a value is the one saved by the run in `saved_in`. A path is, if it has moved along with the run."""
    if isinstance(saved, list) and isinstance(value, list) and len(saved) == len(value):
        return all(is_same_setting(old, saved_in, new, output_dir) for old, new in zip(saved, value, strict=True))
    return bool(saved == value or seen_from(saved_in, saved) == seen_from(output_dir, value))


def check_continues(config: RunConfig, checkpoint: Checkpoint) -> None:
    fix = "Change it back, or choose another output_dir."
    in_version_1 = {f"trainers.{index}.optimizer": "the run's" for index in range(len(config.trainers))}
    saved = in_version_1 | checkpoint.state["identity"]
    for key, value in identity(config).items():
        if key == "output_dir" or key not in saved:
            continue
        if not is_same_setting(saved[key], saved["output_dir"], value, config.output_dir):
            raise ConfigError(key, f"is {value!r}, but {checkpoint.folder} was trained with {saved[key]!r}. {fix}")
    if checkpoint.step > config.max_train_steps:
        raise ConfigError(
            "max_train_steps", f"is {config.max_train_steps}, but {checkpoint.folder} is from a later step. {fix}"
        )
