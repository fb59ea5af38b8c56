"""Take one trainer through a run. The methods stand in the order in which the run calls them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from h3core.config.schema import under
from h3core.custom_modules.lora.switching import FROZEN_PREFIX
from h3core.custom_modules.parallel.agreement import failing_together
from h3core.data.dataset import Sample
from h3core.data.items import repeats_in_order
from h3core.data.order import Swaps, shuffled_units
from h3core.data.scan.prompts import inspect_prompts
from h3core.data.scan.survey import Survey, survey
from h3core.data.sizes import Former
from h3core.device import own_randomness, peak_memory_gib, seed_globally
from h3core.engine.runner import batches
from h3core.engine.runner.plans import SizedPlan, StepPlans
from h3core.engine.runner.validation_samples import sample_and_log
from h3core.errors import ConfigError, TrainingError
from h3core.evaluation.health import Health
from h3core.evaluation.likeness import Likeness
from h3core.files import derive_seed
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.components import Component, Protection, StepNeeds
from h3core.trainers.components.base import name_of, needs_of, only_components
from h3core.trainers.context import Outcome, Runner
from h3core.trainers.frozen_base import FrozenBase


class TrainerRunner(Runner):
    """Runs the trainer that `build` makes for it."""

    def __init__(self, build: Callable[[Runner], BasicTrainer]) -> None:
        super().__init__()
        self.batches: Iterator[Any] | None = None
        self.plans = StepPlans("", (), math.inf, math.inf)
        self.swapper: Component | None = None
        self.checked_conditions = self.is_late = False
        self.likeness: Mapping[str | None, Likeness] = {}  # by trigger word
        self.leak_prompts: Sequence[str] = ()
        self.protection = Protection()
        self.trainer = build(self)

    @property
    def components(self) -> list[Component]:
        return only_components(self.trainer.all_components())

    @property
    def sizes_key(self) -> str:
        return "mixed_sizes" if self.trainer.cfg.mixed_sizes else "late_sizes"

    def setup(self, trainers: Sequence[BasicTrainer]) -> None:
        """Set the components up, now that all of the run's trainers are built."""
        trainer = self.trainer
        if trainer.cfg.mixes_sizes and not trainer.uses_cache:
            raise ConfigError(self.sizes_key, f"needs cached samples, and {trainer.cfg.trainer_name} has none.")
        for component in self.components:
            component.setup(trainer, trainers)
            if not any(vars(again).keys() == vars(component).keys() for again in self.components):
                problem = f"{name_of(component)} has state, but the `objectives` method builds a new one each time."
                raise ConfigError("trainer_name", f"{problem} Build it in `configure`, and return that one.")
            if not component.needs.swapped_share:
                continue
            if trainer.takes_groups or not trainer.uses_cache:
                problem = f"needs single cached samples, which {trainer.cfg.trainer_name} does not take. Remove it."
                raise ConfigError(component.key, problem)
            if component.stage != "sample":
                raise ConfigError(component.key, f'{name_of(component)} swaps samples. Give it the stage "sample".')
            if self.swapper:
                problem = f"{name_of(self.swapper)} and {name_of(component)} both swap samples. Remove one of them."
                raise ConfigError(component.key, problem)
            self.swapper = component
            helpers = [name for name in trainer.active_in["training"].adapters or () if name.startswith(FROZEN_PREFIX)]
            if helpers and self.swaps_in_stored_steps:
                problem = "stored targets are made without frozen_adapters, so training would learn to undo those."
                raise ConfigError(component.key, f"{problem} Set preservation.targets to predicted.")
        own, served = trainer.total_step_needs(), sum((part.needs for part in self.components), StepNeeds())
        if len(own.clips) != len(served.clips) or own.swapped_share != served.swapped_share:
            raise ConfigError("trainer_name", "only a Component can declare `clips` or a `swapped_share`.")

    def scan_files(self, needs_data: bool) -> None:
        """Read the dataset, if it is needed, and the validation prompts' files."""
        trainer, cfg, shared = self.trainer, self.trainer.cfg, self.trainer.shared_modules
        if trainer.uses_cache and (needs_data or trainer.validates_with_data):
            self.survey = trainer.usable_data(cfg, survey(cfg, shared.geometry, shared.cache, trainer.uses_columns))
            self.survey.require_usable(cfg)
        if needs_data or self.survey.held_out:
            self.survey = self.selected(self.survey)
        geometry = cfg.reference_geometry(shared.geometry)
        shape, words = trainer.validation_shape(), cfg.trigger_words()
        self.requests = inspect_prompts(cfg.validation_prompts, shape, geometry, shared.cache, cfg.guide_sound, words)

    def selected(self, found: Survey) -> Survey:
        """Turn the items into their forms, if sizes are mixed. Then let each component look at them or change them."""
        cfg, shared = self.trainer.cfg, self.trainer.shared_modules
        if cfg.mixes_sizes:
            with under(self.sizes_key):
                choices = cfg.size_choices(), cfg.size_choices(late=True)
                former = Former(cfg, shared.geometry, shared.cache, *choices, cfg.late_clips)
                found = replace(found, train=former.expand(found.train))
        for component in self.components:
            found = component.select_data(found)
        return found

    def meet_weights(self, base: FrozenBase | None, plans: Sequence[SizedPlan]) -> None:
        """Move the trainer to the device, now that the transformer is loaded."""
        trainer, self.base = self.trainer, base
        parts = [trainer.step_needs(), *map(needs_of, trainer.all_components())]
        passes = max(1, sum(part.gradient_passes for part in parts)), sum(math.ceil(p.no_grad_passes) for p in parts)
        self.plans = StepPlans(trainer.name, plans, *(passes if trainer.declares_step_needs else (math.inf, math.inf)))
        with own_randomness(trainer.accelerator.device, derive_seed(trainer.cfg.seed, "shared")):
            trainer.to(trainer.accelerator.device)
            trainer.init_shared_modules(trainer.shared_modules)

    def start_measuring(
        self, protection: Protection, leak_prompts: Sequence[str], likeness: Mapping[str | None, Likeness]
    ) -> None:
        self.protection, self.leak_prompts, self.likeness = protection, leak_prompts, likeness

    def open_data(self, steps_taken: int, samples_seen: int) -> None:
        """Make the loader, which will go on from this place."""
        trainer = self.trainer
        dataloader = trainer.init_train_dataloader(trainer.shared_modules)
        if dataloader is not None:
            self.train_dataloader = dataloader
        if trainer.cfg.mixes_sizes and not batches.stream_sampler_of(self.train_dataloader):
            raise ConfigError(self.sizes_key, "would be ignored, since the trainer does not use make_dataloader.")
        if self.test_dataset is None and trainer.cfg.health_samples != 0:
            if not trainer.uses_cache:
                problem = "the health report measures cached samples, and this trainer has none."
                raise ConfigError("health_samples", problem)
            self.test_dataset = trainer.load_dataset(held_out=True)
        self.steps_taken, self.samples_seen = steps_taken, samples_seen

    def make_dataloader(self, dataset: Any) -> Any:
        return batches.make_dataloader(self.trainer, dataset)

    def reach(self, position: int, end: int) -> None:
        """Begin the late steps, once the run's schedule has come so far. They are the last of the trainer's own."""
        cfg = self.trainer.cfg
        taken, own_end = cfg.steps_taken_by(position), cfg.steps_taken_by(end)
        if not self.is_late and taken > own_end - math.ceil(round(cfg.late_share * own_end, 6)):
            self.is_late, self.batches = True, None  # the loader may have read ahead

    def train_step(self, step: int) -> list[Outcome]:
        trainer, self.global_step = self.trainer, step
        outcomes, batch = [], None
        try:
            with failing_together() if trainer.processes.count > 1 else nullcontext():
                parts = self.read_step()
            for self.place, batch in enumerate(parts, trainer.processes.data_rank * len(parts)):
                outcomes.append(self.forward_and_backward(batch, trainer.cfg.loss_weight / len(parts)))
        except Exception as error:
            raise TrainingError(self.describe_failure(batch, error)) from error
        finally:
            trainer.transformer.streamer.hold(())  # whatever runs next needs the room
        if not self.applied_components:
            self.report_unused_components()
        sampler = batches.stream_sampler_of(self.train_dataloader)
        self.steps_taken += 1
        self.samples_seen += (sampler.share if sampler else len(parts)) * trainer.processes.data_size
        return outcomes

    def read_step(self) -> list[Any]:
        """Read what each `forward_step` call of this step gets."""
        trainer = self.trainer
        if self.batches is None:
            self.batches = batches.endless(trainer, self.is_late)
        parts = [part for _ in range(trainer.batches_per_step) for part in batches.split_batch(next(self.batches))]
        first = self.samples_seen + trainer.processes.data_rank * len(parts)
        return [self.or_swapped(part, position) for position, part in enumerate(parts, first)]

    @cached_property
    def swaps(self) -> Swaps:
        assert self.swapper
        items = self.survey.train
        units = shuffled_units([item.group for item in items], repeats_in_order(items))
        return Swaps(self.swapper.needs.swapped_share, units)

    def or_swapped(self, batch: Any, position: int) -> Any:
        if self.swapper is None:
            return batch
        if not isinstance(batch, Sample):
            raise TrainingError(f"{name_of(self.swapper)} needs batches of cached samples. Remove {self.swapper.key}")
        number = self.swaps.number_at(position)
        return batch if number is None else replace(self.swapper.swap(batch, number), swapped=True)

    def forward_and_backward(self, batch: Any, weight: float) -> Outcome:
        trainer, geometry, self.ext_logs = self.trainer, self.trainer.shared_modules.geometry, {}
        # Processes that share the weights must recompute alike, whatever their samples.
        rows = None if trainer.processes.in_lockstep else batches.most_media_rows(batch, geometry)
        seed = derive_seed(trainer.cfg.seed, self.global_step, self.place)
        seed_globally(seed, trainer.accelerator.device)
        samples, transformer = batches.samples_in(batch), trainer.transformer
        routes = self.routes(samples)
        is_dense = trainer.cfg.attn_config.routing is not None and not routes
        with (
            self.plans.following(transformer, rows, routes),
            transformer.activate(replace(transformer.attn_config, routing=None) if is_dense else None),
            transformer.routed_by(samples[0].seed if samples else seed),
        ):
            trainer.size_watcher.before(batches.size_of(batch))
            loss = self.forward_step(batch)
        (loss * weight).backward()
        metrics = {name: as_metric(name, value) for name, value in {**self.ext_logs, "loss": loss}.items()}
        return Outcome(trainer.log_name, batches.describe_batch(batch, geometry), metrics)

    def routes(self, samples: Sequence[Sample]) -> bool:
        """Whether the trainer's routing applies. A stored prediction was made without it, and must be met so."""
        if any(sample.swapped for sample in samples) and self.swaps_in_stored_steps:
            return False
        frames = max((sample.video.shape[1] for sample in samples), default=2)  # a batch of its own may have clips
        return bool(self.trainer.cfg.routes(self.is_late, frames))

    @cached_property
    def swaps_in_stored_steps(self) -> bool:
        return self.swapper is not None and any(clip.stores_steps for clip in self.swapper.needs.clips)

    def forward_step(self, batch: Any) -> torch.Tensor:
        """Call the trainer's step. At the first sample that has conditions, warn if no pass is shown any."""
        trainer, samples = self.trainer, batches.samples_in(batch)
        kinds = {condition.kind for sample in samples for condition in sample.conditions}
        if self.checked_conditions or not kinds:
            return trainer.forward_step(batch, trainer.shared_modules)
        self.checked_conditions, roles = True, set[str]()

        def note(_: object, __: object, inputs: dict[str, Any]) -> None:
            segments = getattr(inputs.get("layout"), "segments", ())
            roles.update([part.role for part in segments] or kinds)  # inputs made by hand may have anything

        with trainer.transformer.register_forward_pre_hook(note, with_kwargs=True):
            loss = trainer.forward_step(batch, trainer.shared_modules)
        if not (kinds & roles or self.applied_components):
            trainer.logger.warning(
                "The samples of trainer '%s' have conditions (%s), but its forward_step shows the model none of them. "
                "Use add_noise and predict, or give them to `pack`.",
                trainer.name,
                ", ".join(sorted(kinds)),
            )
        return loss

    def describe_failure(self, batch: Any, error: Exception) -> str:
        sample = batches.describe_batch(batch, self.trainer.shared_modules.geometry)
        peak = peak_memory_gib(self.trainer.accelerator.device)
        message = f"Step {self.global_step} failed in trainer '{self.trainer.name}', on {sample}, "
        message += f"with a peak of {peak:.1f} GiB: {type(error).__name__}: {error}"
        if isinstance(error, torch.OutOfMemoryError):
            message += "\nLower memory.budget_gib, resolution or num_frames, or set attn_config.mlp to chunked."
        return message

    def report_unused_components(self) -> None:
        trainer, cfg = self.trainer, self.trainer.cfg
        keys = [part.key for part in trainer.keyed_components if part.changes_examples]
        if cfg.objectives or keys:
            problem = f"would be ignored: the forward_step of {cfg.trainer_name} does not call apply_objectives."
            raise ConfigError(f"trainers.{trainer.index}.{[*keys, 'objectives'][0]}", problem)
        if self.steps_taken == 0 and (names := " and ".join(map(name_of, trainer.objectives()))):
            trainer.logger.warning(
                "Trainer '%s' does not call apply_objectives. Unless it applies %s itself, turn that off: see %s.",
                trainer.name,
                names,
                " and ".join(
                    getattr(objective, "key", "its `objectives` method") for objective in trainer.objectives()
                ),
            )

    def validate(self, step: int) -> None:
        self.ext_logs = {}
        sample_and_log(self.trainer, step, self.likeness)

    @cached_property
    def health(self) -> Health:
        return Health(self.trainer, self.leak_prompts, self.protection)

    def measure_health(self) -> dict[str, float]:
        return self.health.measure()

    def close_data(self) -> None:
        """Let the loader's workers go."""
        self.batches = None


def as_metric(name: str, value: Any) -> torch.Tensor | float:
    try:
        return value.detach() if torch.is_tensor(value) else float(value)
    except (TypeError, ValueError):
        raise TrainingError(f"ext_logs[{name!r}] is {value!r:.80}. Give a number or a tensor.") from None
