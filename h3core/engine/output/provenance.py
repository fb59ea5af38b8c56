"""What a run trains on: its base, its items and its settings. A resumed run compares them with the checkpoint's."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from h3core.config.schema import to_plain
from h3core.data.items import Item
from h3core.engine.config import RunConfig, default_values
from h3core.engine.output.checkpoints import Checkpoint
from h3core.engine.output.folder import is_same_setting
from h3core.engine.stages.loading import Assembly
from h3core.errors import ConfigError
from h3core.files import digest
from h3core.trainers.trainer_config import TrainerConfig
from h3core.weights.source import DiffusersSource

logger = logging.getLogger(__name__)

STRETCH = 2**16  # bytes
MOST_NAMED = 3
# Our keys that leave the trained weights as they are, by how their names start. All keys of a subclass count.
NEUTRAL_KEYS = (
    *("output_dir", "cache_dir", "checkpoint", "resume_from", "report_to", "tracker_", "wandb", "push_to_hub", "hub_"),
    *("gradient_checkpointing", "parallel", "max_dropped_steps", "budget_gib", "host_budget", "pinned_budget", "keep"),
    *("offload_", "stream_blocks", "compile", "validation_", "health_", "dataloader_", "debug", "strict"),
    *("likeness_", "comfyui_", "check_base"),
)
TRAINER_KEYS = {field.name for field in dataclasses.fields(TrainerConfig)}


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


def is_neutral(prefix: str, key: str) -> bool:
    is_ours = key in TRAINER_KEYS if re.fullmatch(r"trainers\.\d+\.", prefix) else prefix in ("", "memory.")
    return is_ours and key.startswith(NEUTRAL_KEYS)


def flat_settings(values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if is_neutral(prefix, str(key)):
            continue
        if key == "trainers":
            value = dict(enumerate(value))
        if isinstance(value, Mapping) and value:
            yield from flat_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def provenance_of(assembly: Assembly) -> dict[str, Any]:
    """Describe the run's base, settings and items, as a checkpoint records them."""
    blueprint = assembly.blueprint
    settings = dict(flat_settings(to_plain(assembly.config)))
    settings["the number of samples that the processes take at once"] = blueprint.processes.data_size
    settings["the dtype"] = str(blueprint.dtype).removeprefix("torch.")
    return {
        "base": fingerprint(assembly.source),
        "settings": settings,
        "items": {trainer.name: describe_items(trainer.survey.train) for trainer in assembly.trainers},
    }


def check_same_base(config: RunConfig, base: str, checkpoint: Checkpoint) -> None:
    if checkpoint.state.get("provenance", {}).get("base", base) != base:
        key = "transformer_path" if config.transformer_path else "pretrained_model_name_or_path"
        problem = f"{getattr(config, key)} has different weights from those that {checkpoint.folder} was trained on."
        raise ConfigError(key, f"{problem} Restore the original weights, or choose another output_dir.")


def compare_provenance(config: RunConfig, now: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """Refuse another base, and state every other change. A checkpoint of version 1 records nothing to compare."""
    before = checkpoint.state.get("provenance")
    if before is None:
        return
    check_same_base(config, now["base"], checkpoint)
    changes = []
    usual = default_values() | {"trainers": [default_values(type(trainer)) for trainer in config.trainers]}
    defaults = dict(flat_settings(usual))
    for key in dict.fromkeys([*now["settings"], *before["settings"]]):
        old, new = before["settings"].get(key), now["settings"].get(key)
        # An earlier version lacks the keys that came later, and did not record any key with a neutral name.
        may_be_unrecorded = new in ([], defaults.get(key)) or any(
            part.startswith(NEUTRAL_KEYS) for part in key.split(".")[:3]
        )
        if not (may_be_unrecorded and key not in before["settings"]) and not is_same_setting(
            old, checkpoint.state["identity"]["output_dir"], new, config.output_dir
        ):
            changes.append(f"{key} was {old!r:.80}, and is {new!r:.80}")
    for trainer, items in now["items"].items():
        for change, names in changed_items(before["items"][trainer], items).items():
            named = ", ".join(names[:MOST_NAMED]) + (", ..." if len(names) > MOST_NAMED else "")
            changes.append(f"trainer '{trainer}' has {len(names):,} item(s) {change}: {named}")
    if changes:
        logger.warning("Since %s, the training has changed:\n  %s", checkpoint.folder, "\n  ".join(changes))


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
