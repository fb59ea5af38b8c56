"""Convert a LoRA or a transformer between diffusers' and ComfyUI's forms, tensor by tensor."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from diffusers import MiniMaxH3Transformer3DModel

from h3core.errors import CheckpointError, ConfigError, suggest
from h3core.files import atomic
from h3core.stock import stays_float32
from h3core.weights import codes, kinds, native
from h3core.weights.differences import Update, is_adaln, is_difference
from h3core.weights.lora_dialects import read_lora, read_update
from h3core.weights.lora_file import write_comfyui_lora, write_diffusers_lora
from h3core.weights.projection import check_same_table, check_update
from h3core.weights.shards import Shards, Tensors, write_shards, write_tensors
from h3core.weights.source import ROPE, TIME_TABLE, DiffusersSource, open_source
from h3core.weights.stored_lora import Strength, lora_file_in

logger = logging.getLogger(__name__)


def convert(
    source: Path,
    destination: Path,
    to: Literal["diffusers", "comfyui"],
    qkv: native.Qkv | None = None,
    merge: Sequence[Path] = (),
    lora_qkv: native.Qkv | None = None,
    strength: Strength | None = None,
    merge_strengths: Sequence[Strength] = (),
    dtype: torch.dtype | None = None,
) -> None:
    """Convert `source` for diffusers or ComfyUI. Nothing that exists is overwritten.

    `qkv` and `strength` apply to the source. `lora_qkv` and `merge_strengths` apply to the LoRAs in `merge`.
    Without a `dtype`, a LoRA is written in float32, and a transformer in the dtypes that it has.
    """
    if (destination := destination.resolve()) == Path.cwd().resolve():
        raise ConfigError("", "The destination is the current folder. Name a new folder or file in it.")
    if lora_qkv and not merge:
        raise ConfigError("--lora-qkv", "needs --merge. To set the QKV order of the source, use --qkv.")
    if destination.is_file() or (destination.is_dir() and any(destination.iterdir())):
        raise ConfigError("", f"{destination} exists already. Choose another destination.")
    file = lora_file_in(source)
    is_lora = any("lora" in key or is_difference(key) for key in (Shards(file.parent, files=[file]) if file else ()))
    is_folder = to == "diffusers" and not is_lora
    if is_folder == (destination.suffix == ".safetensors"):
        form = "a folder" if is_folder else "a .safetensors file"
        raise ConfigError("", f"{destination} must be {form} for a {'LoRA' if is_lora else 'transformer'} in {to}.")
    if is_lora and merge:
        raise ConfigError("--merge", f"{source} is a LoRA. Give the transformer as the source, and merge the LoRA.")
    if not is_lora and strength not in (None, Strength()):
        raise ConfigError("", f"{source} is not a LoRA. Put --lora-scale and --lora-alpha after their --merge.")
    if is_lora:
        lora, about = read_lora(source, qkv, strength=strength)
        check_names(lora, source)
        (write_diffusers_lora if to == "diffusers" else write_comfyui_lora)(destination, lora, about, dtype)
        return
    model = open_source(source, qkv)
    with torch.device("meta"):
        stock = MiniMaxH3Transformer3DModel.from_config(model.config)
    if is_folder and model.time_table is not None:
        problem = f"{source} is pruned: it has no time embedder, so it cannot become a stock model."
        raise CheckpointError(f"{problem} Start from an unpruned file.")
    expected = {name for name in stock.state_dict() if model.time_table is None or not name.startswith("time_embedder")}
    if odd := expected ^ model.meta_tensors.keys():
        raise CheckpointError(f"{source} is not a complete MiniMax H3 transformer: {min(odd)} is missing or unknown.")
    head_dim, strengths = stock.config.attention_head_dim, merge_strengths or [Strength()] * len(merge)
    loras = [read_to_merge(path, model, lora_qkv, head_dim, own) for path, own in zip(merge, strengths, strict=True)]
    forms = in_dtype(model, dtype)
    if not is_folder:
        write_single_file(destination, model, forms, loras, stock)
        return
    if destination.is_dir():
        destination.rmdir()
    with atomic(destination) as folder:
        write_shards(folder, forms, partial(merged, model, loras))
        stock.save_config(folder)


def in_dtype(model: DiffusersSource, dtype: torch.dtype | None) -> dict[str, torch.Tensor]:
    """Give the weights a dtype, except those that H3 keeps in float32, and a pruned file's small AdaLN layers."""

    def stays(name: str) -> bool:
        return dtype is None or stays_float32(name) or (model.time_table is not None and is_adaln(name))

    return {name: form if stays(name) else form.to(dtype) for name, form in model.meta_tensors.items()}


def check_names(lora: Iterable[str], path: Path) -> None:
    """Check a LoRA's layer names without a model, against the layers that H3 has at any size."""
    with torch.device("meta"):
        model = MiniMaxH3Transformer3DModel(num_layers=1, num_refiner_layers=1)
    layers = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    for name in lora:
        if (first := re.sub(r"blocks\.\d+\.", "blocks.0.", name)) not in layers:
            raise CheckpointError(f"{path} adapts {name}, which H3 does not have. {suggest(first, layers)}")


def read_to_merge(
    path: Path, model: DiffusersSource, qkv: native.Qkv | None, head_dim: int, strength: Strength
) -> Update:
    update, about = read_update(path, qkv, head_dim, strength)
    check_update(update, {name: form.shape for name, form in model.meta_tensors.items()}, path)
    if model.time_table is not None:
        check_same_table(update, about, path, kinds.partition_named(model.path.name))
    return update


def merged(model: DiffusersSource, loras: Sequence[Update], name: str) -> torch.Tensor:
    weight = model.weight(name)
    for update in loras:
        weight = update.added_to(name, weight)
    return weight


def write_single_file(path: Path, model: DiffusersSource, forms: Tensors, loras: Sequence[Update], stock: Any) -> None:
    """Write a ComfyUI file. Layers stay quantised, unless a LoRA changes them: rounding would lose most of it."""
    meta_tensors: dict[str, torch.Tensor] = {}
    loaders: dict[str, Callable[[], torch.Tensor]] = {}

    def add(key: str, value: torch.Tensor, load: Callable[[], torch.Tensor] | None = None) -> None:
        meta_tensors[key], loaders[key] = value, load or (lambda: value)

    def joined(key: str, part: Callable[[str], torch.Tensor]) -> torch.Tensor:
        return native.join_rows([part(name) for name in native.diffusers_names(key)], key)

    def joined_codes(key: str, dtype: torch.dtype) -> torch.Tensor:
        return joined(key, lambda name: model.codes(name)[0]).view(dtype)

    changed = {name for own in loras for name in (*own.differences, *(f"{layer}.weight" for layer in own.lora))}
    widened = 0
    for key, names in native.by_native_name(model.meta_tensors).items():
        form, coding = joined(key, forms.__getitem__), model.codings.get(names[0])
        if coding is None or changed.intersection(names):
            add(key, form, partial(joined, key, partial(merged, model, loras)))
            widened += coding is not None
        else:
            add(key, form.to(dtype := codes.DTYPES[coding.scheme]), partial(joined_codes, key, dtype))
            add(f"{key}_scale", form[:, :1].float(), partial(joined, key, lambda name: model.codes(name)[1]))
            add(key.removesuffix("weight") + "comfy_quant", coding.describe())
    config = stock.config
    add(ROPE, type(stock.rope)(config.rope_freq_dim, config.rope_theta).inv_freq)
    if model.time_table is not None:
        add(TIME_TABLE, model.time_table)
    if widened:
        logger.info("%d quantised layers are changed by the LoRA, so they are written unquantised.", widened)
    write_tensors(path, meta_tensors, load=lambda key: loaders[key]())
