"""Look at weights on the hub without downloading them: their sizes, their headers and single tensors."""

from __future__ import annotations

import glob
import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import huggingface_hub
import numpy as np
from huggingface_hub import errors

from h3core.errors import CheckpointError
from h3core.weights.commits import TIMEOUT_SECONDS, HubPath, at_commit, cache_folder
from h3core.weights.hub import OutOfReach, advice, does_not_exist, fetch, hub_location
from h3core.weights.shards import Header, Shards, indexed_files, open_weights

BLOCK_BYTES = 2**16  # a file's tiny tensors mostly lie side by side, so one request serves many
MOST_BLOCKS = 4  # anything larger gets one request of its own
MAX_HEADER_BYTES = 10**8  # safetensors' own limit


class HubFile(NamedTuple):
    size: int
    digest: str  # SHA-256 for weights


def list_files(repo: str, revision: str | None) -> dict[str, HubFile]:
    """List a repository's files by path. Raise OutOfReach if the hub does not answer."""
    try:
        info = huggingface_hub.model_info(repo, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
    except Exception as error:  # the hub's client raises many kinds, and each means the same here
        raise OutOfReach("", f"Cannot list the files of {repo} on the hub: {advice(error)}") from None
    return {
        file.rfilename: HubFile(file.size or 0, file.lfs.sha256 if file.lfs else str(file.blob_id))
        for file in info.siblings or ()
    }


def files_under(location: HubPath, files: dict[str, HubFile]) -> dict[str, HubFile]:
    """The weight files that `location` stands for: itself, or those anywhere below it."""
    return {path: file for path, file in files.items() if path.endswith(".safetensors") and location.contains(path)}


def cached_file(location: HubPath) -> Path | None:
    found = huggingface_hub.try_to_load_from_cache(location.repo, location.path, revision=location.revision)
    return Path(found) if isinstance(found, str) else None


def cached_snapshot(repo: str, revision: str | None) -> Path | None:
    """The repository's folder in the hub's cache, with whatever has been downloaded."""
    try:
        return Path(huggingface_hub.snapshot_download(repo, revision=revision, local_files_only=True))
    except errors.IncompleteSnapshotError as error:
        return Path(error.snapshot_path)
    except errors.LocalEntryNotFoundError:
        return None


def is_cached(location: HubPath, file: HubFile) -> bool:
    """Whether the hub's cache has this file, if only from another revision."""
    blob = cache_folder(location.repo) / "blobs" / file.digest
    return blob.is_file() or cached_file(location) is not None


def find_local(name: str) -> Path | None:
    """Find a file or folder of weights if all of it is on this machine, which includes the hub's cache."""
    if os.path.exists(name):
        return Path(name)
    location = hub_location(name)
    if location is None:
        return None
    location = at_commit(location)
    if location.path.endswith(".safetensors"):
        return cached_file(location)
    snapshot = cached_snapshot(location.repo, location.revision)
    if snapshot is None:
        return None
    try:
        return open_weights(snapshot / location.path).folder
    except CheckpointError:
        return None


def weight_files_in(name: str) -> list[str]:
    """The paths of the weight files in a folder and its subfolders, here or on the hub. Empty for a file."""
    if name.endswith(".safetensors") and not os.path.isdir(name):
        return []
    if folder := find_local(name):
        files = (file for depth in range(3) for file in folder.glob("*/" * depth + "*.safetensors"))
        return [file.relative_to(folder).as_posix() for file in files]
    location, files_on_hub = list_location(name)
    return [PurePosixPath(path).relative_to(location.path).as_posix() for path in files_on_hub]


def list_location(name: str) -> tuple[HubPath, dict[str, HubFile]]:
    """Where on the hub a name points, at its commit, and the weight files there. Raises OutOfReach without any."""
    location = hub_location(name)
    if location is None:
        raise does_not_exist(name)
    location = at_commit(location)
    try:
        files = files_under(location, list_files(location.repo, location.revision))
    except OutOfReach as error:
        raise OutOfReach("", f"{name} is not a local file. {error}") from None
    if not files:
        raise does_not_exist(name)
    return location, files


class RemoteShards(Shards):
    """Reads files on the hub by range requests. `files` maps the path each goes by to its address."""

    def __init__(self, folder: Path, files: dict[Path, str]) -> None:
        self.urls = files
        self._blocks: dict[tuple[Path, int], bytes] = {}
        self._headers: dict[Path, Header] = {}
        super().__init__(folder, files=list(files))

    def _header(self, path: Path) -> Header:
        if path not in self._headers:
            size = int.from_bytes(self._bytes(path, 0, 8).tobytes(), "little")
            try:
                if size > MAX_HEADER_BYTES:
                    raise ValueError("its header is too long")
                self._headers[path] = Header.parse(self._bytes(path, 8, size).tobytes())
            except (ValueError, AttributeError, TypeError) as error:
                raise CheckpointError(f"{self.urls[path]} is not a safetensors file ({error}).") from None
        return self._headers[path]

    def _bytes(self, path: Path, start: int, size: int) -> np.ndarray:
        first, offset = divmod(start, BLOCK_BYTES)
        if size > MOST_BLOCKS * BLOCK_BYTES:
            data, offset = read_range(self.urls[path], start, size), 0
        else:
            data = b"".join(self._block(path, index) for index in range(first, (start + size - 1) // BLOCK_BYTES + 1))
        if len(data) < offset + size:
            raise CheckpointError(f"{self.urls[path]} is cut short, or is not a safetensors file.")
        return np.frombuffer(data, np.uint8, count=size, offset=offset).copy()

    def _block(self, path: Path, index: int) -> bytes:
        if (path, index) not in self._blocks:
            self._blocks[path, index] = read_range(self.urls[path], index * BLOCK_BYTES, BLOCK_BYTES)
        return self._blocks[path, index]


def read_range(url: str, start: int, size: int) -> bytes:
    headers = huggingface_hub.utils.build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
    try:
        with huggingface_hub.get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
        ) as response:
            huggingface_hub.utils.hf_raise_for_status(response)
            if response.status_code != 206:  # with 200 the whole file would follow
                raise OSError(f"It answered a range request with status {response.status_code}.")
            return response.read()
    except Exception as error:  # as in `list_files`
        raise OutOfReach("", f"Cannot download a part of {url}: {advice(error)}") from None


def peek(name: str) -> tuple[Path, Shards]:
    """The path and tensors of a file or folder of weights, here or on the hub. No weight file is downloaded."""
    if local := find_local(name):
        return local, open_weights(local)
    location, files = list_location(name)

    def url(path: str) -> str:
        return huggingface_hub.hf_hub_url(location.repo, path, revision=location.revision)

    if location.path in files:
        path = Path(location.repo, location.path)
        return path, RemoteShards(path.parent, {path: url(location.path)})
    inside = PurePosixPath(location.path)
    folder = fetch(location, [f"{glob.escape(str(inside))}/*.json".removeprefix("./")], name) / inside
    folder.mkdir(parents=True, exist_ok=True)
    indexes = sorted(folder.glob("*.safetensors.index.json"))
    if indexes:
        names = set(indexed_files(indexes[0]).values())
    else:
        names = {PurePosixPath(path).name for path in files if PurePosixPath(path).parent == inside}
    return folder, RemoteShards(folder, {folder / file: url(str(inside / file)) for file in sorted(names)})
