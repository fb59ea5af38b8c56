"""From a config to a transformer and its trainers. All that can be checked is checked before any weights load."""

from __future__ import annotations

import logging
from pathlib import Path

import torch
from accelerate import Accelerator

from h3core.config.schema import under
from h3core.custom_modules import ConfigurableH3Transformer, check_processors
from h3core.custom_modules.loading import Storage, check_shapes, empty_transformer, load_weights, shrink_empty
from h3core.custom_modules.lora.adapters import select
from h3core.custom_modules.memory.quantization import bitsandbytes_ops
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.custom_modules.parallel.processes import Processes
from h3core.custom_modules.parallel.sharding import is_shardable, load_sharded
from h3core.data.cache.store import Cache
from h3core.data.conditions import Prompt
from h3core.data.encoders.fill import fill_cache
from h3core.data.scan.captions import BLANK
from h3core.data.scan.prompts import inspect_prompts
from h3core.data.scan.survey import survey
from h3core.device import own_randomness
from h3core.engine.adapter_set import AdapterSet
from h3core.engine.config import RunConfig, trainer_class
from h3core.engine.layout import check_layout
from h3core.engine.optim.optimization import group_names
from h3core.errors import ConfigError
from h3core.files import derive_seed
from h3core.trainers.audio_video import has_own_step
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.frozen_base import FrozenBase
from h3core.trainers.shared import SharedModules
from h3core.weights.hub import locate
from h3core.weights.pretrained import Pretrained
from h3core.weights.source import DiffusersSource, open_source

logger = logging.getLogger(__name__)


class Assembly:
    """Built without weights; then `survey_data`, `encode` and `load`, in that order."""

    def __init__(
        self, config: RunConfig, accelerator: Accelerator, model: Pretrained | None = None, *, trains: bool = True
    ) -> None:
        self.trains = trains  # or only samples
        self.config, self.accelerator, self.device = config, accelerator, accelerator.device
        bf16 = config.mixed_precision == "bf16" or (config.mixed_precision == "auto" and self.device.type != "cpu")
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self.model = model or Pretrained(config.pretrained_model_name_or_path, config.partition)
        self.processes = Processes()
        self.shared = SharedModules(self.model, Cache(config.cache_dir), self.device, self.dtype)
        self.source = self._open_transformer_path()  # the checkpoint's own is opened, or downloaded, in `load`
        self.transformer = self._empty_transformer()
        if self.source:
            check_shapes(dict(self.transformer.named_parameters()), self.source)
        self.adapters = AdapterSet(config, self.transformer)
        self.storage = self._choose_storage()
        if trains:
            check_layout(config, self.transformer, self.storage)
        self.trainers = [self._build_trainer(index) for index in range(len(config.trainers))]
        # A second empty transformer gets all that the first will. That finds what matches nothing, and is traced.
        self.stand_in = self._empty_transformer()
        shrink_empty(self.stand_in, self.storage)
        self._make_trainable(self.stand_in)
        if trains:
            group_names(config.optimizer, list(self.trained_weights(self.stand_in)))
            for trainer in self.trainers:
                self._check_learns(trainer)

    def _open_transformer_path(self) -> DiffusersSource | None:
        if self.config.transformer_path is None:
            return None
        with under("transformer_path"):
            source = open_source(locate(self.config.transformer_path), self.config.transformer_qkv)
            self.model.use_transformer(source.config)
            if source.time_table is not None and self.config.lora is None:
                raise ConfigError(
                    "", "is pruned, so it cannot become a stock model. Train a LoRA, or take an unpruned file."
                )
        return source

    def _empty_transformer(self) -> ConfigurableH3Transformer:
        return empty_transformer(
            self.model.transformer_config, self.dtype, self.source.time_table if self.source else None
        )

    def _choose_storage(self) -> Storage:
        memory, patterns = self.config.memory, self.config.trainable_modules
        trained = [] if self.config.lora else [name for name, _ in self.transformer.named_parameters()]
        with under("trainable_modules"):
            trained = select(patterns, trained) if patterns else trained
        if not self.trains and not memory.quantize:  # any weight may be folded or streamed
            trained = []
        changing = [*trained, *self.adapters.targets]
        frozen = not any("adaln_proj" in name or "time_embedder" in name for name in changing)
        pruned = self.transformer.time_table is not None
        if memory.fold_adaln is True and not (frozen or pruned):
            raise ConfigError("memory.fold_adaln", "AdaLN or the time embedder is trained, so it cannot be folded.")
        fold = memory.fold_adaln is True or (memory.fold_adaln == "auto" and frozen and self.dtype == torch.bfloat16)
        storage = Storage(
            fold or pruned, memory.quantize, frozenset(trained), self.source.codings if self.source else {}
        )
        if memory.quantize and storage.codings:
            raise ConfigError("memory.quantize", "transformer_path is quantised already, and stays so. Remove it.")
        if memory.quantize in ("int8", "nf4"):
            bitsandbytes_ops()
        for key, asked in (("quantize", memory.quantize), ("stream_blocks", memory.stream_blocks is True)):
            if asked and not any(storage.is_movable(name) for name, _ in self.transformer.named_parameters()):
                raise ConfigError(f"memory.{key}", "is for frozen weights, and this run trains them all. Remove it.")
        return storage

    def _build_trainer(self, index: int) -> BasicTrainer:
        config = self.config.trainers[index]
        with under(f"trainers.{index}"), own_randomness(self.device, derive_seed(config.seed, "parameters")):
            config.check_against(self.model.geometry)
            cls = trainer_class(config.trainer_name)
            trainer = cls(self.accelerator, logger.getChild(config.name), self.transformer, config, self.dtype, index)
        trainer.shared_modules, trainer.output_dir = self.shared, Path(self.config.output_dir)
        trainer.active_in = {
            phase: self.adapters.active(config.attn_config, phase) for phase in ("training", "validation")
        }
        trainer.batches_per_step = self.config.gradient_accumulation_steps
        return trainer

    def _check_learns(self, trainer: BasicTrainer) -> None:
        """Processors' and the trainer's own weights can be trained without an adapter."""
        attn_config = trainer.cfg.attn_config
        keys = {spec.key for spec in attn_config.specs()}
        used = (p for block in self.stand_in.transformer_blocks for key, p in block.processors.items() if key in keys)
        has_weights = any(weight.requires_grad for module in (trainer, *used) for weight in module.parameters())
        if self.config.lora and not attn_config.adapters and not has_weights and not has_own_step(trainer):
            key = f"trainers.{trainer.index}.attn_config.adapters"
            raise ConfigError(key, "is empty, so this trainer would train nothing. Name an adapter, or remove the key.")

    def spread(self) -> None:
        """Take this process's place in the run's layout. Without this it works alone."""
        self.processes = Processes.arrange(self.config.parallel, self.accelerator)
        self.transformer.sequence_group = self.processes.sequence_group
        for trainer in self.trainers:
            trainer.processes = self.processes

    def check_processors(self) -> None:
        for attn_config in dict.fromkeys(trainer.cfg.attn_config for trainer in self.trainers):
            check_processors(attn_config, self.device, self.dtype)
            for spec in dict.fromkeys(spec for spec in attn_config.specs() if not spec.create().exact):
                logger.warning(
                    "The %s processor '%s' changes the model. diffusers and ComfyUI will play the result without it.",
                    spec.kind,
                    spec.type,
                )

    def survey_data(self) -> None:
        """Read the datasets that are needed, and the validation prompts' files."""
        geometry, cache = self.model.geometry, self.shared.cache
        for trainer in self.trainers:
            cfg = trainer.cfg
            with under(f"trainers.{trainer.index}"):
                if trainer.uses_cache and (self.trains or trainer.validates_with_data):
                    trainer.survey = trainer.select_data(cfg, survey(cfg, geometry, cache))
                    trainer.survey.require_usable(cfg)
                shape = trainer.validation_shape()
                trainer.requests = inspect_prompts(
                    cfg.validation_prompts, shape, cfg.reference_geometry(geometry), cache
                )

    def encode(self) -> None:
        items, prompts = [], []
        for trainer in self.trainers:
            own, requests = [*trainer.survey.train, *trainer.survey.held_out], trainer.requests
            items += own + [request.edit.item for request in requests if request.edit]
            prompts += [*map(Prompt, trainer.prompts_to_encode()), *(request.prompt for request in requests)]
            prompts += [Prompt(BLANK, request.conditions) for request in requests if trainer.validates_guided]
            if trainer.uses_blank:
                prompts += [Prompt(BLANK, sources) for item in own for sources in item.variants()]
        fill_cache(items, prompts, self.shared.cache_keys, self.device, self.dtype)

    def load(self, plans: list[BlockPlan] | None = None) -> None:
        """Fill the transformer, and add what is trained."""
        self.source = self.source or open_source(self.model.weights_folder(self.config.partition))
        self.transformer.block_plans = plans
        mesh = self.processes.weights_mesh
        later = {name for name in self.source.meta_tensors if mesh and is_shardable(name, self.storage)}
        load_weights(self.transformer, self.source, self.device, self.storage, later)
        self._make_trainable(self.transformer)
        if mesh:
            load_sharded(self.transformer, self.source, self.storage, mesh, self.device)
        base = FrozenBase(self.transformer, self.config.adapters_in_use()) if self.keeps_base else None
        if self.config.memory.compile:
            self.transformer.compile_repeated_blocks()
        for trainer in self.trainers:
            trainer.base = base
            with own_randomness(self.device, derive_seed(trainer.cfg.seed, "shared")):
                trainer.to(self.device).init_shared_modules(self.shared)

    @property
    def keeps_base(self) -> bool:
        """Beside a LoRA that costs next to nothing."""
        return self.trains and (self.config.lora is not None or any(trainer.uses_base for trainer in self.trainers))

    def _make_trainable(self, model: ConfigurableH3Transformer) -> None:
        for name in self.storage.trained:
            model.get_parameter(name).requires_grad_()
        with own_randomness(self.device, derive_seed(self.config.seed, "processors")):
            for index, trainer in enumerate(self.config.trainers):
                with under(f"trainers.{index}.attn_config"):
                    model.install(trainer.attn_config)
            self.adapters.add_to(model)

    def trained_weights(self, model: ConfigurableH3Transformer | None = None) -> dict[str, torch.nn.Parameter]:
        """The transformer's, under their own names, and each trainer's, under `trainers.<name>.`."""
        named = [(model or self.transformer).named_parameters()]
        named += [trainer.named_parameters(f"trainers.{trainer.name}") for trainer in self.trainers]
        weights = {name: weight for part in named for name, weight in part if weight.requires_grad}
        if not weights:
            raise ConfigError("trainers", "nothing would be trained: no trainer has an active adapter.")
        return weights

    def extra_state(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers of processors and trainers: what no stock file has a place for."""
        state = {name: value for name, value in self.transformer.state_dict().items() if ".processors." in name}
        borrowed = self.shared.frozen_tensors()
        for trainer in self.trainers:
            own = trainer.state_dict(prefix=f"trainers.{trainer.name}.", keep_vars=True)
            state |= {name: value.detach() for name, value in own.items() if value not in borrowed}
        return state
