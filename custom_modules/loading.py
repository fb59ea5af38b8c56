"""Build the transformer without weights, so that a config can be checked against it, and fill it later."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from h3core import stock
from h3core.custom_modules.transformer import ConfigurableH3Transformer
from h3core.errors import CheckpointError
from h3core.weights.shards import Shards


def empty_transformer(config: Mapping[str, Any], dtype: torch.dtype) -> ConfigurableH3Transformer:
    """Its parameters are frozen, on `meta`, and of the dtypes they will have."""
    with torch.device("meta"):
        model: ConfigurableH3Transformer = ConfigurableH3Transformer.from_config(dict(config))
    model.rope = type(model.rope)(model.config.rope_freq_dim, model.config.rope_theta)  # computed, never loaded
    for name, module in model.named_children():
        module.to(torch.float32 if stock.stays_float32(name) else dtype)
    model.requires_grad_(False)
    return model


def load_weights(model: ConfigurableH3Transformer, shards: Shards, device: torch.device) -> None:
    """Fill an empty transformer tensor by tensor; the checkpoint is never held a second time."""
    empty = dict(model.named_parameters())
    for problem, names in (("lacks", set(empty) - set(shards)), ("has the unknown tensor", set(shards) - set(empty))):
        if names:
            raise CheckpointError(
                f"{shards.folder} {problem} {min(names)}. It must be an H3 transformer for diffusers."
            )
    for name, like in empty.items():
        tensor = shards[name]
        if tensor.shape != like.shape:
            shapes = f"{list(tensor.shape)}, but its config.json says {list(like.shape)}"
            raise CheckpointError(f"{name} in {shards.folder} is {shapes}. Download it again.")
        owner, _, leaf = name.rpartition(".")
        weight = torch.nn.Parameter(tensor.to(device, like.dtype, copy=True), requires_grad=False)
        model.get_submodule(owner).register_parameter(leaf, weight)
    model.rope.to(device)
