"""Read the time embedder of an unpruned base, and nothing else of its transformer."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from diffusers.models.embeddings import TimestepEmbedding, Timesteps

from h3core.errors import CheckpointError, ConfigError
from h3core.weights import kinds
from h3core.weights.commits import COMMIT, HubPath, cache_folder
from h3core.weights.hub import hub_address
from h3core.weights.pretrained import Pretrained
from h3core.weights.remote import RemoteShards, peek
from h3core.weights.shards import Shards, indexed_files, open_weights, write_tensors

logger = logging.getLogger(__name__)

NAMES = tuple(f"time_embedder.linear_{number}.{part}" for number in (1, 2) for part in ("weight", "bias"))

TimeEmbedder = Mapping[str, torch.Tensor]  # by the names above


def time_curve(tensors: TimeEmbedder, rows: int) -> torch.Tensor:
    """Compute what the full AdaLN layers read at evenly spaced times from 0 to 1, as (rows, width)."""
    hidden, frequencies = tensors[NAMES[0]].shape
    with torch.device("meta"):
        embedder = TimestepEmbedding(frequencies, hidden, out_dim=len(tensors[NAMES[-1]]))
    embedder.load_state_dict({name.partition(".")[2]: tensors[name].float() for name in NAMES}, assign=True)
    sinusoids = Timesteps(frequencies, flip_sin_to_cos=True, downscale_freq_shift=0)
    with torch.no_grad():
        return torch.nn.functional.silu(embedder(sinusoids(torch.linspace(0, 1, rows))))


def open_time_embedder(base: Pretrained, width: int) -> Shards:
    """Find the files that have the base's time embedder, and check its width. Only headers are read."""
    try:
        shards = files_of(base)
        if missing := [name for name in NAMES if name not in shards]:
            raise CheckpointError(f"It has no {missing[0]}.")
    except (CheckpointError, ConfigError) as error:
        raise unavailable(base, error) from None
    if (own := len(shards.meta_tensors[NAMES[-1]])) != width:
        problem = f"Its AdaLN keys have {width} inputs, which fits neither the pruned file nor {base.name} ({own})."
        raise ConfigError("", f"{problem} Use the base that it was made for.")
    return shards


def read_time_embedder(base: Pretrained, width: int) -> TimeEmbedder:
    """Read the four tensors. From the hub only their bytes are fetched, and they are kept for later runs."""
    shards = open_time_embedder(base, width)
    if not isinstance(shards, RemoteShards):
        return {name: shards[name] for name in NAMES}
    size = sum(shards.meta_tensors[name].nbytes for name in NAMES)
    logger.info("Downloading the time embedder from %s: %.0f MiB.", base.name, size / 2**20)
    try:
        tensors = {name: shards[name] for name in NAMES}
    except (CheckpointError, ConfigError) as error:
        raise unavailable(base, error) from None
    if path := kept_copy(base):
        with suppress(CheckpointError):  # the hub's cache may be read-only
            write_tensors(path, tensors)
    return tensors


def files_of(base: Pretrained) -> Shards:
    if base.local:
        folder = base.local / base.partition
        for index in folder.glob("*.safetensors.index.json"):  # the other shards need not be there
            files = {file for name, file in indexed_files(index).items() if name in NAMES}
            return Shards(folder, files=[folder / file for file in sorted(files)])
        if not any(folder.glob("*.safetensors")):
            raise CheckpointError(f"{folder} has no weights.")
        return open_weights(folder)
    if (path := kept_copy(base)) and path.is_file():
        return open_weights(path)
    return peek(hub_address(HubPath(base.name, base.commit, base.partition)))[1]


def kept_copy(base: Pretrained) -> Path | None:
    """The place for the tensors in the hub's cache. None if the base's commit is not known."""
    name = f"time_embedder-{base.partition}-{base.commit}.safetensors"
    return cache_folder(base.name) / name if COMMIT.fullmatch(base.commit or "") else None


def unavailable(base: Pretrained, error: Exception) -> ConfigError:
    return ConfigError(
        "",
        f"Its AdaLN keys are for an unpruned model. Fitting them to the pruned file needs the time embedder of "
        f"{base.name}, which cannot be read: {error} Set {kinds.BASE_KEY} to {kinds.RELEASED} and run once online, or "
        f"to a folder whose {base.partition}/ has the shard with the time_embedder tensors. Or use an unpruned "
        "transformer_path.",
    )
