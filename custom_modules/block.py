"""The stock block's modules, run through processors."""

from __future__ import annotations

from functools import partial

import torch
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock

from h3core.custom_modules.memory.pointwise import Rotary
from h3core.custom_modules.modulation import Modulation
from h3core.custom_modules.parallel.sequence import SequenceGroup
from h3core.custom_modules.processors.attention import AttentionProcessor
from h3core.custom_modules.processors.mlp import MLPProcessor
from h3core.packing import PackedLayout


class ConfigurableBlock(MiniMaxH3TransformerBlock):
    """Processors are arguments, so a recomputation always uses the ones that the forward pass used."""

    index: int
    processors: torch.nn.ModuleDict

    @classmethod
    def adopt(cls, index: int, block: MiniMaxH3TransformerBlock) -> ConfigurableBlock:
        """Take over a stock block's modules, under the same names."""
        adopted = cls.__new__(cls)
        torch.nn.Module.__init__(adopted)
        for name, module in block.named_children():
            adopted.add_module(name, module)
        adopted.index, adopted.processors = index, torch.nn.ModuleDict()
        return adopted

    def forward(
        self,
        hidden_states: torch.Tensor,
        temb: torch.Tensor,
        rotary_emb: Rotary,
        layout: PackedLayout,
        runs: tuple[tuple[int, int], ...] | torch.Tensor,
        attention: AttentionProcessor,
        mlp: MLPProcessor,
        group: SequenceGroup | None = None,
    ) -> torch.Tensor:
        table = torch.stack(self.adaln_proj(temb), dim=1)  # (times x modalities, 6, hidden)
        adaln = Modulation(self.norm1, table[:, :3], runs)
        attend = attention if group is None else partial(group.attend, attention)
        hidden_states = adaln.leave(hidden_states, attend(self.attn, adaln.enter(hidden_states), rotary_emb, layout))
        return mlp._half_block(self.ff, hidden_states, Modulation(self.norm2, table[:, 3:], runs), layout)
