"""Add LoRAs up into one. Side by side their ranks add, and the result is exact."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from h3core import __version__
from h3core.errors import CheckpointError, ConfigError
from h3core.files import PARTIAL
from h3core.weights import native
from h3core.weights.convert import check_names
from h3core.weights.differences import Update, why_no_fit
from h3core.weights.lora_dialects import read_update
from h3core.weights.lora_file import Pair, is_shared_by_partitions, write_comfyui_lora, write_diffusers_lora
from h3core.weights.lora_metadata import trigger_words_of
from h3core.weights.lora_tools.destination import check_new_file
from h3core.weights.lora_tools.low_rank import Errors, Target
from h3core.weights.lora_tools.resize import resize
from h3core.weights.stored_lora import StoredLora, Strength

logger = logging.getLogger(__name__)


def merge(
    sources: Sequence[tuple[Path, Strength]],
    destination: Path,
    target: Target,
    to: Literal["diffusers", "comfyui"] | None = None,
    dtype: torch.dtype | None = None,
    qkv: native.Qkv | None = None,
) -> Errors | None:
    """Write the sum of LoRAs, each at its strength. With a `target`, resize it, and return what that loses."""
    check_new_file(destination)
    files = [StoredLora(path, strength) for path, strength in sources]
    total = Update({}, {})
    for stored in files:
        update, _ = read_update(stored.file, qkv, strength=stored.strength)
        if stored.strength.alpha is None and stored.strength.scale != 1:  # reading it has not warned then
            StoredLora(stored.file).warn_if_no_alpha()
        check_names(update.lora, stored.file)
        add_to(total, update, stored.file)
    about = describe(files, total)
    if to == "diffusers" and total.differences:
        raise ConfigError("--to", "diffusers does not load the .diff and .diff_b keys of these files. Use comfyui.")

    def write(path: Path, own_dtype: torch.dtype | None) -> None:
        if to == "comfyui" or (to is None and (files[0].in_native_names or total.differences)):
            write_comfyui_lora(path, total.lora, about, own_dtype, total.differences)
        else:
            write_diffusers_lora(path, total.lora, about, own_dtype)

    if not target:
        write(destination, dtype)
        return None
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, ".", destination.parent) as folder:
        write(exact := Path(folder, "exact.safetensors"), None)
        return resize(exact, destination, target, dtype)


def add_to(total: Update, update: Update, path: Path) -> None:
    for name, (down, up, scale) in update.lora.items():
        earlier = total.lora.get(name, Pair(down[:0], up[:, :0]))
        check_shape(path, name, (len(up), down.shape[1]), (len(earlier.up), earlier.down.shape[1]))
        total.lora[name] = Pair(torch.cat([earlier.down, down]), torch.cat([earlier.up, scale * up], dim=1))
    for name, difference in update.differences.items():
        check_shape(path, name, difference.shape, total.differences.get(name, difference).shape)
        total.differences[name] = total.differences.get(name, 0) + difference


def check_shape(path: Path, name: str, shape: Sequence[int], earlier: Sequence[int]) -> None:
    if tuple(shape) != tuple(earlier):
        sizes = f"{list(shape)}, but an earlier file as {list(earlier)}"
        raise CheckpointError(f"{path} adapts {name} as {sizes}. {why_no_fit(name)}")


def describe(files: Sequence[StoredLora], total: Update) -> dict[str, Any]:
    """Build the result's metadata. It names its sources without their folders."""
    partitions = list(dict.fromkeys(file.about["partition"] for file in files if "partition" in file.about))
    if len(partitions) > 1:
        if odd := [layer for layer in total.layers if not is_shared_by_partitions(f"{layer}.")]:
            raise CheckpointError(f"These LoRAs are for different partitions, in which {odd[0]} differs. Merge others.")
        logger.warning(
            "These LoRAs are for different partitions. The result is for %s, as the first is.", partitions[0]
        )
    bases = {str(file.about["base"]) for file in files if "base" in file.about}
    processors = [own for file in reversed(files) if isinstance(own := file.about.get("attn_configs"), Mapping)]
    return {
        "version": __version__,
        **({"base": bases.pop()} if len(bases) == 1 else {}),
        **({"partition": partitions[0]} if partitions else {}),
        "trigger_words": sorted({word for file in files for word in trigger_words_of(file.about, file.metadata)}),
        "merged": [{"file": file.file.name, "strength": file.strength.scale} for file in files],
        "attn_configs": {name: record for own in processors for name, record in own.items()},
    }
