"""Resumable state, as safetensors and JSON: the trained weights, their EMA, the optimizer, and each trainer's place.

torch's distributed checkpoints unpickle their metadata, so each shard writes its own rows as a part instead.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from h3core.custom_modules.parallel.processes import Processes, gather, run_on_all_ranks
from h3core.engine.optim.optimization import Optimization
from h3core.errors import CheckpointError
from h3core.files import atomic, digest, file_digest, read_json, write_json
from h3core.weights.shards import Shards, check_fit, write_shards

logger = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1
STATE = "state.json"
CONFIGURED = {"params", "lr", "betas", "eps", "weight_decay", "fused", "foreach"}  # the config's word stands


def stem_of(part: int) -> str:
    return f"part{part}-tensors" if part else "tensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.state["step"])

    @cached_property
    def parts(self) -> list[Shards]:
        """The first has every tensor. The others have further rows of the sharded ones."""
        return [Shards(self.folder, stem_of(part)) for part in range(self.state["parts"])]

    def form(self, name: str) -> torch.Tensor:
        pieces = [part.meta_tensors[name] for part in self.parts if name in part]
        return pieces[0] if len(pieces) == 1 else pieces[0].new_empty(sum(map(len, pieces)), *pieces[0].shape[1:])

    def read(self, name: str, shard: int = 0, shards: int = 1) -> torch.Tensor:
        """A tensor, or the rows that one of `shards` processes holds of it. Only those rows are read."""
        if not self.form(name).ndim:
            return self.parts[0][name].clone()
        size, position, pieces = -(-len(self.form(name)) // shards), 0, []
        for piece in (part[name] for part in self.parts if name in part):
            pieces.append(piece[max(0, shard * size - position) : max(0, (shard + 1) * size - position)])
            position += len(piece)
        return torch.cat(pieces)


def numbered(root: Path) -> list[Path]:
    """Our checkpoint folders, oldest first."""
    found = (path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and path.is_dir())
    return sorted(found, key=lambda path: int(path.name[5:]))


def newest_whole(root: Path, processes: Processes) -> Checkpoint | None:
    """The processes share the checking of the files."""
    for folder in reversed(gather(numbered(root))[0]):
        state = read_json(folder / STATE)
        state = state if isinstance(state, dict) else {}
        if isinstance(version := state.get("format_version"), int) and version > CHECKPOINT_VERSION:
            raise CheckpointError(f"{folder} was written by a newer h3core. Upgrade to resume from it.")
        whole = state.pop("digest", None) == digest(state) and all(
            (folder / name).is_file() and file_digest(folder / name) == expected
            for name, expected in sorted(state["files"].items())[processes.rank :: processes.count]
        )
        if all(gather(whole)):
            return Checkpoint(folder, state)
        logger.warning("Passing over the damaged checkpoint %s.", folder)
    return None


def save(
    root: Path,
    state: dict[str, Any],
    optimization: Optimization,
    extra: Mapping[str, torch.Tensor],
    processes: Processes,
) -> Checkpoint:
    """Called by every process. It holds no frozen weights of the base."""
    tensors = {f"weights/{name}": value for name, value in {**extra, **optimization.masters}.items()}
    tensors |= {f"ema/{name}": value for name, value in optimization.averages.items()}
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
    rank, parts = processes.rank, processes.shards if optimization.sharded else 1
    if rank:
        tensors = {
            key: value for key, value in tensors.items() if key.split("/")[1] in optimization.sharded and value.ndim
        }

    folder = root / f"step-{state['step']}"
    with ExitStack() as stack:
        partial = run_on_all_ranks(lambda: None if rank else stack.enter_context(atomic(folder)))[0]
        assert partial

        def write_part() -> dict[str, str]:
            write_shards(partial, tensors, stem=stem_of(rank))
            return {file.name: file_digest(file) for file in partial.glob(f"{stem_of(rank)}*")}

        def finish() -> None:
            write_json(partial / STATE, {**state, "digest": digest(state)})
            if folder.exists():  # a damaged one that was passed over
                folder.rename(next(p for n in range(10**6) if not (p := root / f"damaged-{n}-{folder.name}").exists()))
            stack.close()

        files = {
            name: sha for part in run_on_all_ranks(write_part if rank < parts else dict) for name, sha in part.items()
        }
        state = {"format_version": CHECKPOINT_VERSION, **state, "optimizer": packed, "parts": parts, "files": files}
        run_on_all_ranks(lambda: None if rank else finish())
    return Checkpoint(folder, state)


def prune(root: Path, step: int, limit: int | None) -> None:
    """Remove all but the last `limit` checkpoints up to `step`, and of each only the files that we wrote."""
    earlier = [path for path in numbered(root) if int(path.name[5:]) <= step]
    for folder in earlier[:-limit] if limit else []:
        for file in folder.iterdir():
            if file.name == STATE or re.fullmatch(
                r"(part\d+-)?tensors(-\d+-of-\d+)?\.safetensors(\.index\.json)?", file.name
            ):
                file.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()


@torch.no_grad()
def restore(
    checkpoint: Checkpoint, optimization: Optimization, extra: Mapping[str, torch.Tensor], processes: Processes
) -> None:
    """On any number of processes. An EMA that the checkpoint lacks starts from the weights."""

    def read(key: str) -> torch.Tensor:
        shards = processes.shards if key.split("/")[1] in optimization.sharded else 1
        return checkpoint.read(key, processes.rank % shards, shards)

    stored = checkpoint.parts[0]
    meta_tensors = {key.removeprefix("weights/"): checkpoint.form(key) for key in stored if key.startswith("weights/")}
    check_fit(checkpoint.folder, meta_tensors, {**extra, **optimization.weights})
    for name, target in {**extra, **optimization.masters}.items():
        target.copy_(read(f"weights/{name}"))
    for name, average in optimization.averages.items():
        average.copy_(read(f"ema/{name}" if f"ema/{name}" in stored else f"weights/{name}"))
    optimization.publish()

    packed, current = checkpoint.state["optimizer"], optimization.optimizer.state_dict()
    names = [name for _, _, group in optimization.groups for name in group]
    current["state"] = {
        i: unflatten(packed["state"][name], read) for i, name in enumerate(names) if name in packed["state"]
    }
    for group, saved in zip(current["param_groups"], packed["groups"], strict=False):
        group.update({k: v for k, v in unflatten(saved, read).items() if k not in optimization.config.options})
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


def unflatten(value: Any, read: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return read(value["$tensor"]) if "$tensor" in value else {k: unflatten(item, read) for k, item in value.items()}
    return [unflatten(item, read) for item in value] if isinstance(value, list) else value
