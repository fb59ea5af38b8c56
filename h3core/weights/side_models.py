"""Find the transformers models that serve beside H3 (speech, description, likeness), say their size, and load them."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from accelerate.utils import patch_environment
from huggingface_hub.utils import disable_progress_bars

from h3core.device import GIB
from h3core.errors import CheckpointError, ConfigError
from h3core.files import read_json
from h3core.weights.commits import HubPath, at_commit
from h3core.weights.hub import advice, fetch, looks_like_hub_id
from h3core.weights.remote import cached_snapshot

WEIGHTS = ("model.safetensors", "model-*.safetensors")  # not the copies in other precisions and formats
FILES = (*WEIGHTS, "*.json", "*.txt", "*.jinja")
# A model's own config can name kernels on the hub, and on CUDA transformers fetches some unasked.
NO_DOWNLOADED_KERNELS = {"attn_implementation": None, "experts_implementation": None}
NO_DOWNLOADED_CODE = {"trust_remote_code": False, "use_kernels": False, **NO_DOWNLOADED_KERNELS}
# The forms of quantisation that an installed package computes. transformers runs others with kernels from the hub.
OWN_PACKAGE = ("bitsandbytes", "compressed-tensors", "torchao", "awq", "gptq", "hqq", "quanto", "auto-round")


def is_weights(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in WEIGHTS)


def look_up(name: str, flag: str) -> tuple[int, Path | None]:
    """Return the size of a model's weights in bytes, and its folder if it is all here. Raise if it is not found."""
    if os.path.isdir(name):
        return weights_size(name, flag, sizes_in(Path(name))), Path(name)
    if not looks_like_hub_id(name):
        raise ConfigError(flag, f"{name} is neither a folder nor a hub id.")
    commit = at_commit(HubPath(name)).revision
    try:
        with disable_progress_bars():
            files = huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=list(FILES), dry_run=True)
    except Exception as error:  # the hub's client raises many kinds, and each means the same here
        if snapshot := cached_snapshot(name, commit):
            return weights_size(name, flag, sizes_in(snapshot)), snapshot
        raise ConfigError(flag, f"Cannot download {name} from the hub: {advice(error)}") from None
    size = weights_size(name, flag, {file.filename: file.file_size or 0 for file in files})
    return size, None if any(file.will_download for file in files) else cached_snapshot(name, commit)


def sizes_in(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}


def weights_size(name: str, flag: str, sizes: Mapping[str, int]) -> int:
    weights = [size for file, size in sizes.items() if is_weights(file)]
    if not weights:
        raise ConfigError(flag, f"{name} has no model.safetensors. Other formats use pickle, which is unsafe.")
    return sum(weights)


def describe_size(name: str, flag: str) -> str:
    size, folder = look_up(name, flag)
    return f"{size / GIB:.2f} GiB, {'already downloaded' if folder else 'to download'}"


def check_quantization(name: str, flag: str, folder: Path) -> None:
    config = read_json(folder / "config.json") or {}
    for part in (config, config.get("text_config") or {}):
        method = (part.get("quantization_config") or {}).get("quant_method")
        if method not in (None, *OWN_PACKAGE):
            fix = "Give the unquantised model, or a smaller one."
            raise ConfigError(flag, f"{name} is quantised with {method}, which would run code from the hub. {fix}")


def load(name: str, flag: str, model_class: Any, gpu_dtype: torch.dtype | None) -> tuple[Any, Any]:
    """Load a model and its processor. The model goes to the GPU if there is one, unless `gpu_dtype` is None."""
    from transformers import AutoProcessor

    folder = look_up(name, flag)[1] or fetch(HubPath(name), FILES, "the weights")
    check_quantization(name, flag, folder)
    device, dtype = ("cuda", gpu_dtype) if gpu_dtype and torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        options = {"dtype": dtype, "device_map": device, "use_safetensors": True, **NO_DOWNLOADED_CODE}
        with patch_environment(USE_HUB_KERNELS="NO"):  # for the layers that fetch a kernel when they are built
            return model_class.from_pretrained(folder, **options).eval(), processor
    except torch.OutOfMemoryError:
        raise CheckpointError(f"{name} does not fit the GPU. Close other programs, or give a smaller {flag}.") from None
    except (OSError, ValueError, ImportError) as error:
        raise ConfigError(flag, f"{name} cannot be loaded as this kind of model: {error!s:.300}") from None
