"""A run's settings as dotted keys: which of them decide the training, and whether two values are the same."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from h3core.config.flat import flatten
from h3core.config.interpolation import map_values
from h3core.config.schema import to_plain
from h3core.engine.config import RunConfig, default_values
from h3core.engine.output.home import read_home
from h3core.trainers.trainer_config import TrainerConfig

# Our keys that leave the trained weights as they are, by how their names start. All keys of a subclass count.
NEUTRAL_KEYS = (
    *("output_dir", "cache_dir", "checkpoint", "resume_from", "report_to", "tracker_", "wandb", "push_to_hub", "hub_"),
    *("gradient_checkpointing", "parallel", "max_dropped_steps", "budget_gib", "host_budget", "pinned_budget", "keep"),
    *("offload_", "stream_blocks", "compile", "validation_", "health_", "dataloader_", "debug", "strict"),
    *("likeness_", "comfyui_", "check_base"),
)
TRAINER_KEYS = {field.name for field in dataclasses.fields(TrainerConfig)}
ALWAYS_NOTABLE = re.compile(r"seed|max_train_steps|lora\.rank|optimizer\.learning_rate|.*\.(resolution|num_frames)")


def is_neutral(prefix: str, key: str) -> bool:
    is_ours = key in TRAINER_KEYS if re.fullmatch(r"trainers\.\d+\.", prefix) else prefix in ("", "memory.")
    return is_ours and key.startswith(NEUTRAL_KEYS)


def training_settings(config: RunConfig) -> dict[str, Any]:
    return flatten(to_plain(config), is_neutral)


def default_settings(config: RunConfig) -> dict[str, Any]:
    return flatten(default_values() | {"trainers": [default_values(type(trainer)) for trainer in config.trainers]})


def notable_settings(config: RunConfig) -> dict[str, Any]:
    """List the settings that differ from their defaults, and the few that matter in every run."""
    defaults = default_settings(config)
    return {
        key: value
        for key, value in flatten(to_plain(config)).items()
        if (value != defaults.get(key) and value not in (None, [], {})) or ALWAYS_NOTABLE.fullmatch(key)
    }


def changed_settings(
    config: RunConfig, now: Mapping[str, Any], before: Mapping[str, Any], ran_in: str
) -> dict[str, str]:
    """Describe each setting that differs from what a run in the folder `ran_in` has recorded."""
    changes, defaults = {}, default_settings(config)
    for key in dict.fromkeys([*now, *before]):
        old, new = before.get(key), now.get(key)
        # An earlier version lacks the keys that came later, and did not record any key with a neutral name.
        may_be_unrecorded = new in ([], defaults.get(key)) or any(
            part.startswith(NEUTRAL_KEYS) for part in key.split(".")[:3]
        )
        if not (may_be_unrecorded and key not in before) and not is_same_setting(old, ran_in, new, config.output_dir):
            changes[key] = f"{key} was {old!r:.80}, and is {new!r:.80}"
    return changes


def is_same_setting(saved: Any, saved_in: str, value: Any, output_dir: str) -> bool:
    """Whether a value is the one saved by the run in `saved_in`.

    A path is, if it has moved along with the run, or if one is a bundle's copy of the other.
    """
    if saved == value:
        return True
    home = read_home(Path(output_dir))
    saved, value = (map_values(side, lambda part, _: home.original_path(part)) for side in (saved, value))
    return is_same_place(saved, saved_in, value, output_dir)


def is_same_place(saved: Any, saved_in: str, value: Any, output_dir: str) -> bool:
    if isinstance(saved, dict) and isinstance(value, dict):  # an earlier version lacks the keys that came later
        return all(is_same_place(saved[key], saved_in, value.get(key), output_dir) for key in saved) and not any(
            value[key] for key in value.keys() - saved.keys()
        )
    if isinstance(saved, list) and isinstance(value, list) and len(saved) == len(value):
        return all(is_same_place(old, saved_in, new, output_dir) for old, new in zip(saved, value, strict=True))
    return bool(saved == value or seen_from(saved_in, saved) == seen_from(output_dir, value))


def moved_paths(config: RunConfig, state: Mapping[str, Any]) -> dict[str, str]:
    """Find the paths in a checkpoint's `state` that have moved along with the run, and where each is now."""
    identity, recorded = state["identity"], state.get("provenance", {}).get("settings", {})
    saved, used = set[Any](), set[Any]()
    map_values([identity, recorded], lambda value, _: saved.add(value))
    map_values(to_plain(config), lambda value, _: used.add(value))
    now = {seen_from(config.output_dir, value): value for value in used}
    places = {old: seen_from(identity["output_dir"], old) for old in saved - used}
    return {old: now[place] for old, place in places.items() if isinstance(place, Path) and place in now}


def seen_from(folder: str, value: Any) -> Any:
    """Make a path relative to `folder`. Other values stay as they are."""
    if isinstance(value, str) and os.path.isabs(value) and Path(value).drive == Path(folder).drive:
        return Path(os.path.relpath(value, folder))
    return value
