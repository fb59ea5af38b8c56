"""Random weights that are drawn when they are asked for, and never stored."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel

from h3core import stock
from h3core.custom_modules.loading import empty_transformer
from h3core.files import derive_seed
from h3core.weights.source import DiffusersSource


class RandomSource(DiffusersSource):
    """A bf16 checkpoint in which a name always gives the same weight. Layers keep the size of their input."""

    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        self.path, self.config, self.device = Path("random weights"), config, device
        self.meta_tensors = dict(empty_transformer(config, torch.bfloat16).named_parameters())
        self.codings, self.time_table = {}, None
        self.shards = {}  # no file holds any
        self.text_dim: int = self.meta_tensors["context_embedder.weight"].shape[1]

    def weight(self, name: str) -> torch.Tensor:
        like = self.meta_tensors[name]
        generator = torch.Generator(self.device).manual_seed(derive_seed(name))
        weight = torch.empty(like.shape, dtype=like.dtype, device=self.device)
        if like.ndim > 1:
            return weight.normal_(std=like.shape[1] ** -0.5, generator=generator)
        return weight.normal_(mean=0 if name.endswith(".bias") else 1, std=0.02, generator=generator)


def stock_model(source: RandomSource, dtype: torch.dtype, shares_weights: bool = False) -> Any:
    """The stock class, frozen. If it `shares_weights`, every block holds the tensors of the first."""
    with torch.device("meta"):
        model = MiniMaxH3Transformer3DModel(**source.config)
    weights: dict[str, torch.Tensor] = {}
    for name in source.meta_tensors:
        if shares_weights and name.startswith("transformer_blocks."):
            in_first = f"transformer_blocks.0.{name.split('.', 2)[2]}"
            if in_first in weights:
                weights[name] = weights[in_first]
                continue
        weights[name] = source.weight(name).to(torch.float32 if stock.stays_float32(name) else dtype)
    model.load_state_dict(weights, assign=True)
    model.rope = type(model.rope)(model.config.rope_freq_dim, model.config.rope_theta).to(source.device)
    return model.requires_grad_(False)
