"""What a run gives a trainer, and what it keeps track of for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

from h3core.custom_modules import AttnConfig
from h3core.custom_modules.parallel.processes import Processes
from h3core.data.scan.prompts import Request
from h3core.data.scan.survey import Survey
from h3core.device.allocator import SizeWatcher
from h3core.reporting.gallery import Gallery
from h3core.trainers.frozen_base import FrozenBase
from h3core.trainers.shared import SharedModules

Config = TypeVar("Config", covariant=True)
T = TypeVar("T")


class Outcome(NamedTuple):
    """The result of one `forward_step` call and its backward pass."""

    trainer: str
    sample: str
    figures: dict[str, Any]  # the metrics: `loss`, and the trainer's `ext_logs`


class Runner(ABC):
    """The part of the engine that runs one trainer. The trainer reads these values, and hands it the heavy work."""

    def __init__(self) -> None:
        self.survey = Survey()  # the dataset's items, once it has been scanned
        self.requests: list[Request] = []  # the validation prompts, with their files read
        self.base: FrozenBase | None = None  # once the weights are loaded, if the run keeps one
        self.train_dataloader: Any = ()
        self.test_dataset: Any = None
        self.ext_logs: dict[str, Any] = {}
        self.global_step = self.steps_taken = 0
        self.samples_seen = 0  # by all processes; groups, where the trainer takes groups
        self.place = 0  # of the current sample in the global batch
        self.applied_components = False  # whether any step has

    @abstractmethod
    def train_step(self, step: int) -> list[Outcome]: ...

    @abstractmethod
    def validate(self, step: int) -> None: ...

    @abstractmethod
    def measure_health(self) -> dict[str, float]: ...

    @abstractmethod
    def make_dataloader(self, dataset: Any) -> Any: ...


class FromRunner(Generic[T]):
    """An attribute of a trainer whose value its runner keeps."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: object) -> T:
        value: T = getattr(vars(trainer)["_runner"], self.name) if trainer is not None else cast(T, self)
        return value

    def __set__(self, trainer: Any, value: T) -> None:
        setattr(vars(trainer)["_runner"], self.name, value)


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
        runner: the part of the engine that runs this trainer. It does not become an attribute.
    """

    processes: Processes
    shared_modules: SharedModules
    output_dir: Path
    batches_per_step: int
    active_in: dict[str, AttnConfig]
    gallery: Gallery
    size_watcher: SizeWatcher
    runner: Runner | None = None


class Configured(Protocol[Config]):
    @property
    def TrainerConfig(self) -> type[Config]: ...


class OwnConfig:
    """Tells a type checker that a trainer's `cfg` is an instance of that trainer's own `TrainerConfig`."""

    def __get__(self, trainer: Configured[Config], owner: object) -> Config:
        raise NotImplementedError

    def __set__(self, trainer: object, config: Any) -> None:
        raise NotImplementedError
