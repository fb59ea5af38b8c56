"""Train a config with several values of a key, one after another, and compare the runs."""

from __future__ import annotations

import gc
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from h3core.config.flat import flatten
from h3core.config.schema import to_plain
from h3core.config.text import parse_value
from h3core.custom_modules.parallel.collectives import largest
from h3core.engine.compare import COMPARISON_FILE, compare
from h3core.engine.config import ConfigSource, RunConfig, load_config
from h3core.engine.launch import launched_processes, load_launched_config
from h3core.engine.loop import Callback, Progress
from h3core.engine.run import TrainResult, train
from h3core.errors import ConfigError, H3Error
from h3core.evaluation.status import read_results
from h3core.files import digest
from h3core.reporting.console import is_first_process

logger = logging.getLogger(__name__)

KEY = "--sweep"
MOST_RUNS = 100
SHARED_KEYS = ("output_dir", "cache_dir")


@dataclass(frozen=True)
class SweepResult:
    """How `sweep` ended. Its runs are listed under their folders' names."""

    runs: dict[str, TrainResult]  # those that completed, and one that was stopped
    errors: dict[str, str]  # of those that failed
    page: Path | None  # the comparison; None if no run has begun
    stopped: bool  # before its end; the same call resumes it


def sweep(
    config: ConfigSource,
    values: Mapping[str, Sequence[Any]],
    overrides: Sequence[str] = (),
    *,
    callback: Callback | None = None,
    on_start: Callable[[], object] | None = None,
    should_stop: Callable[[], bool] | None = None,
) -> SweepResult:
    """Train once for each combination of `values`, in folders under `output_dir`, and write a page that compares them.

    `values` has a list for each key, as in {"optimizer.learning_rate": [1e-4, 3e-4]}. A run that fails does not end
    the sweep. `callback` and `on_start` are those of each `train`. `should_stop` is asked between the runs.
    """
    configs = configs_of(config, values, overrides)
    runs, errors, stopped = dict[str, TrainResult](), dict[str, str](), False

    def watch(progress: Progress) -> None:
        nonlocal stopped
        if callback:
            callback(progress)
        stopped = stopped or progress.stop_requested

    for number, (name, own) in enumerate(configs.items(), 1):
        logger.info("Run %d of %d: %s", number, len(configs), name)
        try:
            runs[name] = train(own, callback=watch, on_start=on_start)
        except H3Error as error:
            if launched_processes() > 1:  # the others may be anywhere
                raise
            errors[name] = str(error)
            logger.error("The run %s has failed, and the sweep goes on: %s", name, error)
        gc.collect()  # the next run needs this one's memory
        is_complete = number == len(configs) and name in runs and runs[name].status == "completed"
        if stopped := any(largest([stopped or bool(should_stop and should_stop())])) and not is_complete:
            break
    folders = [Path(own.output_dir) for own in configs.values()]
    begun = [folder for folder in folders if read_results(folder)]
    page = Path(os.path.commonpath([folder.parent for folder in folders]), COMPARISON_FILE) if begun else None
    if page and is_first_process():
        compare(begun, page)
    return SweepResult(runs, errors, page, stopped)


def configs_of(
    source: ConfigSource, values: Mapping[str, Sequence[Any]], overrides: Sequence[str]
) -> dict[str, RunConfig]:
    """Build and check every run's config before the first one starts."""
    for key, own in values.items():
        if key in SHARED_KEYS:
            raise ConfigError(KEY, f"{key} cannot be swept: the runs get their own folders, and share one cache.")
        if isinstance(own, str) or len(own) < 2:
            raise ConfigError(KEY, f"{key} needs at least two values, as in {key}=a,b.")
        if any(override.partition("=")[0] == key for override in overrides):
            raise ConfigError(KEY, f"{key} is also set by an override. Remove one of the two.")
    if not values or (count := math.prod(map(len, values.values()))) > MOST_RUNS:
        raise ConfigError(KEY, f"makes {count:,} runs; the limit is {MOST_RUNS}." if values else "names no key.")
    configs: dict[str, RunConfig] = {}
    seen: dict[str, str] = {}
    for combination in itertools.product(*values.values()):
        texts = {key: as_text(value) for key, value in zip(values, combination, strict=True)}
        chosen = [f"{key}={text}" for key, text in texts.items()]
        config = load_launched_config(source, [*overrides, *chosen])
        if (settings := digest(flatten(to_plain(config)))) in seen:
            raise ConfigError(KEY, f"{seen[settings]} and {' '.join(chosen)} give the same run. Remove one.")
        seen[settings], name = " ".join(chosen), "_".join(itertools.starmap(folder_name, texts.items()))
        configs[name] = as_member(config, name)
    return configs


def as_text(value: Any) -> str:
    return os.fspath(value) if isinstance(value, str | os.PathLike) else json.dumps(value)


def folder_name(key: str, text: str) -> str:
    """Name a run by its value, as in `learning_rate-0.001`. A value that is not fit for a name gets a hash too."""
    value = parse_value(text)
    text = repr(value) if isinstance(value, float) else text
    fit = re.sub(r"[^a-z0-9_.+-]+", "_", text.lower()).strip("._")[-40:]
    name = f"{re.sub(r'[^A-Za-z0-9_]', '_', key.rpartition('.')[2])}-{fit}"
    return name if fit == text else f"{name}-{digest(text)[:6]}"


def as_member(config: RunConfig, name: str) -> RunConfig:
    """Give a run its own folder, and its own name wherever the runs would overwrite each other."""
    root = Path(config.output_dir)
    config.output_dir = str(root / name)
    if config.push_to_hub:
        config.hub_model_id = f"{config.hub_model_id or root.name}-{name.replace('+', '')}"
    if "wandb" in config.report_to:
        config.wandb.name = config.wandb.name and f"{config.wandb.name}-{name}"
        config.wandb.group = config.wandb.group or root.name
    return load_config(config)
