"""What a trainer has from its construction on."""

from __future__ import annotations

import logging
from abc import ABC
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import torch
from accelerate import Accelerator

from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.parallel.processes import Processes
from h3core.data.scan.prompts import Request
from h3core.data.scan.survey import Survey
from h3core.device.allocator import SizeWatcher
from h3core.reporting.gallery import Gallery
from h3core.trainers import trainer_config
from h3core.trainers.frozen_base import FrozenBase
from h3core.trainers.likeness import Likeness
from h3core.trainers.shared import SharedModules

Config = TypeVar("Config", covariant=True)


@dataclass(frozen=True, kw_only=True)
class TrainerContext:
    """A trainer's place in a run. Each field becomes an attribute of the trainer, before `configure` runs.

    Attributes:
        processes: this process's rank, and how the processes share the weights and the samples.
        shared_modules: the VAEs, schedulers and cache, and whatever trainers add.
        output_dir: the run's folder.
        batches_per_step: the run's `gradient_accumulation_steps`.
        active_in: the `AttnConfig` that the run activates in `training` and in `validation`, frozen adapters included.
        gallery: where validation's pictures and metrics go.
        size_watcher: frees the allocator's cache between samples of different sizes.
    """

    processes: Processes
    shared_modules: SharedModules
    output_dir: Path
    batches_per_step: int
    active_in: dict[str, AttnConfig]
    gallery: Gallery
    size_watcher: SizeWatcher


class Configured(Protocol[Config]):
    @property
    def TrainerConfig(self) -> type[Config]: ...


class OwnConfig:
    """Tells a type checker that a trainer's `cfg` is an instance of that trainer's own `TrainerConfig`."""

    def __get__(self, trainer: Configured[Config], owner: object) -> Config:
        raise NotImplementedError

    def __set__(self, trainer: object, config: Any) -> None:
        raise NotImplementedError


class TrainerState(torch.nn.Module, ABC):
    """A trainer's attributes."""

    @dataclass(kw_only=True)
    class TrainerConfig(trainer_config.TrainerConfig):
        """The trainer's config keys. Subclass it, under the same name, to add some; `cfg` then has that type."""

    if TYPE_CHECKING:
        cfg = OwnConfig()

    transformer: ConfigurableH3Transformer
    processes: Processes
    shared_modules: SharedModules
    output_dir: Path
    batches_per_step: int
    active_in: dict[str, AttnConfig]
    gallery: Gallery
    size_watcher: SizeWatcher

    @classmethod
    def in_context(cls, context: TrainerContext, *arguments: Any) -> Self:
        """Build a trainer as a run does. `arguments` are the constructor's.

        The context is in place before `__init__` runs, so a subclass's constructor need not pass it on.
        """
        trainer = cls.__new__(cls)
        vars(trainer).update(vars(context))
        cls.__init__(trainer, *arguments)
        return trainer

    def __init__(
        self,
        accelerator: Accelerator,
        logger: logging.Logger,
        transformer: ConfigurableH3Transformer,
        config: Any,
        weight_dtype: torch.dtype,
        index: int,
    ) -> None:
        super().__init__()
        vars(self)["transformer"] = transformer  # not a submodule: `parameters()` are the trainer's own
        # A trainer that is built outside a run works alone.
        vars(self).setdefault("processes", Processes())
        vars(self).setdefault("batches_per_step", 1)
        vars(self).setdefault("size_watcher", SizeWatcher(accelerator.device))
        self.accelerator = accelerator
        self.logger = logger
        self.cfg = config
        self.weight_dtype = weight_dtype
        self.index = index
        self.name: str = config.name or config.trainer_name.rpartition(":")[2]

        self.survey = Survey()  # the dataset's items, once it has been scanned
        self.requests: list[Request] = []  # the validation prompts, with their files read
        self.held_prompts: list[str] = []  # that preservation holds to the base
        self.base: FrozenBase | None = None  # once the weights are loaded, if the run keeps one
        self._likeness: Likeness | None = None  # in a training that scores it
        self.train_dataloader: Any = ()
        self.test_dataset: Any = None

        self.ext_logs: dict[str, Any] = {}
        self.global_step = 0
        self.steps_taken = 0
        self.samples_seen = 0  # by all processes; groups, where the trainer takes groups
        self._current = 0  # the place of the sample in hand in the global batch

    @property
    def log_name(self) -> str:
        """The name that the trainer's metrics are logged under."""
        return f"regularisation/{self.name}" if self.is_regularisation else self.name

    @property
    def is_regularisation(self) -> bool:
        """Whether the trainer's data is a class dataset: what the model should keep, and not the concept."""
        return False
