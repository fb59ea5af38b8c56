"""The stock H3 transformer with seams for processors."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, get_args

import torch
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.models.modeling_utils import get_parameter_dtype
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerOutput
from diffusers.utils import apply_lora_scale
from peft.tuners.tuners_utils import BaseTunerLayer

from h3core import stock
from h3core.config.schema import under
from h3core.custom_modules.attn_config import AttnConfig, check_blocks
from h3core.custom_modules.block import ConfigurableBlock
from h3core.custom_modules.memory.folding import look_up
from h3core.custom_modules.memory.recompute import BlockPlan, Keep, Offload, run_compilable, run_recomputed
from h3core.custom_modules.memory.streaming import Streamer
from h3core.custom_modules.modulation import MODALITIES, runs_between, table_runs
from h3core.custom_modules.parallel.sequence import SequenceGroup
from h3core.custom_modules.processors.mlp import ChunkedMLP
from h3core.errors import ConfigError, ProcessorError, suggest
from h3core.packing import PackedLayout


class ConfigurableH3Transformer(MiniMaxH3Transformer3DModel):
    """Has the stock config and state-dict keys, and computes the same until an `AttnConfig` says otherwise."""

    _no_split_modules = [*MiniMaxH3Transformer3DModel._no_split_modules, "ConfigurableBlock"]  # noqa: RUF012

    transformer_blocks: Any  # a ModuleList of ConfigurableBlock
    time_table: torch.Tensor | None

    # diffusers reads the config's keys off this signature.
    @functools.wraps(MiniMaxH3Transformer3DModel.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.transformer_blocks = torch.nn.ModuleList(
            itertools.starmap(ConfigurableBlock.adopt, enumerate(self.transformer_blocks))
        )
        self.register_buffer("time_table", None, persistent=False)  # set when AdaLN is folded
        self.block_plans: list[BlockPlan] | None = None  # None: as `gradient_checkpointing` says
        self.streamer = Streamer()
        self.sequence_group: SequenceGroup | None = None
        self.compiled_block: Callable[..., torch.Tensor] | None = None
        self.attn_config = AttnConfig()
        self.install(self.attn_config)

    def install(self, attn_config: AttnConfig) -> None:
        """Create the processors that `attn_config` names. Call it before building an optimizer over their weights."""
        for number, override in enumerate(attn_config.overrides):
            with under(f"overrides.{number}"):
                check_blocks(override.blocks, self.config.num_layers)
        for block in self.transformer_blocks:
            for spec in attn_config.for_block(block.index):
                if spec.key not in block.processors:
                    processor = spec.create()
                    processor.build(self.config)
                    like = block.norm1.weight
                    block.processors[spec.key] = processor.to(like.device, like.dtype).train(self.training)

    def set_attn_config(self, attn_config: AttnConfig) -> None:
        """Switch for good. `adapters=None` leaves the active adapters as they are."""
        self.install(attn_config)
        if attn_config.adapters is not None:
            known = getattr(self, "peft_config", {})
            for name in attn_config.adapters:
                if name not in known:
                    raise ConfigError("adapters", f"the model has no adapter {name!r}. {suggest(name, known)}")
            self._switch_adapters(attn_config.adapters)
        self.attn_config = attn_config

    @contextmanager
    def activate(self, attn_config: AttnConfig) -> Iterator[None]:
        """Switch for one scope, which must hold both the forward and the backward pass."""
        config, adapters = self.attn_config, self._active_adapters()
        self.set_attn_config(attn_config)
        try:
            yield
        finally:
            self.attn_config = config
            if attn_config.adapters is not None:
                self._switch_adapters(adapters)

    def set_keep(self, keep: Keep) -> None:
        """What the backward pass keeps of every block: its `inputs`, its `attention` outputs too, or `all`."""
        if keep not in get_args(Keep):
            raise ConfigError("keep", f"{keep!r} is not a choice. {suggest(keep, get_args(Keep))}")
        self.block_plans = [
            replace(plan, keep=keep) for plan in self.block_plans or [BlockPlan()] * self.config.num_layers
        ]

    def compile_repeated_blocks(self, **options: Any) -> None:
        """Compile one graph that all blocks share, recomputation included. Streamed and offloaded ones stay eager."""
        self.compiled_block = torch.compile(run_compilable, **options)

    def set_attention_backend(self, backend: str) -> None:
        raise ConfigError("", f"Choose the backend with AttnConfig(attention={{'backend': {backend!r}}}).")

    def _adapter_layers(self) -> Iterator[BaseTunerLayer]:
        modules = self.modules() if getattr(self, "peft_config", None) else ()
        return (module for module in modules if isinstance(module, BaseTunerLayer))

    def _active_adapters(self) -> tuple[str, ...]:
        return next(map(stock.active_adapters, self._adapter_layers()), ())

    def _switch_adapters(self, names: Sequence[str]) -> None:
        for layer in self._adapter_layers():
            stock.set_active_adapters(layer, names)

    def _refuse_switch(self, adapters: tuple[str, ...], _: torch.Tensor) -> None:
        if adapters != self._active_adapters():
            raise ProcessorError(
                f"The forward pass ran with the adapters {list(adapters)}, but {list(self._active_adapters())} are "
                "active now, so recomputed gradients would be wrong. Call backward() inside the same activate()."
            )

    @apply_lora_scale("attention_kwargs")
    def forward(
        self,
        hidden_states: torch.Tensor,
        audio_hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        timestep_indices: torch.Tensor,
        token_tags: torch.Tensor,
        position_ids: torch.Tensor,
        video_indices: torch.Tensor,
        audio_indices: torch.Tensor,
        text_indices: torch.Tensor,
        attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
        layout: PackedLayout | None = None,
    ) -> MiniMaxH3TransformerOutput | tuple[torch.Tensor, torch.Tensor]:
        """The stock arguments. Without `layout` it is read off the tensors, which waits for the device."""
        layout = layout or PackedLayout.from_tensors(token_tags, timestep_indices, position_ids)
        if layout.num_rows != len(position_ids):
            raise ValueError(f"The layout has {layout.num_rows} rows, but position_ids has {len(position_ids)}.")

        text = self.token_refiner(in_own_dtype(self.context_embedder, encoder_hidden_states))
        with without_autocast(text.device):
            rotary_emb = self.rope(position_ids)
            coordinates = None if self.time_table is None else look_up(self.time_table, timestep)
            # A pruned file has only the table.
            temb = in_own_dtype(self.time_embedder, self.time_proj(timestep)) if self.time_embedder else coordinates
            rows = text.new_empty(len(text), layout.num_rows, text.shape[-1]).index_copy_(1, text_indices, text)
            rows.index_copy_(1, video_indices, in_own_dtype(self.proj_in, hidden_states).to(text.dtype))
            rows.index_copy_(1, audio_indices, in_own_dtype(self.audio_proj_in, audio_hidden_states).to(text.dtype))

        times = temb if coordinates is None else coordinates
        row_indices = timestep_indices * MODALITIES + token_tags
        if group := self.sequence_group:
            span = group.span(layout.num_rows)
            rows, rotary_emb = rows[:, span].clone(), (rotary_emb[0][span], rotary_emb[1][span])

        plans = self.block_plans or itertools.repeat(BlockPlan("inputs" if self.gradient_checkpointing else "all"))
        offload = None
        for block, plan in zip(self.transformer_blocks, plans, strict=False):
            earlier = offload
            offload = Offload(earlier) if plan.offload and torch.is_grad_enabled() else None
            rows = self._run_block(block, plan, offload, row_indices, rows, times, rotary_emb, layout)
            if earlier:  # its copies had this block's time to finish
                earlier.settle()
        if group:
            rows = group.gather(rows, layout.num_rows)
        if rows.requires_grad:
            rows.register_hook(functools.partial(self._refuse_switch, self._active_adapters()))

        rows = self.norm_out(rows, temb, timestep_indices)
        with without_autocast(text.device):
            video = in_own_dtype(self.proj_out, rows.index_select(1, video_indices))
            audio = in_own_dtype(self.audio_proj_out, rows.index_select(1, audio_indices))
        video, audio = video.clone(), audio.clone()  # an in-place change of a view would drop FSDP2's backward hook
        return MiniMaxH3TransformerOutput(sample=video, audio_sample=audio) if return_dict else (video, audio)

    def _run_block(
        self,
        block: ConfigurableBlock,
        plan: BlockPlan,
        offload: Offload | None,
        row_indices: torch.Tensor,
        *inputs: Any,
    ) -> torch.Tensor:
        processors = [block.processors[spec.key] for spec in self.attn_config.for_block(block.index)]
        keep = plan.keep if torch.is_grad_enabled() else "all"
        self.streamer.enter(block.index, backward=False)
        # With no checkpoint around it, a compiled chunked MLP would keep its whole activation.
        unchunks = keep == "all" and torch.is_grad_enabled() and isinstance(processors[1], ChunkedMLP)
        if self.compiled_block and not (plan.stream or plan.offload or unchunks):
            for tensor, dim in ((inputs[0], 1), (inputs[1], 0), (row_indices, 0), *((part, 0) for part in inputs[2])):
                stock.mark_dynamic(tensor, dim)
            return self.compiled_block(block, keep, *inputs, row_indices, *processors)
        runs, group = table_runs(layout := inputs[-1]), self.sequence_group
        if group:
            span = group.span(layout.num_rows)
            runs = runs_between(runs, span.start, span.stop)
        arguments = (*inputs, runs, *processors, group)
        if keep == "all":
            output: torch.Tensor = block(*arguments)
            return output
        on_recompute = functools.partial(self.streamer.enter, block.index, backward=True)
        return run_recomputed(block, keep, offload, on_recompute, *arguments)

    def to_json_string(self) -> str:
        """Saved configs name the stock class, the only one that stock loaders know."""
        config = json.loads(super().to_json_string()) | {"_class_name": MiniMaxH3Transformer3DModel.__name__}
        config.pop("_name_or_path", None)
        return json.dumps(config, indent=2, sort_keys=True) + "\n"


def in_own_dtype(module: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = module(inputs.to(get_parameter_dtype(module)))
    return output


def without_autocast(device: torch.device) -> Any:
    """Autocast would round the float32 modules to bf16, where the conditions' time of 0.999 is 1."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
