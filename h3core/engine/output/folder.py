"""The output folder: who may write to it, and whether a run there can be continued."""

from __future__ import annotations

import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from h3core.config.flat import flatten
from h3core.config.schema import to_plain
from h3core.config.text import to_yaml
from h3core.custom_modules.lora.adapters import lora_path
from h3core.data.cache.store import Cache
from h3core.engine.config import RunConfig, load_config
from h3core.engine.output import requests
from h3core.engine.output.checkpoints import CONFIGURED, Checkpoint, is_unnamed, numbered, step_of
from h3core.engine.output.home import HOME_FILE, TRANSFORMER_KEYS, read_home, write_home
from h3core.engine.output.marker import HUB_COMMITS, RUN_MARKER, is_run_folder, read_record
from h3core.engine.output.settings import is_same_setting
from h3core.errors import ConfigError
from h3core.files import PARTIAL, copy_file, remove, write_json, write_text
from h3core.reporting.side_files import SideFiles
from h3core.trainers.optimizer_config import OptimizerConfig
from h3core.weights.commits import chosen_commits
from h3core.weights.lora_file import COMFYUI_FILE, EXTRA_FILE, LORA_FILE
from h3core.weights.pretrained import PARTITIONS

logger = logging.getLogger(__name__)

RUN_VERSION = 1
OF_THE_OUTPUT = re.compile(r"(^|\.)(validation|health|likeness|comfyui)_")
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
    lock = FileLock(folder / requests.LOCK_FILE)
    try:
        lock.acquire(timeout=0.5)  # the page of `h3core ui` takes it for a moment to look
    except Timeout:
        raise ConfigError("output_dir", f"another run is using {folder}. Stop it, or choose another folder.") from None
    try:
        for request in (requests.STOP, requests.SAMPLE):  # they were meant for an earlier process
            requests.take(folder, request)
        yield
    finally:
        lock.release()


def begin(config: RunConfig, step: int, finished: bool) -> str:
    """Mark the folder, clear what a killed run left half written, and write the config. Returns the run's id."""
    folder = Path(config.output_dir)
    marker = {"format_version": RUN_VERSION, "id": uuid.uuid4().hex[:12]} | read_record(folder / RUN_MARKER)
    if step == 0:  # or wandb would go on showing the curves of an earlier attempt
        marker["id"] = uuid.uuid4().hex[:12]
    marker |= {"output_dir": config.output_dir, HUB_COMMITS: chosen_commits()}
    write_json(folder / RUN_MARKER, marker if finished else marker | {"result": None})
    if (cache := Cache(config.cache_dir)).bundle and not (folder / HOME_FILE).exists():
        write_home(folder, read_home(cache.bundle_folder))
    for leftover in [*folder.glob(f".*{PARTIAL}"), *(p for n in OUR_NAMES for p in (folder / n).rglob(f".*{PARTIAL}"))]:
        if not is_unnamed(leftover):
            remove(leftover)
    if finished and (folder / "config.yaml").exists():  # it goes on describing what was trained
        limit = "max_train_hours" if step < config.max_train_steps else "max_train_steps"
        logger.info("This run has already finished. Raise %s to continue, or choose another output_dir.", limit)
        warn_of_unused_changes(config)
    else:
        with SideFiles().writing(folder / "config.yaml"):
            write_text(folder / "config.yaml", config_text(config))
    return str(marker["id"])


def warn_of_unused_changes(config: RunConfig) -> None:
    """Name the changed keys that would have changed a finished run's samples, metrics or files."""
    try:
        before = flatten(to_plain(load_config(Path(config.output_dir, "config.yaml"))))
    except ConfigError:
        return
    now = flatten(to_plain(config))
    if keys := [key for key in now if OF_THE_OUTPUT.search(key) and now[key] != before.get(key)]:
        fix = "To use them on its result, see `h3core sample`, `evaluate`, and `convert --dtype`."
        logger.warning("The run has finished, so these changes have no effect: %s. %s", ", ".join(keys), fix)


def config_text(config: RunConfig) -> str:
    """Write the config as YAML. A trainer's seed that comes from the run's is left unset, so a copy can change it."""
    values = to_plain(config)
    for index, trainer in enumerate(values["trainers"]):
        trainer["seed"] = None if trainer["seed"] == config.seed + index else trainer["seed"]
    return to_yaml(values)


def note(config: RunConfig, **steps: int | None) -> None:
    """Record steps in the marker: `result` (its export is complete), `first_save` (its checkpoint is being written),
    or `unsaved_loras` (the last one that wrote LoRAs before the first regular checkpoint). `guides` says whether
    any are trained with.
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
            copy_file(copy, folder / place)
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


def check_nothing_is_lost(config: RunConfig) -> None:
    """Refuse to start from step 0 in a folder that has results, unless they are from before any regular checkpoint."""
    folder = Path(config.output_dir)
    results = [name for name in (LORA_FILE, "adapters", *PARTITIONS) if (folder / name).exists()]
    marker = read_record(folder / RUN_MARKER)
    last_unsaved = max(marker.get(key) or 0 for key in ("first_save", "unsaved_loras"))
    if any(step_of(path) > last_unsaved for path in numbered(folder / "loras")):
        results.append("loras")
    if results:
        fix = "Choose another folder. To continue training a LoRA, set lora.path to it."
        raise ConfigError("output_dir", f"{folder} has a result ({results[0]}) but no checkpoint to resume. {fix}")


def check_continues(config: RunConfig, checkpoint: Checkpoint) -> None:
    fix = "Change it back, or choose another output_dir."
    in_version_1 = {f"trainers.{index}.optimizer": "the run's" for index in range(len(config.trainers))}
    saved = in_version_1 | checkpoint.state["identity"]
    # A base that is known by its fingerprint, in the checkpoint or in a bundle, may be at another path.
    knows_base = "provenance" in checkpoint.state or bool(read_home(Path(config.output_dir)).settings)
    for key, value in identity(config).items():
        if key == "output_dir" or key not in saved or (key in TRANSFORMER_KEYS and knows_base):
            continue
        if not is_same_setting(saved[key], saved["output_dir"], value, config.output_dir):
            raise ConfigError(key, f"is {value!r}, but {checkpoint.folder} was trained with {saved[key]!r}. {fix}")
    if checkpoint.step > config.max_train_steps:
        raise ConfigError(
            "max_train_steps", f"is {config.max_train_steps}, but {checkpoint.folder} is from a later step. {fix}"
        )
