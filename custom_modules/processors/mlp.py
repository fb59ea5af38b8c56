"""MLP processors."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from h3core import stock
from h3core.custom_modules.memory.chunking import Chunking, map_rows
from h3core.custom_modules.memory.pointwise import feed_forward
from h3core.custom_modules.memory.replay import without_down_projection
from h3core.custom_modules.modulation import Modulation
from h3core.custom_modules.passes import Visit
from h3core.custom_modules.processors.base import Processor
from h3core.errors import ConfigError
from h3core.packing import PackedLayout


class MLPProcessor(Processor):
    """Computes a block's MLP, between AdaLN's modulation and its gate. A subclass defines `forward`."""

    def forward(self, ff: Any, hidden_states: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        """Return the MLP's output, (batch, rows, hidden) like `hidden_states`. `ff` is the block's stock SwiGLU.

        It runs in each forward pass, and again in a recomputation.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `forward`.")

    def _half_block(
        self, ff: Any, hidden_states: torch.Tensor, adaln: Modulation, layout: PackedLayout, visit: Visit
    ) -> torch.Tensor:
        """The block's second half: norm, modulation, MLP, gate and residual."""
        if torch.compiler.is_compiling():
            return adaln.leave(hidden_states, self(ff, adaln.enter(hidden_states), layout))
        modulated = adaln.enter(hidden_states)
        with self._without_unread_work(adaln, visit):
            update = self(ff, modulated, layout)
        del modulated
        return adaln.leave(hidden_states, update)

    def _without_unread_work(self, adaln: Modulation, visit: Visit) -> AbstractContextManager[Any]:
        # A trained gate, or a subclass's own arithmetic, needs the value of a recomputed output.
        if visit.is_repeat and not adaln.table.requires_grad and type(self).forward is PlainMLP.forward:
            return without_down_projection(visit.block, self)
        return nullcontext()


class PlainMLP(MLPProcessor):
    """The stock MLP, on all rows at once."""

    exact = True
    splits = True

    def forward(self, ff: Any, hidden_states: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        return feed_forward(ff, hidden_states)


class ChunkedMLP(PlainMLP):
    """The stock MLP on `chunk_size` rows at a time, so the wide SwiGLU activation never exists whole.

    A subclass's `forward` gets one chunk at a time, and what it reports arrives once for each chunk.
    """

    splits = True

    def __init__(self, chunk_size: int = 1024) -> None:
        super().__init__()
        if chunk_size < 1:
            raise ConfigError("chunk_size", f"must be at least 1, got {chunk_size}.")
        self.chunk_size = chunk_size

    def _half_block(
        self, ff: Any, hidden_states: torch.Tensor, adaln: Modulation, layout: PackedLayout, visit: Visit
    ) -> torch.Tensor:
        def on_chunk(chunk: torch.Tensor, table: torch.Tensor, start: int) -> torch.Tensor:
            local = Modulation(adaln.norm, table, adaln.runs).for_rows(start, start + chunk.shape[1])
            return MLPProcessor._half_block(self, ff, chunk, local, layout, visit)

        def on_checkpointed_chunk(chunk: torch.Tensor, table: torch.Tensor, start: int) -> torch.Tensor:
            with visit.again():
                return on_chunk(chunk, table, start)

        if torch.compiler.is_compiling():
            # Each number of chunks is a graph of its own. So it does not depend on the caption, and as a power of two
            # it serves many sizes of clip.
            count = 1
            while count * self.chunk_size < layout.video_rows:
                count *= 2
            size = hidden_states.shape[1] // count
            ends = [(i * size, (i + 1) * size if i < count - 1 else None) for i in range(count)]
            outputs = [on_chunk(hidden_states[:, start:stop], adaln.table, start) for start, stop in ends]
            return torch.cat(outputs, dim=1)
        owners = (ff, adaln.norm, self)
        if torch.is_grad_enabled() and any(stock.has_hooks(module) for owner in owners for module in owner.modules()):
            # A hook may take a loss, so it must see tensors with gradients, which `map_rows` does not make.
            chunks = hidden_states.split(self.chunk_size, dim=1)
            outputs = [
                checkpoint(on_checkpointed_chunk, chunk, adaln.table, number * self.chunk_size, use_reentrant=False)
                for number, chunk in enumerate(chunks)
            ]
            return torch.cat(outputs, dim=1)
        weights = [weight for owner in owners for weight in owner.parameters() if weight.requires_grad]
        return map_rows(Chunking(on_chunk, self.chunk_size, visit), hidden_states, adaln.table, weights)
