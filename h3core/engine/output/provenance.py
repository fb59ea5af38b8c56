"""What a run trains on: its base, its items and its settings. A resumed run compares them with the checkpoint's."""

from __future__ import annotations

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from h3core.data.cache.bundled import BUNDLE_FILE
from h3core.data.items import Item
from h3core.engine.config import RunConfig, load_config
from h3core.engine.output.checkpoints import Checkpoint
from h3core.engine.output.home import WEIGHT_KEYS, read_home
from h3core.engine.output.settings import changed_settings, training_settings
from h3core.engine.pace import last_step_of
from h3core.engine.stages.blueprint import Blueprint
from h3core.engine.stages.loading import Assembly
from h3core.errors import ConfigError
from h3core.files import digest
from h3core.weights.source import DiffusersSource

logger = logging.getLogger(__name__)

STRETCH = 2**16  # bytes
MOST_NAMED = 3
LENGTH_KEYS = ("max_train_steps", "max_train_hours")
PROCESSES, DTYPE = "the number of samples that the processes take at once", "the dtype"


def fingerprint(source: DiffusersSource) -> str:
    """Hash a base's weights, no matter how they are split into files.

    It reads small tensors whole, and of large ones the start, the middle and the end: any training or merging changes
    those, and all 62 GiB would take minutes.
    """
    hasher = hashlib.sha256()
    for name in sorted(source.shards):
        data = source.shards[name].flatten().view(torch.uint8).numpy()
        hasher.update(name.encode())
        if len(data) <= 16 * STRETCH:
            hasher.update(data.data)
        else:
            for start in (0, len(data) // 2, len(data) - STRETCH):
                hasher.update(data[start : start + STRETCH].data)
    return hasher.hexdigest()


def describe_items(items: list[Item]) -> dict[str, dict[str, str]]:
    """Describe each item under its file's name, with a short mark for each way in which it can change."""
    described, cuts = {}, Counter[str]()
    for item in items:
        cuts[item.file] += 1
        conditions = [source.id for source in item.conditions]
        conditions += [str((g.frame, g.video and g.video.video_id, g.audio and g.audio.audio_id)) for g in item.guides]
        conditions += [item.inpaint_mask.id] if item.inpaint_mask else []
        described[item.file if cuts[item.file] == 1 else f"{item.file} (cut {cuts[item.file]})"] = {
            "size": f"{item.cut.height}x{item.cut.width}x{item.cut.num_frames}",
            "content": digest(item.video_id, item.audio_id, conditions, item.mask and item.mask.id)[:12],
            "captions": digest(item.captions)[:12],
            "row": digest(item.repeats, item.columns)[:12],
        }
    return described


def describe_training(blueprint: Blueprint) -> dict[str, Any]:
    """Describe the run's settings and its scanned items, as a checkpoint records them."""
    machine = {PROCESSES: blueprint.processes.data_size, DTYPE: str(blueprint.dtype).removeprefix("torch.")}
    return {
        "settings": training_settings(blueprint.config) | machine,
        "items": {trainer.name: describe_items(trainer.survey.train) for trainer in blueprint.trainers},
    }


def provenance_of(assembly: Assembly) -> dict[str, Any]:
    return {"base": fingerprint(assembly.source), **describe_training(assembly.blueprint)}


def check_same_base(config: RunConfig, base: str, checkpoint: Checkpoint) -> None:
    if checkpoint.state.get("provenance", {}).get("base", base) != base:
        fix = "Restore the original weights, or choose another output_dir."
        raise other_weights(config, f"{checkpoint.folder} was trained on. {fix}")


def check_base_of_bundle(blueprint: Blueprint, base: str) -> None:
    if (bundle := blueprint.shared.cache.bundle) and bundle.base not in (None, base):
        fix = f'Use the same weights. To train on these all the same, set "base" to null in {BUNDLE_FILE}.'
        raise other_weights(blueprint.config, f"the bundle was made for. {fix}")


def other_weights(config: RunConfig, ending: str) -> ConfigError:
    key = "transformer_path" if config.transformer_path else "pretrained_model_name_or_path"
    return ConfigError(key, f"{getattr(config, key)} has different weights from those that {ending}")


def changes_since(checkpoint: Checkpoint, config: RunConfig, now: Mapping[str, Any]) -> dict[str, str]:
    """Describe each difference between a checkpoint's training and that of `now`, under its key."""
    before = checkpoint.state.get("provenance") or written_settings(checkpoint)
    if not before:
        return {}
    changes = changed_settings(config, now["settings"], before["settings"], checkpoint.state["identity"]["output_dir"])
    if read_home(Path(config.output_dir)).settings:  # a bundle's weights are at other paths on purpose
        changes = {key: text for key, text in changes.items() if key not in WEIGHT_KEYS}
    if DTYPE not in before["settings"] or DTYPE not in now["settings"]:
        changes = {key: text for key, text in changes.items() if key not in (PROCESSES, DTYPE)}
    for trainer in before.get("items", {}).keys() & now.get("items", {}).keys():
        for change, names in changed_items(before["items"][trainer], now["items"][trainer]).items():
            named = ", ".join(names[:MOST_NAMED]) + (", ..." if len(names) > MOST_NAMED else "")
            changes[f"{trainer}: {change}"] = f"trainer '{trainer}' has {len(names):,} item(s) {change}: {named}"
    return changes


def written_settings(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """A checkpoint of version 1 records no settings, but its run's config has them."""
    try:
        return {"settings": training_settings(load_config(checkpoint.folder.parent.parent / "config.yaml"))}
    except ConfigError:
        return None


def changes_asked_for(checkpoint: Checkpoint, config: RunConfig, now: Mapping[str, Any]) -> dict[str, str]:
    """Describe the changes that make it another training. Its length and the machine do not count."""
    changes = changes_since(checkpoint, config, now)
    return {key: text for key, text in changes.items() if key not in (*LENGTH_KEYS, PROCESSES, DTYPE)}


def check_changes(blueprint: Blueprint, checkpoint: Checkpoint) -> None:
    """State what has changed since a checkpoint. If no step is left to train, a change is refused."""
    config, now = blueprint.config, describe_training(blueprint)
    if checkpoint.step < last_step_of(config, checkpoint.state):
        if changes := changes_since(checkpoint, config, now):
            logger.warning(
                "Since %s, the training has changed:\n  %s", checkpoint.folder, "\n  ".join(changes.values())
            )
    elif asked := changes_asked_for(checkpoint, config, now):
        limit = LENGTH_KEYS[checkpoint.step < config.max_train_steps]
        problem = f"the run in {checkpoint.folder.parent.parent} has finished, so these changes would not be trained:"
        fix = f"Choose another output_dir to train with them from the start, or raise {limit} to go on with them."
        raise ConfigError("output_dir", "\n  ".join([problem, *asked.values()]) + f"\n{fix}")


def changed_items(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[str]]:
    changes = defaultdict(list)
    for name in dict.fromkeys([*now, *before]):
        old, new = before.get(name), now.get(name)
        if old is None or new is None:
            changes["added" if old is None else "lost"].append(name)
            continue
        if old["size"] != new["size"]:
            changes["resized"].append(name)
        elif old["content"] != new["content"]:
            changes["with other content"].append(name)
        if old["captions"] != new["captions"]:
            changes["re-captioned"].append(name)
        if old["row"] != new["row"]:
            changes["with other repeats or columns"].append(name)
    return changes
