"""From a config to a transformer and its trainers. All that can be checked is checked before any weights load."""

from __future__ import annotations

import logging
from pathlib import Path

import torch
from accelerate import Accelerator

from h3core.config.schema import under
from h3core.custom_modules import ConfigurableH3Transformer, check_processors
from h3core.custom_modules.adapters import DEFAULT_ADAPTER, add_lora, lora_targets, select
from h3core.custom_modules.loading import empty_transformer, load_weights
from h3core.data.cache import Cache
from h3core.data.preprocess import fill_cache
from h3core.data.survey import survey
from h3core.device import own_randomness
from h3core.errors import ConfigError
from h3core.files import derive_seed, read_json
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.config import RunConfig, trainer_class
from h3core.trainers.optimization import group_names
from h3core.trainers.shared import SharedModules
from h3core.weights.pretrained import Pretrained
from h3core.weights.shards import Shards

logger = logging.getLogger(__name__)


class Assembly:
    """Built without weights; then `survey_data`, `encode` and `load`, in that order."""

    def __init__(self, config: RunConfig, accelerator: Accelerator) -> None:
        self.config, self.accelerator, self.device = config, accelerator, accelerator.device
        bf16 = config.mixed_precision == "bf16" or (config.mixed_precision == "auto" and self.device.type != "cpu")
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self.model = Pretrained(config.pretrained_model_name_or_path)
        self.shared = SharedModules(self.model, Cache(config.cache_dir), self.device, self.dtype)
        self.transformer = self._empty_transformer()
        self.trainers = [self._build_trainer(index) for index in range(len(config.trainers))]
        self._rehearse()

    def _empty_transformer(self) -> ConfigurableH3Transformer:
        if self.config.transformer_path is None:
            return empty_transformer(self.model.transformer_config, self.dtype)
        config = (
            read_json(Path(self.config.transformer_path, "config.json"))
            if Path(self.config.transformer_path).is_dir()
            else None
        )
        if config is None:
            raise ConfigError("transformer_path", f"{self.config.transformer_path} is no folder with a config.json.")
        return empty_transformer(config, self.dtype)

    def _build_trainer(self, index: int) -> BasicTrainer:
        config = self.config.trainers[index]
        with under(f"trainers.{index}"), own_randomness(self.device, derive_seed(config.seed, "parameters")):
            config.check_against(self.model.geometry)
            cls = trainer_class(config.trainer_name)
            trainer = cls(self.accelerator, logger.getChild(config.name), self.transformer, config, self.dtype, index)
        trainer.shared_modules, trainer.output_dir = self.shared, Path(self.config.output_dir)
        trainer.batches_per_step = self.config.gradient_accumulation_steps
        return trainer

    def _rehearse(self) -> None:
        """Add everything to a second empty transformer, to find the patterns and ranges that match nothing."""
        model = self._empty_transformer()
        self._make_trainable(model)
        group_names(self.config.optimizer, list(self.trained_weights(model)))

    def check_processors(self) -> None:
        for attn_config in dict.fromkeys(trainer.cfg.attn_config for trainer in self.trainers):
            check_processors(attn_config, self.device, self.dtype)

    def survey_data(self, trainers: list[BasicTrainer] | None = None) -> None:
        for trainer in self.trainers if trainers is None else trainers:
            if trainer.uses_cache:
                with under(f"trainers.{trainer.index}"):
                    trainer.survey = trainer.select_data(
                        trainer.cfg, survey(trainer.cfg, self.model.geometry, self.shared.cache)
                    )
                trainer.survey.require_usable(trainer.cfg)

    def encode(self) -> None:
        items = [item for trainer in self.trainers for item in (*trainer.survey.train, *trainer.survey.held_out)]
        prompts = [prompt for trainer in self.trainers for prompt in trainer.prompts_to_encode()]
        fill_cache(items, prompts, self.shared.cache_keys, self.device, self.dtype)

    def load(self, folder: Path | None = None) -> None:
        """Fill the transformer, from `folder` if given, and add what is trained."""
        config = self.config
        folder = folder or Path(config.transformer_path or self.model.weights_folder("transformer"))
        load_weights(self.transformer, Shards(folder), self.device)
        self._make_trainable(self.transformer)
        if config.gradient_checkpointing and config.memory.keep != "all":
            self.transformer.enable_gradient_checkpointing()
        for trainer in self.trainers:
            with own_randomness(self.device, derive_seed(trainer.cfg.seed, "shared")):
                trainer.to(self.device).init_shared_modules(self.shared)

    def _make_trainable(self, model: ConfigurableH3Transformer) -> None:
        config, adapters, targets = self.config, self.config.adapters_in_use(), {}
        for name, lora in adapters.items():
            with under("lora" if name == DEFAULT_ADAPTER else f"adapters.{name}"):
                targets[name] = lora_targets(model, lora)
        for name, lora in adapters.items():
            add_lora(model, name, lora, targets[name], config.seed)
        if config.lora is None:
            weights = dict(model.named_parameters())
            with under("trainable_modules"):
                for name in select(config.trainable_modules, weights) if config.trainable_modules else weights:
                    weights[name].requires_grad_()
        with own_randomness(self.device, derive_seed(config.seed, "processors")):
            for index, trainer in enumerate(config.trainers):
                with under(f"trainers.{index}.attn_config"):
                    model.install(trainer.attn_config)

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
        for trainer in self.trainers:
            state |= trainer.state_dict(prefix=f"trainers.{trainer.name}.")
        return state
