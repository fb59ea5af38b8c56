"""Attention processors."""

from __future__ import annotations

from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn

from h3core import stock
from h3core.custom_modules.memory.pointwise import Rotary, normalise, rotate
from h3core.custom_modules.processors.base import Processor
from h3core.errors import ConfigError, suggest
from h3core.packing import PackedLayout


class AttentionProcessor(Processor):
    """Computes a block's attention, between AdaLN's modulation and its gate.

    A subclass defines `attend` to change which rows meet, or `forward` to change the projections too. Both run in
    each forward pass, and again in a recomputation.
    """

    def forward(self, attn: Any, hidden_states: torch.Tensor, rotary_emb: Rotary, layout: PackedLayout) -> torch.Tensor:
        """Return attention's output, (batch, rows, hidden) like `hidden_states`. `attn` is the stock module."""
        attended = self.attend(*self.project(attn, hidden_states, rotary_emb), layout)
        return attn.to_out[0](attended.flatten(2).type_as(hidden_states))

    def project(
        self, attn: Any, hidden_states: torch.Tensor, rotary_emb: Rotary
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return query, key and value, each (batch, rows, heads, head_dim), the first two normalised and rotated."""
        # One after another, so that only one of them has temporaries at a time.
        query = rotate(normalise(attn.norm_q, attn.to_q(hidden_states).unflatten(-1, (-1, attn.head_dim))), rotary_emb)
        key = rotate(normalise(attn.norm_k, attn.to_k(hidden_states).unflatten(-1, (-1, attn.head_dim))), rotary_emb)
        return query, key, attn.to_v(hidden_states).unflatten(-1, (-1, attn.head_dim))

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        """Return the attended values, (batch, rows, heads, head_dim) like the arguments, which `project` made."""
        raise NotImplementedError(f"{type(self).__name__} must define `attend` or `forward`.")


class DenseAttention(AttentionProcessor):
    """Every row attends to every row, through one of diffusers' backends.

    `backend: auto` is the default kernel until a run has timed those that its GPU has, and then the fastest.
    """

    exact = True
    splits = True

    def __init__(self, backend: str | None = None) -> None:
        super().__init__()
        self.backend_is_auto = backend == "auto"
        self.backend = None if self.backend_is_auto else backend
        self.supports_float64 = self.backend in (None, "native", "_native_math")
        if backend is None or self.backend_is_auto:
            return
        names = [member.value for member in AttentionBackendName]
        if backend not in names:
            raise ConfigError("backend", f"unknown backend {backend!r}. {suggest(backend, [*names, 'auto'])}")
        try:
            stock.prepare_attention_backend(backend)
        except (RuntimeError, ValueError, OSError) as error:
            raise ConfigError("backend", str(error)) from None

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        return dispatch_attention_fn(query, key, value, backend=self.backend)


def is_auto(module: torch.nn.Module) -> bool:
    """Whether this is an attention processor whose kernel is left to tuning."""
    return isinstance(module, DenseAttention) and module.backend_is_auto
