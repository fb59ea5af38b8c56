"""BasicTrainer: what every trainer must provide, and what it gets."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, overload

import torch
from accelerate import Accelerator
from PIL import Image
from torch.utils.data import DataLoader

from h3core.compat.trainer import ReleasedTrainer
from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.parallel.processes import Processes
from h3core.data.dataset import LatentDataset, Sample
from h3core.data.scan.prompts import Request
from h3core.data.scan.selection import in_whole_groups
from h3core.data.scan.survey import Survey
from h3core.device import SizeWatcher, own_randomness
from h3core.errors import TrainingError
from h3core.files import write_json
from h3core.media.clip import Clip
from h3core.packing import Text
from h3core.reporting.gallery import Gallery
from h3core.reporting.pictures import frame_grid
from h3core.trainers import trainer_config
from h3core.trainers.components import Component, Example, Prediction, StepNeeds, stages
from h3core.trainers.components.base import Objective, needs_of, protection_of
from h3core.trainers.components.keyframes import showing_keyframes
from h3core.trainers.components.sharing import SharedPredictions
from h3core.trainers.context import FromRunner, Outcome, OwnConfig, Runner, TrainerContext
from h3core.trainers.frozen_base import FrozenBase
from h3core.trainers.noise import NoiseConfig, noise_sample
from h3core.trainers.shared import SharedModules
from h3core.weights.shards import write_tensors


class BasicTrainer(ReleasedTrainer):
    """One source of gradients for the shared transformer. Its own parameters are trained and saved with it.

    A subclass defines `init_shared_modules`, `init_train_dataloader` and `forward_step`, and for validation
    `construct_pipeline`, `pipeline_forward` and `batched_validation_forward`. From `configure` on it has `cfg`,
    `transformer`, `accelerator`, `logger`, `processes`, `shared_modules` and `output_dir`. What torch's
    `get_extra_state` returns is checkpointed, and comes back through `set_extra_state`.
    """

    #: False for a trainer that reads its own data; `dataset_name` is then not looked at.
    uses_cache: ClassVar[bool] = True
    #: The manifest's further columns that the trainer reads from `sample.columns`. Others are reported as unused.
    uses_columns: ClassVar[tuple[str, ...]] = ()
    #: True to get a whole `Group` in each `forward_step`. `train_batch_size` then counts groups.
    takes_groups: ClassVar[bool] = False
    #: True to give a group's samples one seed, and so the same noise level and, at equal sizes, the same noise.
    shares_noise: ClassVar[bool] = False
    #: True if validation samples from the dataset, with or without prompts.
    validates_with_data = False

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
    survey = FromRunner[Survey]()
    requests = FromRunner[list[Request]]()
    base = FromRunner[FrozenBase | None]()
    train_dataloader, test_dataset = FromRunner[Any](), FromRunner[Any]()
    global_step, steps_taken, samples_seen = FromRunner[int](), FromRunner[int](), FromRunner[int]()
    ext_logs = FromRunner[dict[str, Any]]()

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
        self._runner: Runner = vars(self).pop("runner", None) or self._work_alone(accelerator)
        self.accelerator, self.logger, self.weight_dtype, self.index = accelerator, logger, weight_dtype, index
        self.cfg = config
        self.name: str = config.name or config.trainer_name.rpartition(":")[2]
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

    @abstractmethod
    def construct_pipeline(self, shared_modules: SharedModules, transformer: ConfigurableH3Transformer) -> Any:
        """Build whatever `pipeline_forward` samples with, usually `shared_modules.sampler(transformer)`.

        It runs once for each validation.
        """

    @abstractmethod
    def pipeline_forward(self, pipeline: Any, **kwargs: Any) -> Clip:
        """Sample one clip, given prompt, seed, guidance_scale, height, width, num_frames and `validation_schedule`."""

    @abstractmethod
    def batched_validation_forward(self, pipeline: Any, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        """Sample for one of `validation_requests`, and return titles and clips.

        It gets what `pipeline_forward` does, but with a list of `guidance_scales`.
        """

    # What a subclass may add

    def validate_trainer_config(self) -> None:
        """Raise `ConfigError(key, problem)` for settings that do not fit together. It runs first."""

    def configure(self) -> None:
        """Create the trainer's own modules and parameters. The transformer has no weights yet."""

    def validate_beside(self, trainers: Sequence[BasicTrainer]) -> None:
        """Warn of, or refuse, settings that clash with the run's other trainers. It runs once all are built."""

    def step_needs(self) -> StepNeeds:
        """Declare what one `forward_step` call needs, apart from its components. It runs before any weights load.

        Subclasses inherit it. If a step makes more passes, the run warns and goes on with safe memory settings.
        """
        return StepNeeds(gradient_passes=1)

    def objectives(self) -> list[Objective]:
        """Return the components that this class brings. It is asked for each sample.

        Build a component that has state in `configure`, and return the same one each time.
        """
        return []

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
        """Measure the model after each validation's sampling. By default this is the health report."""
        if self.cfg.health_samples == 0 or self.test_dataset is None:  # `sample` has no data to measure
            return {}
        return self._runner.measure_health()

    def save_model(self, folder: Path) -> None:
        """Write this trainer's part of each export, which is its `AttnConfig`. Extend it to add files."""
        path = folder / "attn_configs" / f"{self.name}.json"
        write_json(path, {"format_version": 1, **self.cfg.attn_config.to_dict()})

    # The parts of a step

    def load_dataset(self, held_out: bool = False) -> LatentDataset:
        """Open the cached training samples, or the held-out ones."""
        items, dropout = (self.survey.held_out, 0.0) if held_out else (self.survey.train, self.cfg.caption_dropout)
        return LatentDataset(items, self.shared_modules.cache_keys, dropout, self.uses_blank)

    def make_dataloader(self, dataset: LatentDataset) -> DataLoader[Any]:
        """Make endless batches of samples or groups for this process, in an order that a resumed run continues."""
        loader: DataLoader[Any] = self._runner.make_dataloader(dataset)
        return loader

    def add_noise(self, sample: Sample, level: float | None = None) -> Example:
        """Noise a sample's picture and sound as one inference step would find them.

        `level` is the base noise level in [0, 1]. The noise, and the level unless given, follow from `sample.seed`.
        """
        return noise_sample(sample, self.shared_modules, NoiseConfig(), level)

    def apply_objectives(self, noised: Example) -> Example:
        """Let the components change the example, stage by stage. Call it before the pass with gradient."""
        self._runner.applied_components, components = True, self.all_components()
        is_swapped = False
        for component in stages.of_stage(components, "sample"):
            noised, is_swapped = component(noised, self.consult), noised.sample.swapped
        if is_swapped and not self.processes.in_lockstep:  # sharded processes must all make the same passes
            return noised
        shared = None if self.processes.in_lockstep else SharedPredictions(self.consult, self.transformer, self.base)
        listed = self.listed_objectives
        changed = stages.apply_in_stages(components, listed, noised, self.consult, shared, self._must_repeat)
        return noised if is_swapped else changed

    def pack(self, noised: Example, text: Text | None = None) -> dict[str, Any]:
        """Build the transformer's keyword arguments, with the sample's caption or with `text`."""
        return noised.pack(self.shared_modules.geometry.patch_size, self.transformer.proj_in.weight.device, text)

    def predict(self, noised: Example, text: Text | None = None) -> Prediction:
        """Run the transformer, and return the target's video and audio velocities, each (1, rows, channels).

        Validation samples through this method too, so it sees any conditioning that you add here or in `pack`.
        """
        inputs = self.pack(noised, text)
        video, audio = noised.predict(self.transformer, inputs)
        if self.cfg.debug and text is None and torch.is_grad_enabled():
            tensors = {name: value for name, value in inputs.items() if name != "layout"}
            tensors |= {"video_prediction": video, "audio_prediction": audio}
            self.save_debug_info(tensors | {"video_target": noised.video.target, "audio_target": noised.audio.target})
        return video, audio

    @overload
    def consult(
        self, noised: Example, *, blank: bool = False, base: bool = False, keyframes: bool = False
    ) -> Prediction: ...

    @overload
    def consult(
        self, noised: Example, *, blank: bool = False, base: bool = False, keyframes: bool = False, wanted: bool
    ) -> Prediction | None: ...

    def consult(
        self,
        noised: Example,
        *,
        blank: bool = False,
        base: bool = False,
        keyframes: bool = False,
        wanted: bool = True,
    ) -> Prediction | None:
        """Predict without gradient, for the `blank` prompt or with the frozen `base`. Return None unless `wanted`.

        With `keyframes` the model is also shown the clip's first and last frames.
        Pass a condition as `wanted` instead of skipping the call: sharded processes must all make the same passes.
        """
        if not (wanted or self.processes.in_lockstep):
            return None
        if blank and noised.sample.blank is None:
            raise ValueError("The blank prompt was not encoded. Declare StepNeeds(blank=True), or `uses_blank`.")
        if keyframes:
            noised = showing_keyframes(noised, self.shared_modules.geometry.patch_size, blank)
        with torch.no_grad(), self.frozen_base() if base else nullcontext():
            prediction = self.predict(noised, noised.sample.blank if blank else None)
        return prediction if wanted else None

    def frozen_base(self) -> AbstractContextManager[None]:
        """Open a scope in which the transformer is the untrained one. Leave it before the pass with gradient."""
        if self.base is None:
            raise TrainingError(
                "a full fine-tune keeps no frozen base unless asked: declare StepNeeds(base=True), or `uses_base`"
            )
        return self.base()

    def save_debug_info(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """With `debug` on, write tensors of the current sample under the run's `debug/`."""
        if self.cfg.debug and self.processes.leads_sequence:
            file = f"step-{self.global_step}-sample-{self._runner.place}.safetensors"
            write_tensors(self.output_dir / "debug" / self.name / file, {k: v.clone() for k, v in tensors.items()})

    def next_train_step(self, step: int) -> list[Outcome]:
        """Run forward and backward on this process's share of a step. The run has activated the `AttnConfig`."""
        return self._runner.train_step(step)

    # Validation, which runs at step 0, on the trainer's interval, at the end, and in `h3core sample`

    def get_HW(self) -> tuple[int, int]:
        """The configured training height and width."""
        return self.cfg.resolution

    def validation_shape(self) -> tuple[int, int, int]:
        """The frames, height and width of validation's samples."""
        height, width = self.cfg.validation_resolution or self.get_HW()
        return self.cfg.validation_num_frames or self.cfg.num_frames, height, width

    def validation_requests(self) -> list[dict[str, Any]]:
        """List the keyword arguments of each `batched_validation_forward` call.

        `conditions`, `edit`, `guides` and `given` are there only for a prompt that has such files.
        """
        requests = []
        for request in self.requests:
            arguments: dict[str, Any] = {"prompt": request.text}
            if request.conditions:
                arguments["conditions"] = request.conditions
            if request.edit:
                arguments["edit"] = request.edit
            if request.guides:
                arguments["guides"] = [self.shared_modules.guide(guide) for guide in request.guides]
            if request.given:
                arguments["given"] = request.given.encoded(self.shared_modules.cache_keys, self.validation_shape()[1:])
                arguments["num_frames"] = request.given.num_frames
            requests += [settings | arguments for settings in self.sampling_settings()]
        return requests

    def sampling_settings(self) -> list[dict[str, Any]]:
        """The keyword arguments that all prompts share, once for each seed."""
        num_frames, height, width = self.validation_shape()
        shared = {
            "num_frames": num_frames,
            "height": height,
            "width": width,
            **self.cfg.validation_schedule(),
            "guidance_scales": self.cfg.validation_guidance_scales,
        }
        return [{"seed": seed, **shared} for seed in self.cfg.validation_seeds]

    def do_validation(self, step: int, *, final: bool = False) -> bool:
        """Validate if it is due at `step`, and say whether it was. The run has activated the `AttnConfig`."""
        due = final or step % self.cfg.validation_interval == 0
        if due:
            self.global_step = step
            with torch.no_grad(), own_randomness(self.accelerator.device, self.cfg.seed):
                self.log_validation(step)
        return due

    def log_validation(self, step: int) -> None:
        """Sample every request, `evaluate`, and write and log the clips, their grid and any `ext_logs`."""
        self._runner.validate(step)

    def make_image_into_grid(self, titles: Sequence[str], samples: Sequence[Clip]) -> Image.Image:
        """Draw the picture that is logged for a validation, and for the training clips at step 0."""
        return frame_grid(titles, samples)

    # What the run works out from the declarations above

    @cached_property
    def listed_objectives(self) -> list[Objective]:
        """The components under the config's `objectives`, each built once."""
        return [spec.create() for spec in self.cfg.objectives]

    @cached_property
    def keyed_components(self) -> list[Component]:
        """The components that the config's other keys turn on for any trainer, each built once."""
        return self.cfg.components_from_keys()

    def all_objectives(self) -> list[Objective]:
        """Sort the class's components and the listed ones by stage. A listed one replaces an own one of its class."""
        replaced = tuple(spec.target for spec in self.cfg.objectives if isinstance(spec.target, type))
        own = [objective for objective in self.objectives() if type(objective) not in replaced]
        return stages.in_stages([*own, *self.listed_objectives])

    def all_components(self) -> list[Objective]:
        """List all components in the order in which they are applied."""
        return stages.in_stages([*self.keyed_components, *self.all_objectives()])

    @property
    def declares_step_needs(self) -> bool:
        """Whether a subclass has defined `step_needs`. If none has, the run takes its safest memory settings."""
        return type(self).step_needs is not BasicTrainer.step_needs

    def total_step_needs(self) -> StepNeeds:
        """Add up the needs of the step and of all its components."""
        components = self.all_components()
        first = sum(map(needs_of, stages.of_stage(components, "sample")), StepNeeds())
        later = sum(map(needs_of, stages.of_stage(components, *stages.STAGES[1:], None)), StepNeeds())
        later = replace(later, no_grad_passes=(1 - first.swapped_share) * later.no_grad_passes)
        return self.step_needs() + (later + first)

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

    @property
    def validates(self) -> bool:
        """Whether validation samples anything."""
        return self.validates_with_data or bool(self.cfg.validation_prompts)

    @property
    def validates_guided(self) -> bool:
        """Whether validation uses true guidance, and so the blank prompt."""
        return max(self.cfg.validation_guidance_scales) > 1

    @property
    def built_in_guidance(self) -> float:
        """The guidance scale that predictions are trained to have built in. The health report takes it out."""
        return protection_of(self.all_components()).guidance_scale

    @property
    def is_regularisation(self) -> bool:
        """Whether the trainer's data shows what the model should keep, and not the concept."""
        return protection_of(self.all_components()).has_class_dataset

    @property
    def log_name(self) -> str:
        """The name that the trainer's metrics are logged under."""
        return f"regularisation/{self.name}" if self.is_regularisation else self.name

    @classmethod
    def usable_data(cls, config: Any, found: Survey) -> Survey:
        """The items that will be trained and held out: those of `select_data`, in whole groups."""
        found = cls.select_data(config, found)
        size = config.pair_sampler_group_size
        skipped = list(found.skipped)
        train, held_out = (in_whole_groups(items, size, skipped) for items in (found.train, found.held_out))
        return Survey(train, held_out, skipped)
