"""Read and write folders of safetensors files, one tensor or shard at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from h3core.errors import CheckpointError
from h3core.files import atomic, write_json

STEM = "diffusion_pytorch_model"


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        file = safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is missing, cut short or no safetensors file ({error}).") from None
    with file:
        yield file


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """A small file's tensors and metadata. Copies, since Windows cannot replace a file that is still mapped."""
    with open_tensors(path) as file:
        return {name: file.get_tensor(name).clone() for name in list(file.keys())}, file.metadata() or {}


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        with atomic(path) as partial:
            save_file(on_host, partial, {"format": "pt", **(metadata or {})})
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} cannot be written ({error}). Is the disk full?") from error


class Shards(Mapping[str, torch.Tensor]):
    """A model folder's tensors by name. Each maps its file alone, so memory is given back when it is dropped."""

    def __init__(self, folder: Path, stem: str = STEM, complete: bool = True) -> None:
        """Unless the folder must be `complete`, shards that its index lists may be absent."""
        self.folder = folder
        index = folder / f"{stem}.safetensors.index.json"
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else None
        except (ValueError, KeyError) as error:
            raise CheckpointError(f"{index} is damaged ({error!r}). Download it again.") from None
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        for name in sorted(names or [f"{stem}.safetensors"]):
            if not complete and not (folder / name).exists():
                continue
            with open_tensors(folder / name) as file:
                for key in list(file.keys()):
                    self.files[key], self.shapes[key] = folder / name, file.get_slice(key).get_shape()

    def __getitem__(self, name: str) -> torch.Tensor:
        with open_tensors(self.files[name]) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def write_shards(
    folder: Path, tensors: Mapping[str, torch.Tensor], max_shard_size: int | str = "5GB", stem: str = STEM
) -> None:
    """Only one shard is on the host at a time."""
    pattern = stem + "{suffix}.safetensors"
    split = split_torch_state_dict_into_shards(dict(tensors), filename_pattern=pattern, max_shard_size=max_shard_size)
    for file, names in split.filename_to_tensors.items():
        write_tensors(folder / file, {name: tensors[name] for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / f"{stem}.safetensors.index.json", index)
