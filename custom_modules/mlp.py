"""MLP processors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from h3core.custom_modules.chunking import map_rows
from h3core.custom_modules.modulation import Modulation
from h3core.custom_modules.processor import Processor
from h3core.errors import ConfigError
from h3core.packing import PackedLayout


class MLPProcessor(Processor):
    """Override `forward`."""

    def forward(self, ff: Any, hidden_states: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        """`ff` is the block's stock SwiGLU module. (batch, rows, hidden) in and out."""
        raise NotImplementedError(f"{type(self).__name__} must define `forward`.")

    def _half_block(
        self, ff: Any, hidden_states: torch.Tensor, adaln: Modulation, layout: PackedLayout
    ) -> torch.Tensor:
        return adaln.leave(hidden_states, self(ff, adaln.enter(hidden_states), layout))


class PlainMLP(MLPProcessor):
    """The stock MLP, on all rows at once."""

    exact = True

    def forward(self, ff: Any, hidden_states: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        output: torch.Tensor = ff(hidden_states)
        return output


class ChunkedMLP(PlainMLP):
    """The stock MLP on `chunk_size` rows at a time, so the wide SwiGLU activation never exists whole.

    A subclass's `forward` gets one chunk at a time.
    """

    def __init__(self, chunk_size: int = 1024) -> None:
        super().__init__()
        if chunk_size < 1:
            raise ConfigError("chunk_size", f"must be at least 1, got {chunk_size}.")
        self.chunk_size = chunk_size

    def _half_block(
        self, ff: Any, hidden_states: torch.Tensor, adaln: Modulation, layout: PackedLayout
    ) -> torch.Tensor:
        def on_chunk(chunk: torch.Tensor, table: torch.Tensor, start: int) -> torch.Tensor:
            local = replace(adaln, table=table).for_rows(start, start + chunk.shape[1])
            return MLPProcessor._half_block(self, ff, chunk, local, layout)

        weights = [weight for owner in (ff, adaln.norm, self) for weight in owner.parameters() if weight.requires_grad]
        return map_rows(on_chunk, hidden_states, adaln.table, weights, self.chunk_size)
