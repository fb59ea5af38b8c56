"""Turn the change that a full fine-tune made into a LoRA. Only one layer of each model is in memory at a time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import torch

from h3core import __version__
from h3core.device import own_randomness
from h3core.errors import CheckpointError, ConfigError
from h3core.weights import kinds, native
from h3core.weights.comfyui.vaes import Track
from h3core.weights.differences import is_adaln, why_no_fit
from h3core.weights.hub import locate, looks_like_hub_id
from h3core.weights.lora_file import Lora, write_comfyui_lora, write_diffusers_lora
from h3core.weights.lora_tools.destination import check_new_file
from h3core.weights.lora_tools.low_rank import Errors, Target, decompose, summed_squares
from h3core.weights.pretrained import MINI, PARTITIONS, Pretrained
from h3core.weights.shards import open_weights
from h3core.weights.source import DiffusersSource, source_of

logger = logging.getLogger(__name__)


def extract(
    tuned: str,
    base: str,
    destination: Path,
    target: Target,
    choose: Callable[[Sequence[str]], Sequence[str]] = list,
    to: Literal["diffusers", "comfyui"] | None = None,
    dtype: torch.dtype | None = None,
    qkv: native.Qkv | None = None,
    track: Track = iter,
) -> Errors:
    """Write a LoRA for the linear layers that `choose` picks. The error counts every other change as lost."""
    check_new_file(destination)
    if target.rank is None:
        raise ConfigError("--rank", "is required. With --energy, it is the highest rank that a layer may get.")
    partition = partition_of(tuned)
    after, before = (open_model(name, partition, qkv) for name in (tuned, base))
    if qkv and not (after.qkv or before.qkv):
        raise ConfigError("--qkv", "has no effect, since both models are in diffusers' layout.")
    layers = choose([name.removesuffix(".weight") for name, form in after.meta_tensors.items() if form.ndim == 2])
    chosen = {f"{layer}.weight" for layer in layers}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    lora, errors = Lora(), Errors()
    with own_randomness(device, 0):
        for name in track(comparable(after, before, chosen)):
            change = after.weight(name).to(device, torch.float32, copy=True).sub_(before.weight(name).to(device))
            if not change.isfinite().all():
                raise CheckpointError(f"{name} is not finite in {tuned} or in {base}. Use an earlier step.")
            if name in chosen and change.any():
                lora[layer := name.removesuffix(".weight")], lost, whole = decompose(change, target)
                errors.add(layer, lost, whole, len(lora[layer].down))
            elif energy := summed_squares(change):
                errors.add(name, energy, energy)
    if not lora:
        raise CheckpointError(
            f"The chosen layers are the same in {tuned} and in {base}, so there is nothing to extract."
        )
    if adaln := next(filter(is_adaln, lora), None):
        logger.warning(
            "It adapts %s, which pruned and unpruned bases do not share. To avoid that, give --layers.", adaln
        )
    about = {
        "version": __version__,
        "base": base if looks_like_hub_id(base) else Path(base).name,
        "partition": partition,
    }
    (write_comfyui_lora if to == "comfyui" else write_diffusers_lora)(destination, lora, about, dtype)
    return errors


def partition_of(name: str) -> str:
    inside = [partition for partition in PARTITIONS if Path(name, partition).is_dir()]
    return inside[0] if inside else kinds.partition_named(name) or "transformer"


def open_model(name: str, partition: str, qkv: native.Qkv | None) -> DiffusersSource:
    """Open a transformer, or that of a checkpoint or a run."""
    if Path(name, partition).is_dir():
        path = Path(name, partition)
    elif name == MINI or (looks_like_hub_id(name) and not name.endswith(".safetensors")):
        path = Pretrained(name, partition).weights_folder(partition)
    else:
        path = locate(name)
    shards = open_weights(path)
    if kinds.identify(shards.meta_tensors, shards.metadata) == kinds.LORA:
        raise ConfigError(
            "", f"{name} is a LoRA, not a whole transformer. To make it smaller, use `h3core lora resize`."
        )
    source = source_of(path, shards, None if "proj_in.weight" in shards else qkv)
    if source.codings:
        logger.warning("%s is quantised, so its rounding counts as a change too. An unquantised file is better.", name)
    return source


def comparable(after: DiffusersSource, before: DiffusersSource, chosen: set[str]) -> list[str]:
    """List the tensors that both models have. Only AdaLN may differ, as between a pruned and an unpruned file."""
    shapes = [{name: form.shape for name, form in source.meta_tensors.items()} for source in (after, before)]
    unlike = {name for name in shapes[0].keys() | shapes[1].keys() if shapes[0].get(name) != shapes[1].get(name)}
    for name in sorted(unlike, key=is_adaln):
        if name in chosen or not is_adaln(name):
            fix = "Leave those layers out, as with --layers attn --layers ff." if is_adaln(name) else why_no_fit(name)
            raise CheckpointError(f"{after.path} and {before.path} do not have the same {name}. {fix}")
    return [name for name in shapes[0] if not (unlike and is_adaln(name))]
