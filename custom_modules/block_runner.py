"""Take the rows of one forward pass through the blocks, each as its plan and the route say."""

from __future__ import annotations

import copy
import itertools
import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MINIMAX_H3_AUDIO_TAG

from h3core import stock
from h3core.custom_modules.block import BlockCall, ConfigurableBlock
from h3core.custom_modules.lora.switching import AdapterState, adapter_layers
from h3core.custom_modules.memory.recompute import BlockPlan, Offload, run_compilable, run_recomputed, saving_elsewhere
from h3core.custom_modules.memory.replay import KeptAttention, keep_on_device
from h3core.custom_modules.memory.streaming import Streamer
from h3core.custom_modules.passes import ForwardPass, PassKind, Visit
from h3core.custom_modules.processors.mlp import ChunkedMLP
from h3core.custom_modules.rows import PackedSequence, Route, RowSet, check_chosen
from h3core.device import own_randomness
from h3core.files import derive_seed
from h3core.sampling import CURRENT_STEP

if TYPE_CHECKING:
    from h3core.custom_modules.transformer import ConfigurableH3Transformer

logger = logging.getLogger(__name__)

KEEP_ALL = BlockPlan("all")


class Stretch(NamedTuple):
    """Neighbouring blocks that get the same rows."""

    blocks: list[ConfigurableBlock]
    plans: list[BlockPlan]
    is_routed: bool


def describe_pass(sequence: PackedSequence, inputs: Mapping[str, Any]) -> ForwardPass:
    step, layout = CURRENT_STEP.get(), sequence.layout
    kind: PassKind = "gradient" if torch.is_grad_enabled() else "no_gradient"
    ends = itertools.accumulate(run.length for run in layout.runs)
    video = {run.time_index for run, end in zip(layout.runs, ends, strict=True) if end > layout.video_start}
    audio = {run.time_index for run in layout.runs if run.tag == MINIMAX_H3_AUDIO_TAG} or video
    # Rows that are given, and conditions, are never noisier than the rows that are generated.
    times = (reduce(torch.minimum, (sequence.timestep[index] for index in indices)) for indices in (video, audio))
    return ForwardPass("sampling" if step else kind, next(times), next(times), step, inputs)


class BlockRunner:
    """The blocks' part of one forward pass."""

    def __init__(self, model: ConfigurableH3Transformer, sequence: PackedSequence) -> None:
        self.model, self.sequence, self.group = model, sequence, model.sequence_group
        self.forward_pass = describe_pass(sequence, model.side_inputs)
        self.all_rows = RowSet.share(sequence.layout, sequence.rotary_emb, sequence.table_rows, self.group)
        self.offload: Offload | None = None  # of the block before

    def stretches(self) -> Iterator[Stretch]:
        blocks, routed = self.model.transformer_blocks, self.routed_blocks()
        plans = self.model.block_plans
        if not plans:
            plans = [BlockPlan("inputs" if self.model.gradient_checkpointing else "all")] * len(blocks)
        for is_routed, group in itertools.groupby(range(len(blocks)), lambda place: blocks[place].index in routed):
            places = list(group)
            yield Stretch([blocks[place] for place in places], [plans[place] for place in places], is_routed)

    def routed_blocks(self) -> range:
        """Empty for a still and outside training, to which a pass without gradient belongs only by its seed."""
        kind = self.forward_pass.kind
        in_training = kind == "gradient" or (kind == "no_gradient" and self.model.route_seed is not None)
        if in_training and self.sequence.layout.latent_frames > 1:
            return self.model.attn_config.routed_blocks
        return range(0)

    def choose_route(self, first: ConfigurableBlock, rows: torch.Tensor) -> Route | None:
        spec, seed, layout = self.model.attn_config.routing, self.model.route_seed, self.sequence.layout
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        generator = torch.Generator().manual_seed(derive_seed(seed, "route"))
        with self.visit(first).first():
            chosen = first.processor(spec)(rows, layout, generator)
        if chosen is None:
            return None
        check_chosen(chosen, layout, f"The routing processor {spec.type}")
        return Route(chosen, self.sequence, self.group)

    def run_block(self, block: ConfigurableBlock, plan: BlockPlan, rows: torch.Tensor, row_set: RowSet) -> torch.Tensor:
        if not self.needs_backward(block, rows):
            plan = KEEP_ALL  # which is nothing
        earlier = self.offload
        self.offload = Offload(earlier) if plan.offload else None
        specs = self.model.attn_config.for_block(block.index)
        attention, mlp = block.processor(specs.attention), block.processor(specs.mlp)
        visit = self.visit(block)
        call = BlockCall(row_set, attention, mlp, self.group, visit)

        self.model.streamer.enter(block.index, backward=False)
        with visit.first(), self.saving(block, plan, row_set):
            if self.compiles(block, plan, rows, call):
                rows = self.run_compiled(block, plan, rows, call, row_set.table_rows)
            else:
                rows = self.run_eagerly(block, plan, rows, call)
        if self.forward_pass.kind == "gradient" and not visit.was_asked_for:
            self.warn_of_hooks(block)
        if earlier:  # its copies had this block's time to finish
            earlier.settle()
        return rows

    def warn_of_hooks(self, block: ConfigurableBlock) -> None:
        """Warn once, whatever this plan recomputes: another card's plan may recompute more."""
        if not self.model.warned_of_hooks and any(map(stock.has_users_hooks, stock.parts_of(block)[1:])):
            hooked = next(name for name, part in block.named_modules() if name and stock.has_users_hooks(part))
            self.model.warned_of_hooks = True
            logger.warning(
                "The hook on transformer_blocks.%d.%s may run again in the backward pass. If it reads a value that "
                "changes between passes, the gradients will be wrong. Pass such a value with transformer.carrying.",
                block.index,
                hooked,
            )

    def needs_backward(self, block: ConfigurableBlock, rows: torch.Tensor) -> bool:
        """False without gradient, and for the blocks before the first trained one."""
        if not torch.is_grad_enabled():
            return False
        tensors = itertools.chain([rows, self.sequence.block_temb], block.parameters())
        return any(tensor.requires_grad for tensor in tensors)

    def visit(self, block: ConfigurableBlock) -> Visit:
        adapters = AdapterState(adapter_layers(block) if torch.is_grad_enabled() else ())
        restore = partial(restored, self.model.streamer, block.index, adapters)
        return Visit(block, self.forward_pass, tuple(self.model.collectors), restore)

    def saving(self, block: ConfigurableBlock, plan: BlockPlan, row_set: RowSet) -> AbstractContextManager[Any]:
        if not (plan.offload or plan.stream):
            return nullcontext()
        shared = (self.sequence.block_temb, row_set.table_rows, *row_set.rotary_emb)
        staying = itertools.chain(shared, block.parameters(), block.buffers())
        return saving_elsewhere(self.model.streamer, block.index, self.offload, staying)

    def compiles(self, block: ConfigurableBlock, plan: BlockPlan, rows: torch.Tensor, call: BlockCall) -> bool:
        if self.model.block_compiler is None or self.model.block_compiler.has_failed or stock.has_users_hooks(block):
            return False
        if plan.keep == "attention":
            specs, verdicts = self.model.attn_config.for_block(block.index), self.model.compilable
            if specs not in verdicts:
                verdicts[specs] = self.try_out(block, rows, call)
            return verdicts[specs]
        # With no checkpoint around it, a compiled chunked MLP would keep its whole activation.
        return not (plan.keep == "all" and isinstance(call.mlp, ChunkedMLP) and self.needs_backward(block, rows))

    def try_out(self, block: ConfigurableBlock, rows: torch.Tensor, call: BlockCall) -> bool:
        """Whether to compile under `keep: attention`, by one more run: a compiled graph does not tell what it keeps.

        A processor that asks for its pass breaks the graph, and torch's fallback cannot offload attention's output.
        """
        trial = copy.copy(call)
        trial.visit = Visit(block, replace(self.forward_pass, kind="recomputation"), (), nullcontext)
        trial.kept_attention = KeptAttention(trial.visit, keep_on_device)
        with torch.no_grad(), own_randomness(rows.device), trial.visit.first():
            block.forward(rows, self.sequence.block_temb, trial)
        self.note_kernel(block, trial.kept_attention)
        return not trial.visit.was_asked_for

    def run_eagerly(
        self, block: ConfigurableBlock, plan: BlockPlan, rows: torch.Tensor, call: BlockCall
    ) -> torch.Tensor:
        temb = self.sequence.block_temb
        if plan.keep == "all":
            output: torch.Tensor = block(rows, temb, call)
            return output
        if plan.keep == "attention":
            call.kept_attention = KeptAttention(call.visit, self.offload.keep if self.offload else keep_on_device)
        call.recomputes_within = stock.has_users_hooks(block)
        output = block(rows, temb, call) if call.recomputes_within else run_recomputed(block, rows, temb, call)
        if call.kept_attention is not None and not rows.is_meta:
            self.note_kernel(block, call.kept_attention)
        return output

    def run_compiled(
        self, block: ConfigurableBlock, plan: BlockPlan, rows: torch.Tensor, call: BlockCall, table_rows: torch.Tensor
    ) -> torch.Tensor:
        assert self.model.block_compiler is not None
        temb, by_row = self.sequence.block_temb, copy.copy(call)
        by_row.runs = table_rows
        stock.mark_dynamic(rows, 1)
        for tensor in (temb, table_rows, *call.rotary_emb):
            stock.mark_dynamic(tensor, 0)
        fallback = partial(self.run_eagerly, block, plan, rows, call)
        return self.model.block_compiler.run(run_compilable, block, plan.keep, rows, temb, by_row, fallback=fallback)

    def note_kernel(self, block: ConfigurableBlock, kept: KeptAttention) -> None:
        """Warn, once for each attention processor, if none of its outputs could be kept."""
        spec = self.model.attn_config.for_block(block.index).attention
        if not kept.outputs and spec not in self.model.checked_kernels:
            logger.warning(
                "keep: attention saves no time with the attention processor %s. It calls no fused kernel whose "
                "output can be kept, so attention is recomputed, as under keep: inputs.",
                spec.to_plain(),
            )
        self.model.checked_kernels.add(spec)


@contextmanager
def restored(streamer: Streamer, index: int, adapters: AdapterState) -> Iterator[None]:
    """The backward pass has come to block `index`: bring back its weights and adapters."""
    streamer.enter(index, backward=True)
    with adapters.applied():
        yield
