"""A run without weights or data. All that can be checked against the model's dimensions is checked here."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from h3core.config.schema import under
from h3core.custom_modules import ConfigurableH3Transformer, check_processors
from h3core.custom_modules.loading import Storage, check_shapes, empty_transformer, shrink_empty
from h3core.custom_modules.memory.quantization import Int8Products, int8_layers, set_int8_products
from h3core.custom_modules.parallel.processes import Processes
from h3core.custom_modules.tuning import Tuning
from h3core.data.cache import Cache
from h3core.device import SizeWatcher, own_randomness
from h3core.engine.base_model import open_base, peek_transformer
from h3core.engine.config import TRAINERS, RunConfig, trainer_class
from h3core.engine.launch import start_accelerator
from h3core.engine.optim.ownership import Assignment, assign_weights
from h3core.engine.planning.time.cards import Speed
from h3core.engine.runner.runner import TrainerRunner
from h3core.engine.stages.adapter_set import AdapterSet
from h3core.engine.stages.process_layout import check_layout
from h3core.engine.stages.storage import choose_storage
from h3core.errors import ConfigError
from h3core.files import derive_seed
from h3core.reporting.gallery import Gallery
from h3core.reporting.trackers import Trackers
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.context import Runner, TrainerContext
from h3core.trainers.shared import SharedModules
from h3core.weights.pretrained import Pretrained
from h3core.weights.time_embedder import TimeEmbedder

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """The transformer, still empty, and the trainers that will share it."""

    config: RunConfig
    accelerator: Accelerator
    processes: Processes
    dtype: torch.dtype
    trains: bool  # or only samples
    measures: bool  # whether validation measures the health too, as it always does in training
    model: Pretrained
    shared: SharedModules
    gallery: Gallery
    transformer: ConfigurableH3Transformer
    time_table: torch.Tensor | None  # of a pruned file
    adapters: AdapterSet
    storage: Storage
    speed: Speed | None  # of the card, where it is known
    tuning: Tuning | None = None  # where it was measured
    runners: tuple[TrainerRunner, ...] = ()

    @property
    def trainers(self) -> tuple[BasicTrainer, ...]:
        return tuple(runner.trainer for runner in self.runners)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.accelerator.device
        return device

    @property
    def keeps_base(self) -> bool:
        """Whether the run keeps a frozen base. Beside a LoRA that costs next to nothing, so it always does."""
        is_asked_for = self.trains and any(trainer.uses_base for trainer in self.trainers)
        return is_asked_for or (self.measures and self.config.lora is not None)

    def measures_with_data(self, trainer: BasicTrainer) -> bool:
        """Whether the trainer's validation reads its dataset, for the health report or for likeness."""
        is_on = trainer.cfg.health_samples != 0 or bool(trainer.cfg.likeness_model)
        return self.measures and trainer.uses_cache and is_on and not self.config.trains_helper(trainer.cfg)

    def plays(self, trainer: BasicTrainer) -> bool:
        """Whether the trainer has anything to do where nothing is trained."""
        return trainer.validates or self.measures_with_data(trainer)

    @cached_property
    def stand_in(self) -> ConfigurableH3Transformer:
        """A second empty transformer, in the shapes that the loaded one will have. It is checked and traced."""
        model = empty_transformer(self.model.transformer_config, self.dtype, self.time_table)
        shrink_empty(model, self.storage)
        self.make_trainable(model)
        return model

    def make_trainable(self, model: ConfigurableH3Transformer, time_embedder: TimeEmbedder | None = None) -> None:
        """Give a transformer the run's processors, adapters and kernels, and unfreeze the weights that it trains."""
        for name in self.storage.trained:
            model.get_parameter(name).requires_grad_()
        with own_randomness(self.device, derive_seed(self.config.seed, "processors")):
            for index, trainer in enumerate(self.config.trainers):
                for key, attn_config in trainer.attn_configs().items():
                    with under(f"trainers.{index}.{key}"):
                        model.install(attn_config)
            self.adapters.add_to(model, time_embedder)
        if self.tuning:
            self.tuning.apply(model)
        else:
            set_int8_products(model, self.int8_products(model))

    def int8_products(self, model: ConfigurableH3Transformer) -> Int8Products:
        """The mode in use. Unmeasured, `auto` is off, but for an estimate on a card with a fast int8 rate."""
        mode = self.tuning.chosen.int8_products if self.tuning else self.config.memory.int8_products
        if mode != "auto":
            return mode
        gains = self.speed is not None and self.speed.usual.int8_flops > 1.2 * self.speed.usual.flops
        return "all" if gains and int8_layers(model) else "none"

    def trained_weights(self, model: ConfigurableH3Transformer) -> dict[str, torch.nn.Parameter]:
        """Collect the trained weights of `model` under their own names, and each trainer's under `trainers.<name>.`."""
        named = list(model.named_parameters())
        for trainer in self.trainers:
            named += trainer.named_parameters(f"trainers.{trainer.name}")
        weights = {name: weight for name, weight in named if weight.requires_grad}
        if not weights:
            raise ConfigError("trainers", "nothing would be trained: no trainer has an active adapter.")
        return weights

    def assignments(self, model: ConfigurableH3Transformer) -> list[Assignment]:
        """Assign the trained weights' names to the optimizers."""
        return assign_weights(self.config, model, self.trained_weights(model))


def make_blueprint(
    config: RunConfig,
    accelerator: Accelerator | None = None,
    *,
    model: Pretrained | None = None,
    together: bool = False,
    trains: bool = True,
    measures: bool = False,
    cache: Cache | None = None,
    gallery_folder: Path | None = None,
    speed: Speed | None = None,
) -> Blueprint:
    """Build and check a run's parts. `together` lays the processes out as the config says; otherwise it works alone."""
    accelerator = accelerator or start_accelerator()
    model = model or open_base(config)
    dtype = weight_dtype(config, accelerator.device)
    source = peek_transformer(config, model)
    time_table = source.time_table if source else None
    transformer = empty_transformer(model.transformer_config, dtype, time_table)
    if source:
        check_shapes(dict(transformer.named_parameters()), source)
    adapters = AdapterSet(config, transformer, model)
    storage = choose_storage(config, transformer, source, adapters, dtype, trains)
    if trains:
        check_layout(config, transformer, storage)
    processes = Processes.arrange(config.parallel, accelerator) if together else Processes()
    transformer.sequence_group = processes.sequence_group
    blueprint = Blueprint(
        config=config,
        accelerator=accelerator,
        processes=processes,
        dtype=dtype,
        trains=trains,
        measures=trains or measures,
        model=model,
        shared=SharedModules(model, cache or Cache(config.cache_dir), accelerator.device, dtype),
        gallery=Gallery(
            gallery_folder or Path(config.output_dir, "validation"),
            Trackers(accelerator),
            accelerator.is_main_process,
            adapters.describe,
        ),
        transformer=transformer,
        time_table=time_table,
        adapters=adapters,
        storage=storage,
        speed=speed,
    )
    blueprint = replace(blueprint, runners=build_runners(blueprint))
    stand_in = blueprint.stand_in  # building it finds the patterns and blocks that match nothing
    if trains:
        assignments = blueprint.assignments(stand_in)
        if config.memory.offload_optimizer is True and not any(part.config.steps_weights_apart for part in assignments):
            raise ConfigError("memory.offload_optimizer", "works only with adamw. Remove it, or use adamw.")
        for trainer in blueprint.trainers:
            check_learns(trainer, stand_in, config)
            with under(f"trainers.{trainer.index}"):
                trainer.validate_beside(blueprint.trainers)
    return blueprint


def weight_dtype(config: RunConfig, device: torch.device) -> torch.dtype:
    in_bf16 = config.mixed_precision == "bf16" or (config.mixed_precision == "auto" and device.type != "cpu")
    return torch.bfloat16 if in_bf16 else torch.float32


def build_runners(blueprint: Blueprint) -> tuple[TrainerRunner, ...]:
    run, adapters, size_watcher = blueprint.config, blueprint.adapters, SizeWatcher(blueprint.device)
    runners = []
    for index, config in enumerate(run.trainers):
        in_validation = config.validation_attn_config or config.attn_config
        context = TrainerContext(
            processes=blueprint.processes,
            shared_modules=blueprint.shared,
            output_dir=Path(run.output_dir),
            batches_per_step=run.gradient_accumulation_steps,
            active_in={
                "training": adapters.active(config.attn_config, "training"),
                "validation": adapters.active(replace(in_validation, routing=None), "validation"),
            },
            gallery=blueprint.gallery,
            size_watcher=size_watcher,
        )
        own_logger = logging.getLogger("h3core.trainers").getChild(config.name)
        with under(f"trainers.{index}"), own_randomness(blueprint.device, derive_seed(config.seed, "parameters")):
            config.check_against(blueprint.model.geometry)
            arguments = (blueprint.accelerator, own_logger, blueprint.transformer, config, blueprint.dtype, index)
            build = partial(build_trainer, trainer_class(config.trainer_name), context, arguments)
            runners.append(TrainerRunner(build))
    for runner in runners:
        with under(f"trainers.{runner.trainer.index}"):
            runner.setup([other.trainer for other in runners])
    return tuple(runners)


def build_trainer(cls: type[BasicTrainer], context: TrainerContext, arguments: Any, runner: Runner) -> BasicTrainer:
    return cls.in_context(replace(context, runner=runner), *arguments)


def check_learns(trainer: BasicTrainer, stand_in: ConfigurableH3Transformer, run: RunConfig) -> None:
    """Refuse a trainer with no adapter and no other weight. A user's class that declares no needs may pick its own."""
    attn_config = trainer.cfg.attn_config
    is_known = trainer.cfg.trainer_name in TRAINERS or "step_needs" in vars(type(trainer))
    if run.lora is None or attn_config.adapters or not is_known:
        return
    modules = [trainer, *(found.processor for found in stand_in.installed_processors(attn_config))]
    if not any(weight.requires_grad for module in modules for weight in module.parameters()):
        key = f"trainers.{trainer.index}.attn_config.adapters"
        raise ConfigError(key, "is empty, so this trainer would train nothing. Name an adapter, or remove the key.")


def check_trainers_processors(blueprint: Blueprint) -> None:
    """Test the processors that claim to be exact, and warn of training with those that do not."""
    configs = [trainer.cfg for trainer in blueprint.trainers]
    for attn_config in dict.fromkeys(used for config in configs for used in config.attn_configs().values()):
        check_processors(attn_config, blueprint.device, blueprint.dtype)
    for spec in dict.fromkeys(spec for config in configs for spec in config.attn_config.specs()):
        if spec.kind != "routing" and not spec.create().exact:  # routing leaves the model as it is
            logger.warning(
                "The %s processor '%s' changes the model. diffusers and ComfyUI will run the result without it.",
                spec.kind,
                spec.type,
            )
