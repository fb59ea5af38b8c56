"""Run a loaded transformer as if its file had been read in another QKV order, without loading it again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from h3core.custom_modules.transformer import ConfigurableH3Transformer
from h3core.weights.native import QKV, Qkv, take_rows


@contextmanager
def read_in_order(model: ConfigurableH3Transformer, loaded: Qkv, wanted: Qkv) -> Iterator[None]:
    """Run the model as if it had been loaded in the `wanted` order. Use it without gradients or adapters.

    The orders differ only in which rows of one stored matrix go to Q, K and V. So each of the three layers takes its
    output from the right columns of all three outputs. That also works for quantised, streamed and sharded weights.
    """
    head_dim = model.config.attention_head_dim
    stored = torch.arange(3 * model.config.num_attention_heads * head_dim)
    rows = {order: [take_rows(stored, f".{part}.", order, head_dim) for part in QKV] for order in (loaded, wanted)}
    column_of_row = torch.cat(rows[loaded]).argsort()
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for block in (*model.token_refiner.refiner_blocks, *model.transformer_blocks):
            layers = [getattr(block.attn, part) for part in QKV]
            for layer, own in zip(layers, rows[wanted], strict=True):
                stack.enter_context(layer.register_forward_hook(partial(take_columns, layers, column_of_row[own])))
        yield


def take_columns(layers: Sequence[Any], columns: torch.Tensor, _: Any, arguments: Any, output: Any) -> torch.Tensor:
    outputs = torch.cat([layer.forward(*arguments) for layer in layers], dim=-1)
    return outputs.index_select(-1, columns.to(outputs.device))
