"""Build the transformer without weights, so that a config can be checked against it, and fill it later."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from h3core import stock
from h3core.custom_modules.lora.adapters import PROJECTIONS
from h3core.custom_modules.memory.folding import TABLE_ROWS, USUAL_WIDTH, FoldedAdaLN, FoldedNormOut, TimeBasis
from h3core.custom_modules.memory.quantization import Quantize, QuantizedLinear, coding_for
from h3core.custom_modules.transformer import ConfigurableH3Transformer
from h3core.errors import CheckpointError
from h3core.reporting.console import progress
from h3core.weights.codes import Coding
from h3core.weights.source import DiffusersSource

logger = logging.getLogger(__name__)

LARGE = re.compile(
    rf"transformer_blocks\.(\d+)\.(attn\.)?({'|'.join(map(re.escape, PROJECTIONS))}|adaln_proj\.linear)\.weight"
)


@dataclass(frozen=True)
class Storage:
    """How the main blocks' large frozen weights are stored."""

    fold_adaln: bool = False
    quantize: Quantize | None = None
    trained: Collection[str] = ()  # these stay as they are
    codings: Mapping[str, Coding] = field(default_factory=dict)  # weights that come quantised stay so

    def is_large(self, name: str) -> bool:
        return bool(LARGE.fullmatch(name)) and not self.is_folded(name)

    def is_movable(self, name: str) -> bool:
        """Whether the weight may be quantised or streamed."""
        return self.is_large(name) and name not in self.trained

    def is_folded(self, name: str) -> bool:
        return self.fold_adaln and ".adaln_proj." in name

    def coding(self, name: str) -> Coding | None:
        if not self.is_movable(name):
            return None
        if name in self.codings:
            return self.codings[name]
        return coding_for(self.quantize) if self.quantize and "adaln" not in name else None


def empty_transformer(
    config: Mapping[str, Any], dtype: torch.dtype, time_table: torch.Tensor | None = None
) -> ConfigurableH3Transformer:
    """Build a transformer on `meta`, frozen and in its final dtypes. With a `time_table` it is a pruned one."""
    with torch.device("meta"):
        model: ConfigurableH3Transformer = ConfigurableH3Transformer.from_config(dict(config))
    model.rope = type(model.rope)(model.config.rope_freq_dim, model.config.rope_theta)  # computed, never loaded
    for name, module in model.named_children():
        module.to(torch.float32 if stock.stays_float32(name) else dtype)
    if time_table is not None:
        fold_empty(model, time_table)
        model.time_embedder, model.norm_out = None, FoldedNormOut(model.norm_out)
    model.requires_grad_(False)
    return model


def fold_empty(model: ConfigurableH3Transformer, time_table: torch.Tensor) -> None:
    model.time_table = time_table
    for block in model.transformer_blocks:
        bias = block.adaln_proj.linear.bias
        block.adaln_proj = FoldedAdaLN(bias.new_empty(len(bias), time_table.shape[1]), bias, bias.dtype)


def shrink_empty(model: ConfigurableH3Transformer, storage: Storage) -> None:
    """Give an empty transformer the shapes that `load_weights` would, for the planner."""
    for name, _ in list(model.named_parameters()):
        if coding := storage.coding(name):
            path = name.removesuffix(".weight")
            model.set_submodule(path, QuantizedLinear(model.get_submodule(path), coding))
    if storage.fold_adaln and model.time_table is None:
        fold_empty(model, torch.zeros(TABLE_ROWS, USUAL_WIDTH))


@torch.no_grad()
def load_weights(
    model: ConfigurableH3Transformer,
    source: DiffusersSource,
    device: torch.device,
    storage: Storage | None = None,
    later: Collection[str] = (),
) -> None:
    """Fill an empty transformer tensor by tensor, each straight into its final form and place.

    Blocks are streamed as `model.block_plans` says. The weights named in `later` stay empty.
    """
    storage = storage or Storage(codings=source.codings)
    empty = dict(model.named_parameters())
    folds = storage.fold_adaln and source.time_table is None
    check_shapes(empty, source)

    if folds:  # first, while there is room for its temporaries
        for name in [name for name in empty if name.startswith("time_embedder")]:
            load_weight(model, name, source, device, storage)
            del empty[name]
        fold_adaln(model, source, device)
    names = [name for name in empty if name not in later and not (folds and storage.is_folded(name))]
    with progress("Loading the transformer", sum(stored_bytes(source, name) for name in names), in_bytes=True) as bar:
        for name in names:
            load_weight(model, name, source, device, storage)
            bar.update(stored_bytes(source, name))
    model.rope.to(device)
    if model.time_table is not None:
        model.time_table = model.time_table.to(device)


def load_weight(
    model: ConfigurableH3Transformer, name: str, source: DiffusersSource, device: torch.device, storage: Storage
) -> None:
    """Fill in one weight. One that is streamed visits the device only if it has to be quantised there."""
    path, _, leaf = name.rpartition(".")
    owner, dtype, coding = model.get_submodule(path), model.get_parameter(name).dtype, storage.coding(name)
    index = int(name.split(".")[1]) if storage.is_movable(name) else None
    streamed = index is not None and model.block_plans and model.block_plans[index].stream
    if coding and name in storage.codings:
        codes, scales = source.codes(name)
        codes = codes if streamed else codes.to(device, copy=True)
        owner = QuantizedLinear(owner, coding, (codes, scales.to(device, copy=True)))
    else:
        weight = source.weight(name)
        weight = weight.to(dtype) if streamed and not coding else weight.to(device, dtype, copy=True)
        owner.register_parameter(leaf, torch.nn.Parameter(weight, requires_grad=False))
        if coding:
            owner = QuantizedLinear(owner, coding)
    model.set_submodule(path, owner)
    if index is not None and streamed:
        model.streamer.add(index, owner, leaf, device)


def stored_bytes(source: DiffusersSource, name: str) -> int:
    """Count the bytes that are read for a weight. A quantised one has one byte for each element."""
    like = source.meta_tensors[name]
    return like.numel() if name in source.codings else like.nbytes


def check_shapes(empty: Mapping[str, torch.Tensor], source: DiffusersSource) -> None:
    for problem, names in (
        ("lacks", empty.keys() - source.meta_tensors),
        ("has the unknown tensor", source.meta_tensors.keys() - empty),
    ):
        if names:
            raise CheckpointError(f"{source.path} {problem} {min(names)}. Give a complete MiniMax H3 transformer.")
    for name, like in empty.items():
        if source.meta_tensors[name].shape != like.shape:
            shapes = f"{list(source.meta_tensors[name].shape)}, but the model's dimensions say {list(like.shape)}"
            raise CheckpointError(f"{name} in {source.path} is {shapes}. Download it again.")


def fold_adaln(model: ConfigurableH3Transformer, source: DiffusersSource, device: torch.device) -> None:
    basis = TimeBasis(lambda times: torch.nn.functional.silu(model.time_embedder(model.time_proj(times))), device)
    worst = 0.0
    with progress("Folding AdaLN", len(model.transformer_blocks)) as bar:
        for index, block in enumerate(model.transformer_blocks):
            linear = f"transformer_blocks.{index}.adaln_proj.linear"
            block.adaln_proj, error = basis.fold(
                source.weight(f"{linear}.weight"), source.weight(f"{linear}.bias"), block.norm1.weight.dtype
            )
            worst = max(worst, error)
            bar.update()
    width = max(block.adaln_proj.linear.in_features for block in model.transformer_blocks)
    model.time_table = basis.table[:, :width].contiguous()
    logger.info("Folded AdaLN onto %d basis vectors; its largest error is %.2f of bf16's rounding.", width, worst)
