"""Resumable state, as safetensors and JSON: the trained weights, their EMA, the optimizer, and each trainer's place.

torch's distributed checkpoints unpickle their metadata, so each shard writes its own rows as a part instead.
"""

from __future__ import annotations

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from h3core.custom_modules.parallel.collectives import gather, run_on_all_ranks
from h3core.custom_modules.parallel.processes import Processes
from h3core.engine.optim.optimization import Optimization
from h3core.engine.optim.scheduled import ScheduledOptimizer
from h3core.engine.output.marker import read_record
from h3core.engine.output.plain_state import pack_value, unpack_value
from h3core.errors import CheckpointError
from h3core.files import PARTIAL, digest, file_digest, finish, partial_path, remove, rename, write_json
from h3core.reporting.console import progress
from h3core.weights.shards import Shards, check_fit, write_shards

logger = logging.getLogger(__name__)

CHECKPOINT_VERSION = 2
STATE = "state.json"
OUR_FILES = re.compile(r"state\.json|(part\d+-)?tensors(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
CONFIGURED = {"params", "lr", "betas", "eps", "weight_decay", "fused", "foreach"}  # these always come from the config


def stem_of(part: int) -> str:
    return f"part{part}-tensors" if part else "tensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.state["step"])

    @functools.cached_property
    def parts(self) -> list[Shards]:
        """The first has every tensor. The others have further rows of the sharded ones."""
        return [Shards(self.folder, stem_of(part)) for part in range(self.state["parts"])]

    def meta_tensor(self, name: str) -> torch.Tensor:
        pieces = [part.meta_tensors[name] for part in self.parts if name in part]
        return pieces[0] if len(pieces) == 1 else pieces[0].new_empty(sum(map(len, pieces)), *pieces[0].shape[1:])

    def read(self, name: str, shard: int = 0, shards: int = 1) -> torch.Tensor:
        """Read a tensor, or only the rows that belong to one of `shards` processes."""
        if not self.meta_tensor(name).ndim:
            return self.parts[0][name].clone()
        size, position, pieces = -(-len(self.meta_tensor(name)) // shards), 0, []
        for piece in (part[name] for part in self.parts if name in part):
            pieces.append(piece[max(0, shard * size - position) : max(0, (shard + 1) * size - position)])
            position += len(piece)
        return torch.cat(pieces)

    def evaluated(self, name: str, averaged: bool = True) -> torch.Tensor:
        """Read a trained weight as it is exported: its average, if the checkpoint has one and it is wanted."""
        return self.read(f"ema/{name}" if averaged and f"ema/{name}" in self.parts[0] else f"weights/{name}")


def is_unnamed(path: Path) -> bool:
    """Whether this is a finished checkpoint that could not be given its name. Its state is the last file written."""
    return path.name.endswith(PARTIAL) and path.parent.name == "checkpoints" and step_of(path) > 0


def step_of(folder: Path) -> int:
    """Find a folder's step from its name, or else from its state. Return 0 for an unfinished checkpoint."""
    if not folder.name.endswith(PARTIAL):
        return int(folder.name.removeprefix("step-"))
    step = read_record(folder / STATE).get("step")
    return step if isinstance(step, int) else 0


def is_rescue(folder: Path) -> bool:
    """Whether this checkpoint was written only because the run failed."""
    return bool(read_record(folder / STATE).get("rescue"))


def has_regular(root: Path) -> bool:
    return not all(map(is_rescue, all_checkpoints(root)))


def all_checkpoints(root: Path) -> list[Path]:
    """List our checkpoint folders, oldest first, including those that could not be renamed."""
    return sorted([*filter(is_unnamed, root.glob(f".*{PARTIAL}")), *numbered(root)], key=step_of)


def give_name(partial: Path) -> Path:
    """Rename a finished checkpoint to `step-N`, and return where it is. If that is refused, it stays as it is."""
    folder = partial.with_name(f"step-{step_of(partial)}")
    try:
        if folder.exists():  # a damaged one that was passed over
            places = (folder.with_name(f"damaged-{number}-{folder.name}") for number in itertools.count())
            rename(folder, next(place for place in places if not place.exists()))
        finish(partial, folder)
    except PermissionError as error:
        logger.warning(
            "The checkpoint %s cannot be renamed to %s (%s). It is complete, and the run can resume from it. "
            "If a virus scanner is the cause, exclude the run's folder from it.",
            *(partial, folder.name, error.strerror),
        )
        return partial
    return folder


def numbered(root: Path) -> list[Path]:
    """List the folders that are named `step-N`, oldest first."""
    found = (path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name) and path.is_dir())
    return sorted(found, key=step_of)


def open_whole(folder: Path, processes: Processes) -> Checkpoint | None:
    """Open the checkpoint in `folder`, or return None if it is damaged. The processes share the checking."""
    state = read_record(folder / STATE)
    version = state.get("format_version")
    if isinstance(version, int) and version > CHECKPOINT_VERSION:
        raise CheckpointError(f"{folder} was written by a newer h3core. Upgrade to resume from it.")
    whole = state.pop("digest", None) == digest(state)
    files = sorted(state["files"].items())[processes.rank :: processes.count] if whole else []
    with progress(f"Checking {folder.name}", len(files), transient=True) as bar:
        for name, expected in files:
            whole = whole and (folder / name).is_file() and file_digest(folder / name) == expected
            bar.update()
    return Checkpoint(folder, state) if all(gather(whole) if processes.count > 1 else [whole]) else None


def whole_ones(root: Path, processes: Processes) -> Iterator[Checkpoint]:
    """Open the checkpoints that are not damaged, the newest first."""
    for folder in reversed(gather(all_checkpoints(root))[0]):
        checkpoint = open_whole(folder, processes)
        if checkpoint and is_unnamed(folder):
            place = run_on_all_ranks(Path if processes.rank else functools.partial(give_name, folder))[0]
            yield Checkpoint(place, checkpoint.state)
        elif checkpoint:
            yield checkpoint
        else:
            logger.warning("Skipping the damaged checkpoint %s.", folder)


def save(
    root: Path,
    state: dict[str, Any],
    optimization: Optimization,
    extra: Mapping[str, torch.Tensor],
    processes: Processes,
    state_tensors: Mapping[str, torch.Tensor],
) -> Checkpoint:
    """Write a checkpoint, from every process. It contains no frozen weights of the base.

    `extra` are the trainers' and processors' weights, and `state_tensors` the tensors that `state` refers to.
    """
    tensors = {f"weights/{name}": value for name, value in {**extra, **optimization.masters}.items()}
    tensors |= {f"ema/{name}": value for name, value in optimization.evaluation_weights().items()}
    tensors |= state_tensors
    packed = {optimizer.owner: pack_optimizer(optimizer, tensors) for optimizer in optimization.optimizers}
    optimizers = {"optimizer": packed.pop(None, None), "trainer_optimizers": packed}
    rank, parts = processes.rank, processes.shards if optimization.sharded else 1
    if rank:
        tensors = {
            key: value for key, value in tensors.items() if key.split("/")[1] in optimization.sharded and value.ndim
        }

    partial = run_on_all_ranks(lambda: partial_path(root / "step"))[0]

    def write_part() -> dict[str, str]:
        write_shards(partial, tensors, stem=stem_of(rank))
        return {file.name: file_digest(file) for file in partial.glob(f"{stem_of(rank)}*")}

    def write_state() -> Path:
        write_json(partial / STATE, {**state, "digest": digest(state)})
        return give_name(partial)

    try:
        written = run_on_all_ranks(write_part if rank < parts else dict)
        files = {name: sha for part in written for name, sha in part.items()}
        state = {"format_version": CHECKPOINT_VERSION, **state, **optimizers, "parts": parts, "files": files}
        return Checkpoint(run_on_all_ranks(Path if rank else write_state)[0], state)
    finally:
        if rank == 0 and not is_unnamed(partial):
            remove(partial)


def prune(root: Path, step: int, limit: int | None) -> None:
    """Remove all but the last `limit` regular checkpoints up to `step`, and of each only the files that we wrote.

    A checkpoint that is a link has been put somewhere to be kept.
    """
    own = (path for path in all_checkpoints(root) if path.resolve().parent == root.resolve())
    earlier = [path for path in own if step_of(path) <= step]
    rescues = [path for path in earlier if step_of(path) < step and is_rescue(path)]
    regular = [path for path in earlier if path not in rescues]
    for folder in [*rescues, *regular[:-limit]] if limit else []:
        try:
            for file in folder.iterdir():
                if OUR_FILES.fullmatch(file.name):
                    file.unlink()
            if not any(folder.iterdir()):
                folder.rmdir()
        except OSError as error:
            logger.warning("The old checkpoint %s cannot be removed (%s). Training goes on.", folder, error)


@torch.no_grad()
def restore(
    checkpoint: Checkpoint, optimization: Optimization, extra: Mapping[str, torch.Tensor], processes: Processes
) -> None:
    """Read the weights and optimizers back, on any number of processes. A missing EMA starts from the weights."""

    def read(key: str) -> torch.Tensor:
        shards = processes.shards if key.split("/")[1] in optimization.sharded else 1
        return checkpoint.read(key, processes.rank % shards, shards)

    stored = checkpoint.parts[0]
    keys = [key for key in stored if key.startswith("weights/") and not key.endswith("._extra_state")]
    meta_tensors = {key.removeprefix("weights/"): checkpoint.meta_tensor(key) for key in keys}
    check_fit(checkpoint.folder, meta_tensors, {**extra, **optimization.weights})
    for name, target in {**extra, **optimization.masters}.items():
        target.copy_(read(f"weights/{name}"))
    for name, average in optimization.averages.items():
        average.copy_(read(f"ema/{name}" if f"ema/{name}" in stored else f"weights/{name}"))
    optimization.publish()

    saved = {None: checkpoint.state["optimizer"], **checkpoint.state.get("trainer_optimizers", {})}
    for optimizer in optimization.optimizers:
        restore_optimizer(optimizer, saved[optimizer.owner], read)


def pack_optimizer(optimizer: ScheduledOptimizer, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Pack an optimizer's state by its weights' names, and what it has added to its groups."""
    state, names = optimizer.optimizer.state_dict(), list(optimizer.masters)
    groups = [{key: value for key, value in group.items() if key not in CONFIGURED} for group in state["param_groups"]]
    return {
        "state": {names[i]: pack_value(value, f"optimizer/{names[i]}", tensors) for i, value in state["state"].items()},
        "groups": pack_value(groups, f"groups/{optimizer.owner or ''}", tensors),
    }


def restore_optimizer(optimizer: ScheduledOptimizer, packed: Any, read: Callable[[str], torch.Tensor]) -> None:
    state, saved = optimizer.optimizer.state_dict(), packed["state"]
    by_weight = {name: unpack_value(saved[name], read) for name in optimizer.masters if name in saved}
    if not optimizer.state_on_host:
        state["state"] = {index: by_weight[name] for index, name in enumerate(optimizer.masters) if name in by_weight}
    for group, added in zip(state["param_groups"], unpack_value(packed["groups"], read), strict=False):
        group.update({key: value for key, value in added.items() if key not in optimizer.config.options})
    optimizer.optimizer.load_state_dict(state)
    if optimizer.state_on_host:  # `load_state_dict` would move it all to the device
        optimizer.optimizer.state.update({optimizer.masters[name]: value for name, value in by_weight.items()})
