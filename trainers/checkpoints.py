"""Resumable state, as safetensors and JSON: the trained weights, the optimizer, and each trainer's place."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from h3core.errors import CheckpointError
from h3core.files import atomic, read_json, write_json
from h3core.trainers.export import copy_exactly
from h3core.trainers.optimization import Optimization
from h3core.weights.shards import Shards, write_shards

logger = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1
STATE, TENSORS = "state.json", "tensors"
CONFIGURED = {"params", "lr", "betas", "eps", "weight_decay", "fused", "foreach"}  # the config's word stands


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.state["step"])


def numbered(root: Path) -> list[Path]:
    """Our checkpoint folders, oldest first."""
    found = (path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and path.is_dir())
    return sorted(found, key=lambda path: int(path.name[5:]))


def newest_whole(root: Path) -> Checkpoint | None:
    for folder in reversed(numbered(root)):
        state = read_json(folder / STATE)
        if isinstance(state, dict) and state.get("format_version", 0) > CHECKPOINT_VERSION:
            raise CheckpointError(f"{folder} was written by a newer h3core. Upgrade to resume from it.")
        sizes = state.get("files") if isinstance(state, dict) else None
        if sizes and all(
            (folder / name).is_file() and (folder / name).stat().st_size == size for name, size in sizes.items()
        ):
            return Checkpoint(folder, state)
        logger.warning("Passing over the damaged checkpoint %s.", folder)
    return None


def save(
    root: Path, state: dict[str, Any], optimization: Optimization, extra: Mapping[str, torch.Tensor], limit: int | None
) -> None:
    """Holds no frozen weights of the base. Older checkpoints go only once this one is whole."""
    tensors = {f"weights/{name}": value for name, value in {**extra, **optimization.masters}.items()}
    optimizer = optimization.optimizer.state_dict()
    names = [name for _, _, group in optimization.groups for name in group]
    packed = {
        "state": {
            names[i]: flatten(value, f"optimizer/{names[i]}", tensors) for i, value in optimizer["state"].items()
        },
        "groups": [
            flatten({k: v for k, v in group.items() if k not in CONFIGURED}, f"groups/{i}", tensors)
            for i, group in enumerate(optimizer["param_groups"])
        ],
    }
    folder = root / f"step-{state['step']}"
    if folder.exists():  # a damaged one that was passed over
        folder.rename(next(path for n in range(10**6) if not (path := root / f"damaged-{n}-{folder.name}").exists()))
    with atomic(folder) as partial:
        write_shards(partial, tensors, stem=TENSORS)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        write_json(
            partial / STATE, {"format_version": CHECKPOINT_VERSION, **state, "optimizer": packed, "files": sizes}
        )
    earlier = [path for path in numbered(root) if int(path.name[5:]) <= state["step"]]
    for old in earlier[:-limit] if limit else []:
        prune(old)


def prune(folder: Path) -> None:
    """Only the files that we wrote."""
    for name in (STATE, *(read_json(folder / STATE) or {}).get("files", ())):
        (folder / Path(name).name).unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()


def restore(checkpoint: Checkpoint, optimization: Optimization, extra: Mapping[str, torch.Tensor]) -> None:
    tensors = Shards(checkpoint.folder, TENSORS)
    copy_exactly(tensors, {**extra, **optimization.masters}, "weights/")
    optimization.publish()
    packed, current = checkpoint.state["optimizer"], optimization.optimizer.state_dict()
    names = [name for _, _, group in optimization.groups for name in group]
    current["state"] = {
        i: unflatten(packed["state"][name], tensors) for i, name in enumerate(names) if name in packed["state"]
    }
    for group, saved in zip(current["param_groups"], packed["groups"], strict=False):
        group.update({k: v for k, v in unflatten(saved, tensors).items() if k not in optimization.config.options})
    optimization.optimizer.load_state_dict(current)


def flatten(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """`value` as JSON, with its tensors moved to `tensors`."""
    if torch.is_tensor(value):
        shared = value.numel() <= 256  # such as the code books that an 8-bit optimizer's parameters share
        tensors[name] = value.clone() if shared else value
        return {"$tensor": name}
    if isinstance(value, Mapping):
        return {key: flatten(item, f"{name}/{key}", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [flatten(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise CheckpointError(
        f"The optimizer's {name} is a {type(value).__name__}, which cannot be saved without pickling."
    )


def unflatten(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(value, dict):
        if "$tensor" in value:
            return tensors[value["$tensor"]].clone()
        return {key: unflatten(item, tensors) for key, item in value.items()}
    return [unflatten(item, tensors) for item in value] if isinstance(value, list) else value
