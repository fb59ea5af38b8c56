"""MLP processors."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from h3core.custom_modules.memory.chunking import map_rows
from h3core.custom_modules.memory.replay import RECOMPUTING, without_down_projection
from h3core.custom_modules.modulation import Modulation
from h3core.custom_modules.processors.base import Processor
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
        if torch.compiler.is_compiling():
            return adaln.leave(hidden_states, self(ff, adaln.enter(hidden_states), layout))
        # Only a trained gate, or a subclass's own arithmetic, needs the value of a recomputed output.
        unneeded = RECOMPUTING.get() and not adaln.table.requires_grad and type(self).forward is PlainMLP.forward
        with without_down_projection(ff) if unneeded else nullcontext():
            return adaln.leave(hidden_states, self(ff, adaln.enter(hidden_states), layout))


class PlainMLP(MLPProcessor):
    """The stock MLP, on all rows at once."""

    exact = True
    splits = True

    def forward(self, ff: Any, hidden_states: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        output: torch.Tensor = ff(hidden_states)
        return output


class ChunkedMLP(PlainMLP):
    """The stock MLP on `chunk_size` rows at a time, so the wide SwiGLU activation never exists whole.

    A subclass's `forward` gets one chunk at a time.
    """

    splits = True

    def __init__(self, chunk_size: int = 1024) -> None:
        super().__init__()
        if chunk_size < 1:
            raise ConfigError("chunk_size", f"must be at least 1, got {chunk_size}.")
        self.chunk_size = chunk_size

    def _half_block(
        self, ff: Any, hidden_states: torch.Tensor, adaln: Modulation, layout: PackedLayout
    ) -> torch.Tensor:
        def on_chunk(chunk: torch.Tensor, table: torch.Tensor, start: int) -> torch.Tensor:
            local = Modulation(adaln.norm, table, adaln.runs).for_rows(start, start + chunk.shape[1])
            return MLPProcessor._half_block(self, ff, chunk, local, layout)

        if torch.compiler.is_compiling():
            # The number of chunks follows from the video's rows alone, so that every caption gets the same graph.
            count = -(-layout.latent_frames * layout.rows_per_frame // self.chunk_size) or 1
            size = hidden_states.shape[1] // count
            ends = [(i * size, (i + 1) * size if i < count - 1 else None) for i in range(count)]
            return torch.cat(
                [on_chunk(hidden_states[:, start:stop], adaln.table, start) for start, stop in ends], dim=1
            )
        weights = [weight for owner in (ff, adaln.norm, self) for weight in owner.parameters() if weight.requires_grad]
        return map_rows(on_chunk, hidden_states, adaln.table, weights, self.chunk_size)
