"""Read a frozen adapter's file, check it against the transformer, and fit its AdaLN keys to a time table."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import torch

from h3core.config.schema import under
from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.lora.adapters import FrozenAdapterConfig
from h3core.custom_modules.memory.folding import FoldedAdaLN
from h3core.errors import CheckpointError
from h3core.weights import kinds
from h3core.weights.differences import Update
from h3core.weights.hub import locate
from h3core.weights.lora_dialects import read_update
from h3core.weights.projection import TimeFit, adaln_widths, check_update, fit_to_table, project
from h3core.weights.stored_lora import Strength
from h3core.weights.time_embedder import TimeEmbedder, time_curve

logger = logging.getLogger(__name__)

MOST_RESIDUAL = 0.01  # a table that was made from the same time embedder gives far less


@dataclass(frozen=True)
class FrozenAdapter:
    config: FrozenAdapterConfig
    update: Update
    about: dict[str, Any]
    full_width: int | None  # the inputs of its AdaLN keys, if it has some for an unpruned model

    @classmethod
    def read(cls, config: FrozenAdapterConfig, model: ConfigurableH3Transformer) -> FrozenAdapter:
        """Read the file, and check it against a transformer that has no adapters and is not folded yet."""
        strength = Strength(config.scale, config.alpha)
        with under("path"):
            update, about = read_update(locate(config.path), config.qkv, model.config.attention_head_dim, strength)
        width, table = max(adaln_widths(update).values(), default=0), model.time_table
        full_width = width if width > (0 if table is None else table.shape[1]) else None
        shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
        check_update(update, shapes, config.path, None if table is None else full_width)
        return cls(config, update, about, full_width)

    @property
    def is_for_one_pruned_file(self) -> bool:
        """Whether its AdaLN keys read a time table. They are then right only with the table they were made for."""
        return self.full_width is None and bool(adaln_widths(self.update))

    def fitted_to(self, model: ConfigurableH3Transformer, time_embedder: TimeEmbedder | None) -> Update:
        """Project the full-width AdaLN keys of the layers that read a time table. An empty model needs no embedder."""
        if self.full_width is None or model.time_table is None:
            return self.update
        owners = {layer: model.get_submodule(layer.removesuffix(".linear")) for layer in adaln_widths(self.update)}
        widths = {layer: own.linear.in_features for layer, own in owners.items() if isinstance(own, FoldedAdaLN)}
        if not widths:
            return self.update
        if time_embedder is None:
            assert model.proj_in.weight.is_meta  # so only the shapes matter
            zeros = torch.zeros(self.full_width, model.time_table.shape[1])
            fits = {width: TimeFit(zeros[:, :width], zeros[:, 0], 0) for width in widths.values()}
        else:
            curve = time_curve(time_embedder, len(model.time_table))
            fits = {width: fit_to_table(curve, model.time_table[:, :width]) for width in set(widths.values())}
            self._report(max(fit.residual for fit in fits.values()), is_pruned=model.time_embedder is None)
        return project(self.update, {layer: fits[width] for layer, width in widths.items()})

    def _report(self, residual: float, is_pruned: bool) -> None:
        fitted = f"The AdaLN keys of {self.config.path} fit the time table with an error of {residual:.1e}."
        if residual <= MOST_RESIDUAL:
            logger.info("%s", fitted)
        elif is_pruned:
            fix = f"Set {kinds.BASE_KEY} to the model that the pruned file was made from, or use an unpruned file."
            raise CheckpointError(f"{fitted} That is too much to use them. {fix}")
        else:
            logger.warning("%s To play them exactly, set memory.fold_adaln to false.", fitted)
