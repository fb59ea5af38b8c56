"""Read and write safetensors files and folders of them, one tensor at a time."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from h3core.errors import CheckpointError
from h3core.files import advice_on_writing, atomic, file_stamp, write_json

STEM = "diffusion_pytorch_model"
MAX_SHARD_BYTES = 5 * 10**9
MIN_MAPPED_BYTES = 16 * 2**20  # smaller tensors are read, since each mapping keeps a file descriptor
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool}
DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
Tensors = Mapping[str, torch.Tensor]


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        file = safe_open(path, "pt", backend="pread")  # mapping a whole file fails above RAM plus swap
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is missing, cut short or not a safetensors file ({error}).") from None
    with file:
        yield file


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """A small file's tensors and metadata."""
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in list(file.keys())}, file.metadata() or {}


def read_metadata(path: Path) -> dict[str, str]:
    with open_tensors(path) as file:
        return file.metadata() or {}


def write_tensors(
    path: Path,
    tensors: Tensors,
    metadata: Mapping[str, str] | None = None,
    load: Callable[[str], torch.Tensor] | None = None,
) -> None:
    """Write a safetensors file. With `load`, `tensors` give only shapes and dtypes, and values load one by one.

    The safetensors library would keep a whole file in memory, and a single-file transformer has 66 GB.
    """
    codes = {dtype: code for code, dtype in DTYPES.items()}
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # so that every tensor is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offset = 0
    for name in names:
        like, start = tensors[name], offset
        offset += like.nbytes
        header[name] = {"dtype": codes[like.dtype], "shape": list(like.shape), "data_offsets": [start, offset]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    try:
        with atomic(path) as partial, partial.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                given = load(name) if load else tensors[name]
                value = given.detach().to("cpu", tensors[name].dtype)
                if given.dtype != value.dtype == torch.float16 and value.isinf().any():
                    raise CheckpointError(f"{name} has values that are too large for fp16. Use bf16 or float32.")
                file.write(value.contiguous().view(tensors[name].numel()).view(torch.uint8).numpy().data)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be written ({error}). {advice_on_writing(error)}") from error


def write_shards(
    folder: Path,
    tensors: Tensors,
    load: Callable[[str], torch.Tensor] | None = None,
    stem: str = STEM,
    max_bytes: int = MAX_SHARD_BYTES,
) -> None:
    """Write tensors as shards with an index, in the layout that diffusers loads."""
    shards: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > max_bytes:
            shards, size = [*shards, {}], 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = stem + (f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else "") + ".safetensors"
        write_tensors(folder / file, shard, load=load)
        files |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        write_json(folder / f"{stem}.safetensors.index.json", {"metadata": metadata, "weight_map": files})


def indexed_files(index: Path) -> dict[str, str]:
    try:
        return dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{index} is damaged ({error!r}). Download it again.") from None


def check_fit(place: Path, stored: Tensors, wanted: Tensors) -> None:
    for name in sorted(stored.keys() | wanted.keys()):
        there, here = (list(side[name].shape) if name in side else "absent" for side in (stored, wanted))
        if there != here:
            raise CheckpointError(f"{place} does not fit this config: {name} is {there} there, but {here} now.")


class Header(NamedTuple):
    """What a safetensors file says of itself."""

    entries: dict[str, Any]  # each tensor's dtype, shape and data_offsets
    metadata: dict[str, str]
    data_start: int

    @classmethod
    def parse(cls, text: bytes) -> Header:
        entries = json.loads(text)
        metadata = entries.pop("__metadata__", None) or {}
        return cls(dict(sorted(entries.items())), metadata, 8 + len(text))


def read_header(path: Path) -> Header:
    try:
        stamp = tuple(file_stamp(path))
    except OSError as error:
        raise CheckpointError(f"{path} is missing, cut short or not a safetensors file ({error}).") from None
    return _read_header(path, stamp)


@functools.lru_cache(maxsize=32)
def _read_header(path: Path, stamp: tuple[Any, ...]) -> Header:
    with open_tensors(path), path.open("rb") as file:  # the library checks the header, but does not give its offsets
        return Header.parse(file.read(int.from_bytes(file.read(8), "little")))


class Shards(Mapping[str, torch.Tensor]):
    """A folder's tensors by name.

    A large tensor maps its own bytes alone. So a file may be larger than memory, only the rows that are used are read,
    and memory is given back when the tensor is dropped.
    """

    def __init__(self, folder: Path, stem: str = STEM, files: Sequence[Path] | None = None) -> None:
        """Read the headers of `files`, or by default of the files that the folder's index lists."""
        self.folder = folder
        if files is None:
            index = folder / f"{stem}.safetensors.index.json"
            names = set(indexed_files(index).values()) if index.exists() else {f"{stem}.safetensors"}
            files = [folder / name for name in sorted(names)]
        self.files: dict[str, Path] = {}
        self.meta_tensors: dict[str, torch.Tensor] = {}
        self.metadata: dict[str, str] = {}
        for path in files:
            header = self._header(path)
            self.metadata |= header.metadata
            for name, entry in header.entries.items():
                if entry["dtype"] not in DTYPES:
                    raise CheckpointError(f"{path} stores {name} as {entry['dtype']}, which is not supported.")
                self.files[name] = path
                self.meta_tensors[name] = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="meta")

    def _header(self, path: Path) -> Header:
        return read_header(path)

    def _bytes(self, path: Path, start: int, size: int) -> np.ndarray:
        if size < MIN_MAPPED_BYTES:
            return np.fromfile(path, np.uint8, count=size, offset=start)
        return np.memmap(path, np.uint8, mode="c", offset=start, shape=size)

    def __getitem__(self, name: str) -> torch.Tensor:
        path = self.files[name]
        header = self._header(path)
        entry = header.entries[name]
        start, end = entry["data_offsets"]
        if start == end:
            return torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="cpu")
        data = self._bytes(path, header.data_start + start, end - start)
        return torch.from_numpy(data).view(DTYPES[entry["dtype"]]).reshape(entry["shape"])

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def open_weights(path: Path) -> Shards:
    """Open a file, or the files in a folder: those that its index lists, or else all."""
    if path.is_file():
        return Shards(path.parent, files=[path])
    indexes = sorted(path.glob("*.safetensors.index.json"))
    if indexes:
        files = [path / name for name in sorted(set(indexed_files(indexes[0]).values()))]
    else:
        files = sorted(path.glob("[!.]*.safetensors"))
    if not files:
        raise CheckpointError(f"{path} has no .safetensors file. Give a transformer's file or folder.")
    return Shards(path, files=files)
