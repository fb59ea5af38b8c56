"""Build the transformer without weights, so that a config can be checked against it, and fill it later."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from h3core import stock
from h3core.custom_modules.adapters import PROJECTIONS
from h3core.custom_modules.memory.folding import TABLE_ROWS, USUAL_WIDTH, FoldedAdaLN, TimeBasis
from h3core.custom_modules.memory.quantization import QuantizedLinear, Scheme
from h3core.custom_modules.transformer import ConfigurableH3Transformer
from h3core.errors import CheckpointError
from h3core.weights.shards import Shards

logger = logging.getLogger(__name__)

LARGE = re.compile(
    rf"transformer_blocks\.(\d+)\.(attn\.)?({'|'.join(map(re.escape, PROJECTIONS))}|adaln_proj\.linear)\.weight"
)


@dataclass(frozen=True)
class Storage:
    """How the main blocks' large frozen weights are held. `trained` names the ones that must stay as they are."""

    fold_adaln: bool = False
    quantize: Scheme | None = None
    trained: Collection[str] = ()

    def is_movable(self, name: str) -> bool:
        """Whether the weight may be quantised or streamed."""
        return bool(LARGE.fullmatch(name)) and name not in self.trained and not (self.fold_adaln and "adaln" in name)

    def quantizes(self, name: str) -> bool:
        return self.quantize is not None and self.is_movable(name) and "adaln" not in name


AS_STORED = Storage()


def empty_transformer(config: Mapping[str, Any], dtype: torch.dtype) -> ConfigurableH3Transformer:
    """Its parameters are frozen, on `meta`, and of the dtypes they will have."""
    with torch.device("meta"):
        model: ConfigurableH3Transformer = ConfigurableH3Transformer.from_config(dict(config))
    model.rope = type(model.rope)(model.config.rope_freq_dim, model.config.rope_theta)  # computed, never loaded
    for name, module in model.named_children():
        module.to(torch.float32 if stock.stays_float32(name) else dtype)
    model.requires_grad_(False)
    return model


def shrink_empty(model: ConfigurableH3Transformer, storage: Storage) -> None:
    """Give an empty transformer the shapes that `load_weights` would, for the planner."""
    for name, weight in list(model.named_parameters()):
        if storage.quantize and storage.quantizes(name):
            model.set_submodule(name.removesuffix(".weight"), QuantizedLinear(weight, storage.quantize))
    if storage.fold_adaln:
        model.time_table = torch.zeros(TABLE_ROWS, USUAL_WIDTH)
        for block in model.transformer_blocks:
            bias = block.adaln_proj.linear.bias
            block.adaln_proj = FoldedAdaLN(bias.float().new_empty(len(bias), USUAL_WIDTH), bias.float(), bias.dtype)


@torch.no_grad()
def load_weights(
    model: ConfigurableH3Transformer, shards: Shards, device: torch.device, storage: Storage = AS_STORED
) -> None:
    """Fill an empty transformer tensor by tensor, each straight into its final form and place.

    Blocks are streamed as `model.block_plans` says.
    """
    empty = dict(model.named_parameters())
    check_shapes(empty, shards)
    for name, like in empty.items():
        if storage.fold_adaln and ".adaln_proj." in name:
            continue
        path, _, leaf = name.rpartition(".")
        owner, block = model.get_submodule(path), LARGE.fullmatch(name)
        streams = bool(
            block and model.block_plans and model.block_plans[int(block[1])].stream and storage.is_movable(name)
        )
        if storage.quantize and storage.quantizes(name):
            model.set_submodule(path, owner := QuantizedLinear(shards[name].to(device, like.dtype), storage.quantize))
            tensor = owner.weight.data
        else:
            tensor = shards[name].to(like.dtype) if streams else shards[name].to(device, like.dtype, copy=True)
        if block and streams:
            model.streamer.add(int(block[1]), owner, leaf, tensor, device)
        else:
            owner.register_parameter(leaf, torch.nn.Parameter(tensor, requires_grad=False))
    model.rope.to(device)
    if storage.fold_adaln:
        fold_adaln(model, shards, device)


def check_shapes(empty: Mapping[str, torch.Tensor], shards: Shards) -> None:
    for problem, names in (("lacks", set(empty) - set(shards)), ("has the unknown tensor", set(shards) - set(empty))):
        if names:
            raise CheckpointError(
                f"{shards.folder} {problem} {min(names)}. It must be an H3 transformer for diffusers."
            )
    for name, like in empty.items():
        if shards.shapes[name] != list(like.shape):
            shapes = f"{shards.shapes[name]}, but its config.json says {list(like.shape)}"
            raise CheckpointError(f"{name} in {shards.folder} is {shapes}. Download it again.")


def fold_adaln(model: ConfigurableH3Transformer, shards: Shards, device: torch.device) -> None:
    basis = TimeBasis(lambda times: torch.nn.functional.silu(model.time_embedder(model.time_proj(times))), device)
    worst = 0.0
    for index, block in enumerate(model.transformer_blocks):
        name = f"transformer_blocks.{index}.adaln_proj.linear"
        block.adaln_proj, error = basis.fold(shards[f"{name}.weight"], shards[f"{name}.bias"], block.norm1.weight.dtype)
        worst = max(worst, error)
    width = max(block.adaln_proj.weight.shape[1] for block in model.transformer_blocks)
    model.time_table = basis.table[:, :width].contiguous()
    logger.info("Folded AdaLN onto %d basis vectors; its largest error is %.2f of bf16's rounding.", width, worst)
