"""Use a run's LoRAs with the other of H3's two transformers, whose attention and MLP weights are nearly the same."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from h3core.custom_modules.lora.adapters import lora_path
from h3core.data.config import TASK_KEYS
from h3core.engine.config import RunConfig, default_values
from h3core.errors import ConfigError, suggest
from h3core.weights.lora_file import PARTITION_NAMES, is_shared_by_partitions
from h3core.weights.shards import open_weights

logger = logging.getLogger(__name__)

Partition = Literal["fl2va", "ref2va", "transformer", "transformer_ref"]
KEY = "--partition"


def folder_of(partition: str) -> str:
    """Give a partition's folder in a checkpoint, for any of its names."""
    if partition not in PARTITION_NAMES:
        raise ConfigError(KEY, f"there is no partition {partition!r}. {suggest(partition, PARTITION_NAMES)}")
    return PARTITION_NAMES[partition]


def switch_partition(run: RunConfig, partition: str) -> None:
    """Give the trainers the other partition's task, and take away what belongs to the one that was trained."""
    if run.lora is None:
        raise ConfigError(KEY, "a full fine-tune is one partition's weights. Use `h3core lora extract` to get a LoRA.")
    for cfg in run.trainers:
        defaults = default_values(type(cfg))
        for key in (*TASK_KEYS, "validation_prompts", "validation_held_out", "health_prompts"):
            if key in defaults:
                setattr(cfg, key, defaults[key])
        cfg.task = "ref2va" if partition == "transformer_ref" else "t2va"


def check_loras_fit(run: RunConfig, saved: Iterable[Path]) -> None:
    """Refuse LoRAs of the other partition, if they adapt a layer in which the two differ."""
    for path in (lora_path(folder, name) for folder in saved for name in run.exported_adapters()):
        foreign = [key for key in open_weights(path) if not key.startswith(f"{run.partition}.")]
        for key in (key for key in foreign if not is_shared_by_partitions(key)):
            layer = key.partition(".")[2].rpartition(".lora_")[0]
            problem = f"{path} adapts {layer}, and only the attention and MLP layers are alike in the two partitions."
            raise ConfigError(
                KEY, f"{problem} Train without that layer in lora.target_modules, or train for {run.partition}."
            )
        if foreign:
            logger.info("%s was trained on the other partition, and is used with %s.", path, run.partition)
