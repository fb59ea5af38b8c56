"""The stock block's modules, run through processors."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock

from h3core.custom_modules.attn_config import ProcessorSpec
from h3core.custom_modules.memory.recompute import run_recomputed
from h3core.custom_modules.memory.replay import KeptAttention
from h3core.custom_modules.modulation import Modulation, Runs
from h3core.custom_modules.parallel.sequence import SequenceGroup
from h3core.custom_modules.passes import Visit
from h3core.custom_modules.processors.attention import AttentionProcessor
from h3core.custom_modules.processors.mlp import MLPProcessor
from h3core.custom_modules.rows import RowSet


class BlockCall:
    """All that a block gets beside its rows. A recomputation gets the same, whatever is active by then.

    It is no dataclass, since FSDP2 would read every field of one, and those of its layout.
    """

    def __init__(
        self, rows: RowSet, attention: AttentionProcessor, mlp: MLPProcessor, group: SequenceGroup | None, visit: Visit
    ) -> None:
        self.layout, self.rotary_emb = rows.layout, rows.rotary_emb
        self.runs: Runs | torch.Tensor = rows.runs
        self.attention, self.mlp, self.group, self.visit = attention, mlp, group, visit
        self.kept_attention: KeptAttention | None = None
        self.recomputes_within = False  # of the block's `forward`, so that its hooks run only once


class ConfigurableBlock(MiniMaxH3TransformerBlock):
    """A stock block that owns the processors installed for it, and is told in each call which to use."""

    index: int
    processors: torch.nn.ModuleDict
    processor_keys: dict[ProcessorSpec, str]

    @classmethod
    def adopt(cls, index: int, block: MiniMaxH3TransformerBlock) -> ConfigurableBlock:
        """Take over a stock block's modules, under the same names."""
        adopted = cls.__new__(cls)
        torch.nn.Module.__init__(adopted)
        for name, module in block.named_children():
            adopted.add_module(name, module)
        adopted.index, adopted.processors, adopted.processor_keys = index, torch.nn.ModuleDict(), {}
        return adopted

    def install(self, spec: ProcessorSpec, config: Any) -> None:
        """Create a processor, unless the block has one of that class with those options."""
        if spec in self.processor_keys:
            return
        key = spec.key
        if key in self.processors and type(self.processors[key]) is not spec.find_class():
            key = spec.qualified_key
        if key not in self.processors:
            processor = spec.create()
            if not hasattr(processor, "block_index"):  # or else it is one of the processor's own options
                processor.block_index = self.index
            processor.build(config)
            like = self.norm1.weight
            self.processors[key] = processor.to(like.device, like.dtype).train(self.training)
        self.processor_keys[spec] = key

    def processor(self, spec: ProcessorSpec) -> Any:
        return self.processors[self.processor_keys[spec]]

    def forward(self, hidden_states: torch.Tensor, temb: torch.Tensor, call: BlockCall) -> torch.Tensor:
        if call.recomputes_within:
            return run_recomputed(self._compute, hidden_states, temb, call)
        return self._compute(hidden_states, temb, call)

    def _compute(self, hidden_states: torch.Tensor, temb: torch.Tensor, call: BlockCall) -> torch.Tensor:
        table = torch.stack(self.adaln_proj(temb), dim=1)  # (times x modalities, 6, hidden)
        adaln = Modulation(self.norm1, table[:, :3], call.runs)
        hidden_states = adaln.leave(hidden_states, self._attend(adaln.enter(hidden_states), call))
        adaln = Modulation(self.norm2, table[:, 3:], call.runs)
        return call.mlp._half_block(self.ff, hidden_states, adaln, call.layout, call.visit)

    def _attend(self, rows: torch.Tensor, call: BlockCall) -> torch.Tensor:
        with call.kept_attention or nullcontext():
            if call.group is not None:
                return call.group.attend(call.attention, self.attn, rows, call.rotary_emb, call.layout)
            return call.attention(self.attn, rows, call.rotary_emb, call.layout)
