"""An attention processor with learnable weights, and an MLP processor. `processors.yaml` picks both."""

from typing import Any

import torch

from h3core.custom_modules import DenseAttention, MLPProcessor, PackedLayout


class GatedAttention(DenseAttention):
    """Learns a gate for each head. The gates are exported to extra_weights.safetensors, and `sample` reloads them."""

    exact = False  # it changes the model

    def __init__(self, start: float = 1.0) -> None:  # its config keys, checked against these types
        super().__init__()
        self.start = start

    def build(self, config: Any) -> None:  # once for each block
        self.gate = torch.nn.Parameter(torch.full((config.num_attention_heads, 1), self.start))

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        return super().attend(query, key, value, layout) * self.gate  # (batch, rows, heads, head_dim)


class TwoHalvesMLP(MLPProcessor):
    """Runs the video's rows apart from all others."""

    exact = True  # tested against the plain MLP before any weights load

    def forward(self, ff: Any, hidden_states: torch.Tensor, layout: PackedLayout) -> torch.Tensor:
        return torch.cat([ff(part) for part in hidden_states.tensor_split([layout.video_start], dim=1)], dim=1)
