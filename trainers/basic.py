"""BasicTrainer: what every trainer must provide, and what it gets."""

from __future__ import annotations

import itertools
import logging
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from h3core.custom_modules import ConfigurableH3Transformer
from h3core.data.dataset import LatentDataset, Sample
from h3core.data.groups import GroupDataset
from h3core.data.order import StreamSampler
from h3core.data.scan.prompts import inspect_prompts
from h3core.data.scan.selection import in_whole_groups, keyframed_items
from h3core.data.scan.survey import Survey, survey
from h3core.device import own_randomness, peak_memory_gib, seed_globally
from h3core.errors import ConfigError, TrainingError
from h3core.files import derive_seed, write_json
from h3core.trainers.contract import batches
from h3core.trainers.contract.companions import Companions
from h3core.trainers.contract.needs import StepNeeds
from h3core.trainers.contract.passes import FlowPasses
from h3core.trainers.contract.plans import SizedPlan, StepPlans
from h3core.trainers.contract.validation import ValidationHooks
from h3core.trainers.frozen_base import FrozenBase
from h3core.trainers.health import Health
from h3core.trainers.objectives import needs_of
from h3core.trainers.preservation.samples import held_prompts
from h3core.trainers.shared import SharedModules


class Outcome(NamedTuple):
    """The result of one `forward_step` call and its backward pass."""

    trainer: str
    sample: str
    figures: dict[str, Any]  # the metrics: `loss`, and the trainer's `ext_logs`


class BasicTrainer(FlowPasses, ValidationHooks):
    """One source of gradients for the shared transformer. Its own parameters are trained and saved with it.

    A subclass defines `init_shared_modules`, `init_train_dataloader` and `forward_step`, and for validation
    `construct_pipeline`, `pipeline_forward` and `batched_validation_forward`. From `configure` on it has `cfg`,
    `transformer`, `accelerator`, `logger` and the fields of `TrainerContext`. Whatever torch's `get_extra_state`
    returns is checkpointed, and comes back through `set_extra_state`.
    """

    #: False for a trainer that reads its own data; `dataset_name` is then not looked at.
    uses_cache: ClassVar[bool] = True
    #: The manifest's further columns that the trainer reads from `sample.columns`. Others are reported as unused.
    uses_columns: ClassVar[tuple[str, ...]] = ()
    #: True to get a whole `Group` in each `forward_step`. `train_batch_size` then counts groups.
    takes_groups: ClassVar[bool] = False
    #: True to give a group's samples one seed, and so the same noise level and, at equal sizes, the same noise.
    shares_noise: ClassVar[bool] = False

    def __init__(
        self,
        accelerator: Accelerator,
        logger: logging.Logger,
        transformer: ConfigurableH3Transformer,
        config: Any,
        weight_dtype: torch.dtype,
        index: int,
    ) -> None:
        super().__init__(accelerator, logger, transformer, config, weight_dtype, index)
        self._batches: Iterator[Any] | None = None
        self._plans = StepPlans(self.name, (), math.inf, math.inf)
        self._companions = Companions()
        if config.preserved_share and (self.takes_groups or not self.uses_cache):
            problem = f"needs single cached samples, which {config.trainer_name} does not take. Remove it."
            raise ConfigError(config.preservation_keys()[0], problem)
        self.validate_trainer_config()
        self.configure()
        for number, objective in enumerate(self.listed_objectives):
            if isinstance(objective, torch.nn.Module):  # so that its weights and state count as the trainer's
                self.add_module(f"objective_{number}", objective)

    # What a subclass provides

    @abstractmethod
    def init_shared_modules(self, shared_modules: SharedModules) -> None:
        """Load or look up what this trainer shares with others. It runs once the transformer has its weights."""

    @abstractmethod
    def init_train_dataloader(self, shared_modules: SharedModules) -> Iterable[Any] | None:
        """Return the batches, usually `self.make_dataloader(self.load_dataset())`. It runs before the first step.

        It may set `train_dataloader` instead, and `test_dataset` for `evaluate`.
        """

    @abstractmethod
    def forward_step(self, batch: Any, shared_modules: SharedModules) -> torch.Tensor:
        """Return the loss of one `Sample`, one `Group`, or one batch of your own loader.

        The trainer's `AttnConfig` is active and torch's generator is seeded. The backward pass follows at once.
        Numbers and tensors put in `ext_logs` are averaged and logged.
        """

    # Hooks

    def validate_trainer_config(self) -> None:
        """Raise `ConfigError(key, problem)` for settings that do not fit together. It runs first."""

    def configure(self) -> None:
        """Create the trainer's own modules and parameters. The transformer has no weights yet."""

    def validate_beside(self, trainers: Sequence[BasicTrainer]) -> None:
        """Warn of, or refuse, settings that clash with the run's other trainers. It runs once all are built."""

    def step_needs(self) -> StepNeeds:
        """Declare what one `forward_step` call needs, apart from its objectives. It runs before any weights load.

        Subclasses inherit it. If a step makes more passes, the run warns and goes on with safe memory settings.
        """
        return StepNeeds(gradient_passes=1)

    @classmethod
    def select_data(cls, config: Any, survey: Survey) -> Survey:
        """Narrow down the dataset's items before they are encoded. `h3core check` calls it too."""
        return survey

    def prompts_to_encode(self) -> list[str]:
        """Name the texts, besides captions and validation prompts, that `shared_modules.text` will be asked for."""
        return []

    def after_optimizer_step(self, step: int) -> None:
        """Act on the new weights. It runs after each step that this trainer took part in, unless that was dropped."""

    def is_train_finished(self) -> bool:
        """Whether the trainer takes part in no further steps. It is asked before each of its turns."""
        return 0 <= self.cfg.max_train_steps <= self.steps_taken

    def evaluate(self) -> dict[str, float]:
        """Measure the model after each validation's sampling. By default, as `health_samples` says."""
        if self.cfg.health_samples == 0 or self.test_dataset is None:  # `sample` has no data to measure
            return {}
        return self.health.measure()

    def save_model(self, folder: Path) -> None:
        """Write this trainer's part of each export, which is its `AttnConfig`. Extend it to add files."""
        path = folder / "attn_configs" / f"{self.name}.json"
        write_json(path, {"format_version": 1, **self.cfg.attn_config.to_dict()})

    # What follows from the declarations

    @property
    def declares_step_needs(self) -> bool:
        """Whether a subclass has defined `step_needs`. If none has, the run takes its safest memory settings."""
        return type(self).step_needs is not BasicTrainer.step_needs

    def total_step_needs(self) -> StepNeeds:
        """The needs of the step and of all its objectives."""
        needs = sum(map(needs_of, self.all_objectives()), StepNeeds())
        share = self.cfg.preserved_share
        if share:  # in those samples the base's pass takes the place of the objectives'
            needs = replace(needs, no_grad_passes=(1 - share) * needs.no_grad_passes + share, base=True)
        return self.step_needs() + needs

    @property
    def uses_blank(self) -> bool:
        """Whether samples come with the blank prompt's embedding."""
        # The health report alone is no reason to fetch the text encoder for a dataset that needs none.
        measured = self.cfg.health_samples != 0 and not all(item.text_id for item in self.survey.train)
        guided = self.validates_with_data and self.validates_guided
        return self.total_step_needs().blank or bool(self.cfg.caption_dropout) or measured or guided

    @property
    def uses_base(self) -> bool:
        """Whether `frozen_base` is called."""
        return self.total_step_needs().base

    @cached_property
    def health(self) -> Health:
        """The health report's samples and baseline."""
        return Health(self, self._companions.leak_prompts, self._companions.protection)

    # Data

    @classmethod
    def usable_data(cls, config: Any, found: Survey) -> Survey:
        """The items that will be trained and held out: those of `select_data`, in whole groups."""
        found = cls.select_data(config, found)
        size = config.pair_sampler_group_size
        skipped = list(found.skipped)
        train, held_out = (in_whole_groups(items, size, skipped) for items in (found.train, found.held_out))
        return Survey(train, held_out, skipped)

    def load_dataset(self, held_out: bool = False) -> LatentDataset:
        """The cached training samples, or the held-out ones."""
        if held_out:
            return LatentDataset(self.survey.held_out, self.shared_modules.cache_keys, blank=self.uses_blank)
        keys = self.shared_modules.cache_keys
        return LatentDataset(self.survey.train, keys, self.cfg.caption_dropout, self.uses_blank)

    def make_dataloader(self, dataset: LatentDataset) -> DataLoader[Any]:
        """Endless batches of samples or groups for this process, in an order that a resumed run continues."""
        drawn: LatentDataset | GroupDataset = dataset
        groups, repeats = (dataset.table.data.column(name).to_pylist() for name in ("group", "repeats"))
        if self.takes_groups:
            drawn = GroupDataset(dataset, self.shares_noise)
            groups, repeats = range(len(drawn)), drawn.repeats
        sampler = StreamSampler(
            groups,
            repeats,
            seed=self.cfg.seed or 0,
            batch_size=self.cfg.train_batch_size,
            batches_per_step=self.batches_per_step,
            rank=self.processes.data_rank,
            world_size=self.processes.data_size,
        )
        workers = self.cfg.dataloader_num_workers
        return DataLoader(
            drawn,
            batch_sampler=sampler,
            collate_fn=list,
            num_workers=workers,
            multiprocessing_context="spawn" if workers else None,
            worker_init_fn=batches.ignore_ctrl_c,
            generator=torch.Generator(),
        )

    # What the run calls, in this order

    def _scan_files(self, training: bool, triggers: Sequence[str] = ()) -> None:
        """Read the dataset, if it is needed, and the validation prompts' files. No preserved prompt has `triggers`."""
        geometry, cache = self.shared_modules.geometry, self.shared_modules.cache
        if self.uses_cache and (training or self.validates_with_data):
            self.survey = self.usable_data(self.cfg, survey(self.cfg, geometry, cache, self.uses_columns))
            self.survey.require_usable(self.cfg)
        if training:
            self.held_prompts = held_prompts(self.cfg, self.survey.train, triggers)
            if self.total_step_needs().keyframes:
                self.survey = replace(self.survey, train=keyframed_items(self.survey.train, self.cfg))
        geometry = self.cfg.reference_geometry(geometry)
        self.requests = inspect_prompts(self.cfg.validation_prompts, self.validation_shape(), geometry, cache)

    def _meet_weights(self, base: FrozenBase | None, plans: Sequence[SizedPlan]) -> None:
        """Move to the device, now that the transformer is loaded."""
        self.base = base
        parts = [self.step_needs(), *map(needs_of, self.all_objectives())]
        most = sum(math.ceil(part.no_grad_passes) for part in parts) + bool(self.cfg.preserved_share)
        declared = (max(1, self.total_step_needs().gradient_passes), most)
        self._plans = StepPlans(self.name, plans, *(declared if self.declares_step_needs else (math.inf, math.inf)))
        with own_randomness(self.accelerator.device, derive_seed(self.cfg.seed, "shared")):
            self.to(self.accelerator.device)
            self.init_shared_modules(self.shared_modules)

    def _open_data(self, steps_taken: int, samples_seen: int, companions: Companions | None = None) -> None:
        """Make the loader, which will go on from this place."""
        companions = companions or Companions()
        self._companions, self._likeness = companions, companions.likeness
        dataloader = self.init_train_dataloader(self.shared_modules)
        if dataloader is not None:
            self.train_dataloader = dataloader
        if self.test_dataset is None and self.cfg.health_samples != 0:
            if not self.uses_cache:
                raise ConfigError(
                    "health_samples", "the health report measures cached samples, and this trainer has none."
                )
            self.test_dataset = self.load_dataset(held_out=True)
        self.steps_taken, self.samples_seen = steps_taken, samples_seen

    def next_train_step(self, step: int) -> list[Outcome]:
        """Run forward and backward on this process's share of a step. The run has activated the `AttnConfig`."""
        self.global_step = step
        outcomes, batch = [], None
        try:
            parts = self._next_batches()
            for place, batch in enumerate(parts, self.processes.data_rank * len(parts)):
                batch = self._or_preserved(batch, self.samples_seen + place)
                outcomes.append(self._forward_and_backward(batch, place, self.cfg.loss_weight / len(parts)))
        except Exception as error:
            raise TrainingError(self._failure(batch, error)) from error
        if (self.steps_taken == 0 or self.cfg.objectives or self.cfg.preserved_share) and not self._objectives_applied:
            self._report_unused_objectives()
        sampler = batches.stream_sampler_of(self.train_dataloader)
        self.steps_taken += 1
        self.samples_seen += (sampler.share if sampler else len(parts)) * self.processes.data_size
        return outcomes

    def _or_preserved(self, batch: Any, position: int) -> Any:
        preservation = self._companions.preservation
        if preservation is None:
            return batch
        if not isinstance(batch, Sample):
            raise TrainingError("preservation needs batches of cached samples. Remove the preservation_ keys")
        return preservation.swap(batch, position)

    def _report_unused_objectives(self) -> None:
        problem = f"would be ignored: the forward_step of {self.cfg.trainer_name} does not call apply_objectives."
        if self.cfg.objectives:
            raise ConfigError(f"trainers.{self.index}.objectives", problem)
        if self.cfg.preserved_share:
            raise ConfigError(f"trainers.{self.index}.{self.cfg.preservation_keys()[0]}", problem)
        names = [getattr(objective, "__name__", type(objective).__name__) for objective in self.objectives()]
        if names:
            self.logger.warning(
                "Trainer '%s' does not call apply_objectives. Unless it applies %s itself, turn that off, as "
                "guidance_loss_scale: 1 does for the guidance loss.",
                self.name,
                " and ".join(names),
            )

    def _close_data(self) -> None:
        """Let the loader's workers go."""
        self._batches = None

    def _next_batches(self) -> list[Any]:
        if self._batches is None:
            self._batches = self._endless_batches()
        return [part for _ in range(self.batches_per_step) for part in batches.split_batch(next(self._batches))]

    def _endless_batches(self) -> Iterator[Any]:
        sampler = batches.stream_sampler_of(self.train_dataloader)
        if sampler:
            sampler.position = self.samples_seen
            with own_randomness(self.accelerator.device):  # a DataLoader draws a seed here
                return batches.start_iterating(self.train_dataloader)
        endless = batches.epochs(
            self.train_dataloader,
            self.accelerator.device,
            lambda epoch: derive_seed(self.cfg.seed, epoch, self.processes.data_rank),
        )
        return itertools.islice(endless, self.steps_taken * self.batches_per_step, None)

    def _forward_and_backward(self, batch: Any, place: int, weight: float) -> Outcome:
        self._current, self.ext_logs = place, {}
        self.size_watcher.before(batches.size_of(batch))
        # Processes that share the weights must recompute alike, whatever their samples.
        rows = None if self.processes.in_lockstep else batches.most_media_rows(batch, self.shared_modules.geometry)
        seed = derive_seed(self.cfg.seed, self.global_step, place)
        seed_globally(seed, self.accelerator.device)
        samples = batches.samples_in(batch)
        with (
            self._plans.following(self.transformer, rows),
            self.transformer.routed_by(samples[0].seed if samples else seed),
        ):
            loss = self.forward_step(batch, self.shared_modules)
        (loss * weight).backward()
        metrics = {name: as_metric(name, value) for name, value in {**self.ext_logs, "loss": loss}.items()}
        return Outcome(self.log_name, batches.describe_batch(batch, self.shared_modules.geometry), metrics)

    def _failure(self, batch: Any, error: Exception) -> str:
        sample = batches.describe_batch(batch, self.shared_modules.geometry)
        message = f"Step {self.global_step} failed in trainer '{self.name}', on {sample}, "
        message += f"with a peak of {peak_memory_gib(self.accelerator.device):.1f} GiB: {type(error).__name__}: {error}"
        if isinstance(error, torch.OutOfMemoryError):
            message += "\nLower memory.budget_gib, resolution or num_frames, or set attn_config.mlp to chunked."
        return message


def as_metric(name: str, value: Any) -> torch.Tensor | float:
    try:
        return value.detach() if torch.is_tensor(value) else float(value)
    except (TypeError, ValueError):
        raise TrainingError(f"ext_logs[{name!r}] is {value!r:.80}. Give a number or a tensor.") from None
