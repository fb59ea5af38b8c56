"""The stock H3 transformer with seams for processors."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

import torch
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.models.modeling_utils import get_parameter_dtype
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerOutput
from diffusers.utils import apply_lora_scale

from h3core import stock
from h3core.custom_modules.attn_config import AttnConfig, BlockSpecs, ProcessorSpec, names_only_adapters
from h3core.custom_modules.block import ConfigurableBlock
from h3core.custom_modules.block_runner import BlockRunner
from h3core.custom_modules.lora.switching import AdapterState, Strength, adapter_layers, set_strength
from h3core.custom_modules.memory.compiling import Compiler
from h3core.custom_modules.memory.folding import look_up
from h3core.custom_modules.memory.recompute import BlockPlan, Keep
from h3core.custom_modules.memory.streaming import Streamer
from h3core.custom_modules.modulation import MODALITIES
from h3core.custom_modules.parallel.sequence import SequenceGroup
from h3core.custom_modules.passes import CURRENT_VISIT, Reports
from h3core.custom_modules.rows import PackedSequence
from h3core.errors import ConfigError, suggest
from h3core.layout import PackedLayout, current_layout

Part = Literal["route", "block", "rejoin", "head"]  # of a forward pass, after the embedding


class InstalledProcessor(NamedTuple):
    """A processor in one block. `name` is its module's path, with which its weights' names begin."""

    name: str
    spec: ProcessorSpec
    processor: Any


class ConfigurableH3Transformer(MiniMaxH3Transformer3DModel):
    """H3's transformer, with the stock config and state-dict keys, and stock's results under the default `AttnConfig`.

    `forward` is `embed`, `run_blocks` and `head`; a subclass may replace any of them.
    """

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
        self.block_compiler: Compiler | None = None
        self.route_seed: int | None = None  # within `routed_by`
        self.side_inputs: Mapping[str, Any] = {}  # of the open `carrying` scopes
        self.warned_of_hooks = False
        self.collectors: list[Reports] = []  # of the open `collect` scopes
        self.checked_kernels: set[ProcessorSpec] = set()  # that `keep: attention` has met
        self.compilable: dict[BlockSpecs, bool] = {}  # under `keep: attention`, once tried
        self.on_part: Callable[[Part, torch.Tensor], None] = ignore_part  # the planner listens here
        self.attn_config = AttnConfig()
        self.install(self.attn_config)

    def install(self, attn_config: AttnConfig) -> None:
        """Create the processors that `attn_config` names. Call it before building an optimizer over their weights."""
        attn_config.check_against(self.config.num_layers)
        for block, spec in self._placements(attn_config):
            block.install(spec, self.config)

    def installed_processors(self, attn_config: AttnConfig | None = None) -> list[InstalledProcessor]:
        """The processors of an installed `AttnConfig`, by default the active one, block by block."""
        found = []
        for block, spec in self._placements(attn_config or self.attn_config):
            name = f"transformer_blocks.{block.index}.processors.{block.processor_keys[spec]}"
            found.append(InstalledProcessor(name, spec, block.processor(spec)))
        return found

    def _placements(self, attn_config: AttnConfig) -> Iterator[tuple[ConfigurableBlock, ProcessorSpec]]:
        for block in self.transformer_blocks:
            for spec in attn_config.for_block(block.index):
                yield block, spec
            if attn_config.routing and block.index == attn_config.routed_blocks[0]:
                yield block, attn_config.routing

    def set_attn_config(self, attn_config: AttnConfig) -> None:
        """Switch processors and adapters for good. `adapters=None` leaves the active adapters as they are.

        An `AttnConfig` that was given `adapters` and nothing else leaves the processors as they are.
        """
        if names_only_adapters(attn_config):
            attn_config = replace(self.attn_config, adapters=attn_config.adapters)
        self.install(attn_config)
        if attn_config.adapters is not None:
            known = getattr(self, "peft_config", {})
            for name in attn_config.adapters:
                if name not in known:
                    raise ConfigError("adapters", f"the model has no adapter {name!r}. {suggest(name, known)}")
            for layer in adapter_layers(self):
                stock.set_active_adapters(layer, attn_config.adapters)
        self.attn_config = attn_config

    @contextmanager
    def activate(self, attn_config: AttnConfig | None = None, strength: Strength | None = None) -> Iterator[None]:
        """Switch processors, adapters or their strengths for one scope. What is not given stays as it is.

        `strength` is one number for all active adapters but a run's frozen ones, or a number for each name; 1 is an
        adapter as trained. A forward pass remembers all this, so its backward pass may come after the scope's end.
        """
        switches_adapters = attn_config is not None and attn_config.adapters is not None
        layers = adapter_layers(self) if switches_adapters or strength is not None else []
        earlier_config, earlier_adapters = self.attn_config, AdapterState(layers)
        try:
            if attn_config is not None:
                self.set_attn_config(attn_config)
            if strength is not None:
                set_strength(layers, strength)
            yield
        finally:
            self.attn_config = earlier_config
            earlier_adapters.apply()

    @contextmanager
    def routed_by(self, seed: int) -> Iterator[None]:
        """A scope for one training sample, whose passes, with gradient or without, draw one route from `seed`.

        Outside it, each pass with gradient draws a route from torch's generator, and no other pass is routed.
        """
        earlier, self.route_seed = self.route_seed, seed
        try:
            yield
        finally:
            self.route_seed = earlier

    @contextmanager
    def carrying(self, **inputs: Any) -> Iterator[None]:
        """Give the passes that start in this scope further inputs, such as a control signal.

        A hook reads them with `carried`, and a processor from `current_pass.inputs`. A recomputation gets those of its
        own pass, whatever has run since.
        """
        earlier, self.side_inputs = self.side_inputs, {**self.side_inputs, **inputs}
        try:
            yield
        finally:
            self.side_inputs = earlier

    @torch.compiler.disable  # a compiled graph would keep one pass's answer for good
    def carried(self, name: str) -> Any:
        """Return the input that `carrying` gave the running pass under this name, or None."""
        visit = CURRENT_VISIT.get()
        if visit is None:
            return self.side_inputs.get(name)
        visit.was_asked_for = True
        return visit.forward_pass.inputs.get(name)

    @contextmanager
    def collect(self) -> Iterator[Reports]:
        """Gather what processors `report` in this scope's forward passes: a list of tensors for each name.

        The lists are in the order of passes and then of blocks. A recomputation adds nothing to them.
        """
        reports: Reports = {}
        self.collectors.append(reports)
        try:
            yield reports
        finally:
            self.collectors.pop()

    def set_keep(self, keep: Keep) -> None:
        """Set what the backward pass keeps of every block: its `inputs`, its `attention` outputs too, or `all`."""
        if keep not in get_args(Keep):
            raise ConfigError("keep", f"{keep!r} is not a choice. {suggest(keep, get_args(Keep))}")
        self.block_plans = [
            replace(plan, keep=keep) for plan in self.block_plans or [BlockPlan()] * self.config.num_layers
        ]

    def compile_repeated_blocks(self, **options: Any) -> None:
        """Compile one graph that all like blocks share, recomputation included. `options` go to `torch.compile`.

        If compiling fails, one warning says so and the blocks run uncompiled.
        """
        self.block_compiler = Compiler("the blocks", **options)

    def enable_gradient_checkpointing(self, gradient_checkpointing_func: Any = None) -> None:
        """Recompute the main blocks, as `set_keep("inputs")` does, unless there are `block_plans`."""
        super().enable_gradient_checkpointing(gradient_checkpointing_func)
        self.token_refiner.gradient_checkpointing = False  # its recomputation would not bring back the adapters

    def set_attention_backend(self, backend: str) -> None:
        """Refuse: the backend is an option of the attention processor."""
        raise ConfigError("", f"Choose the backend with AttnConfig(attention={{'backend': {backend!r}}}).")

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
        """Predict the video's and the sound's velocities from the stock arguments.

        Without `layout`, or if the tensors have changed since `pack` made it, it is read off them again. That waits
        for the device.
        """
        layout = current_layout(layout, token_tags, timestep_indices, position_ids)
        if layout.num_rows != len(position_ids):
            raise ValueError(f"The layout has {layout.num_rows} rows, but position_ids has {len(position_ids)}.")
        with without_autocast(position_ids.device):
            rotary_emb = self.rope(position_ids)
            temb, block_temb = self._embed_times(timestep)
        sequence = PackedSequence(
            layout=layout,
            timestep=timestep,
            timestep_indices=timestep_indices,
            table_rows=timestep_indices * MODALITIES + token_tags,
            text_indices=text_indices,
            video_indices=video_indices,
            audio_indices=audio_indices,
            rotary_emb=rotary_emb,
            temb=temb,
            block_temb=block_temb,
        )
        # One expression, so that no name here holds the embedded rows while the blocks run.
        video, audio = self.head(
            self.run_blocks(self.embed(hidden_states, audio_hidden_states, encoder_hidden_states, sequence), sequence),
            sequence,
        )
        return MiniMaxH3TransformerOutput(sample=video, audio_sample=audio) if return_dict else (video, audio)

    def _embed_times(self, timestep: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The times as the head reads them, and as the blocks do."""
        coordinates = None if self.time_table is None else look_up(self.time_table, timestep)
        if self.time_embedder is None:  # a pruned file has only the table
            assert coordinates is not None
            return coordinates, coordinates
        temb = in_own_dtype(self.time_embedder, self.time_proj(timestep))
        return temb, temb if coordinates is None else coordinates

    def embed(
        self, video: torch.Tensor, audio: torch.Tensor, text: torch.Tensor, sequence: PackedSequence
    ) -> torch.Tensor:
        """Project each modality's rows, refine the text's, and pack them all into (batch, rows, hidden)."""
        text = self.token_refiner(in_own_dtype(self.context_embedder, text))
        rows = text.new_empty(len(text), sequence.layout.num_rows, text.shape[-1])
        with without_autocast(text.device):
            rows.index_copy_(1, sequence.text_indices, text)
            rows.index_copy_(1, sequence.video_indices, in_own_dtype(self.proj_in, video).to(text.dtype))
            rows.index_copy_(1, sequence.audio_indices, in_own_dtype(self.audio_proj_in, audio).to(text.dtype))
        return rows

    def run_blocks(self, rows: torch.Tensor, sequence: PackedSequence) -> torch.Tensor:
        """Take (batch, rows, hidden) through all blocks, with the active processors, route and memory plans."""
        runner, group, num_rows = BlockRunner(self, sequence), self.sequence_group, sequence.layout.num_rows
        if group:
            rows = rows[:, group.span(num_rows)].clone()
        for stretch in runner.stretches():
            route = None
            if stretch.is_routed:
                self.on_part("route", rows)
                route = runner.choose_route(stretch.blocks[0], rows)
            if route:
                rows = route.take(rows)
            for block, plan in zip(stretch.blocks, stretch.plans, strict=True):
                self.on_part("block", rows)
                rows = runner.run_block(block, plan, rows, route.row_set if route else runner.all_rows)
            if route:
                self.on_part("rejoin", rows)
                rows = route.put_back(rows)
        self.on_part("head", rows)
        return group.gather(rows, num_rows) if group else rows

    def head(self, rows: torch.Tensor, sequence: PackedSequence) -> tuple[torch.Tensor, torch.Tensor]:
        """Turn the last block's rows into the video's and the sound's velocities, conditions' rows included."""
        rows = self.norm_out(rows, sequence.temb, sequence.timestep_indices)
        with without_autocast(rows.device):
            video = in_own_dtype(self.proj_out, rows.index_select(1, sequence.video_indices))
            audio = in_own_dtype(self.audio_proj_out, rows.index_select(1, sequence.audio_indices))
        return video.clone(), audio.clone()  # an in-place change of a view would drop FSDP2's backward hook

    def to_json_string(self) -> str:
        """The config as JSON. It names the stock class, the only one that stock loaders know."""
        config = json.loads(super().to_json_string()) | {"_class_name": MiniMaxH3Transformer3DModel.__name__}
        config.pop("_name_or_path", None)
        return json.dumps(config, indent=2, sort_keys=True) + "\n"


stock.never_split(ConfigurableH3Transformer, ConfigurableBlock)


def ignore_part(part: Part, rows: torch.Tensor) -> None:
    pass


def in_own_dtype(module: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = module(inputs.to(get_parameter_dtype(module)))
    return output


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Autocast would round the float32 modules to bf16, where the conditions' time of 0.999 is 1."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
