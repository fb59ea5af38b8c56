"""Make sure that each override of `sample` and `evaluate` has an effect."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from h3core.config.flat import flatten
from h3core.config.schema import to_plain
from h3core.data.config import DataConfig
from h3core.engine.config import TRAINERS, RunConfig, load_config
from h3core.engine.output.home import WEIGHT_KEYS
from h3core.engine.output.settings import NEUTRAL_KEYS
from h3core.errors import ConfigError

logger = logging.getLogger(__name__)

# The keys that sampling reads, by how their names start.
OF_THE_RUN = (*WEIGHT_KEYS, "transformer_qkv", "output_dir", "cache_dir", "mixed_precision", "memory.", "frozen_")
OF_A_TRAINER: tuple[str, ...] = (
    "validation_",
    "attn_config",
    "objectives",
    "name",
    "trainer_name",
    "task",
    "guide_sound",
)
OF_A_TRAINER += ("reference_sizes", "reference_image_", "reference_video_")
MEASURING = ("health_", "likeness_")
WITH_DATA: tuple[str, ...] = (
    *(field.name for field in dataclasses.fields(DataConfig)),
    "noise",
    "still_noise",
    "guidance_loss_scale",
)
WITH_DATA += ("file_name", "manifest_path")
NEVER = ("validation_interval", "attn_config.routing", "memory.offload_optimizer")
HINTS = {
    "seed": " To sample with another seed, use --seed.",
    "resolution": " Set validation_resolution instead.",
    "num_frames": " Set validation_num_frames instead.",
}


def overridden(run: RunConfig, without_overrides: Callable[[], RunConfig]) -> dict[str, Any]:
    """Find the settings that the overrides have changed. A config that is incomplete without them has none."""
    try:
        before = flatten(to_plain(without_overrides()))
    except ConfigError:
        return {}
    return {key: value for key, value in flatten(to_plain(run)).items() if value != before.get(key)}


def own_name(key: str) -> str:
    return key.split(".", 2)[2] if key.startswith("trainers.") else key


def asks_to_measure(changes: dict[str, Any]) -> bool:
    return any(own_name(key).startswith(MEASURING) and value for key, value in changes.items())


def check_overrides(
    run: RunConfig, folder: Path, changes: dict[str, Any], prompts: Sequence[Any], measures: bool
) -> None:
    """Refuse a change that sampling would ignore, unless it only repeats what the run in `folder` was trained with."""
    for key, value in changes.items():
        if prompts and value and own_name(key) in ("validation_prompts", "validation_held_out"):
            raise ConfigError(key, "would be replaced by the prompts that you gave. Remove one of the two.")
    if "output_dir" in changes and Path(run.output_dir) != folder:  # the run was given by its folder
        raise ConfigError(
            "output_dir", "names the run, which you gave already. To put the samples elsewhere, use --output."
        )
    ignored = [key for key, value in changes.items() if not has_effect(run, key, value, measures)]
    if ignored and not (folder / "config.yaml").is_file():
        logger.warning("These settings are for training, and have no effect on the samples: %s.", ", ".join(ignored))
    elif ignored:
        trained = flatten(to_plain(load_config(folder / "config.yaml")))
        for key in (key for key in ignored if changes[key] != trained.get(key)):
            problem = f"is for training, and has no effect on the samples of {folder}. Remove it."
            raise ConfigError(key, problem + HINTS.get(own_name(key), ""))


def has_effect(run: RunConfig, key: str, value: Any, measures: bool) -> bool:
    name = own_name(key)
    if name.startswith(NEUTRAL_KEYS) and not value:  # it turns off what sampling may not do anyway
        return True
    if name.startswith(NEVER):
        return False
    if name == key:
        return key.startswith(OF_THE_RUN) or (key == "seed" and any(reads_data(t, measures) for t in run.trainers))
    trainer = run.trainers[int(key.split(".")[1])]
    if name.startswith((*OF_A_TRAINER, *MEASURING)) or trainer.trainer_name not in TRAINERS:  # it may read any key
        return True
    is_the_size = name in ("resolution", "num_frames") and getattr(trainer, f"validation_{name}") is None
    return is_the_size or (name.startswith(WITH_DATA) and reads_data(trainer, measures))


def reads_data(trainer: Any, measures: bool) -> bool:
    return measures or trainer.trainer_name not in ("audio_video", "video_only") or bool(trainer.validation_held_out)
