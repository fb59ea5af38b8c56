"""BasicTrainer: what every trainer must provide, and what it gets."""

from __future__ import annotations

import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from accelerate import Accelerator
from PIL import Image
from torch.utils.data import DataLoader

from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.parallel.processes import Processes
from h3core.data.dataset import LatentDataset, Sample
from h3core.data.order import StreamSampler
from h3core.data.scan.prompts import Request
from h3core.data.scan.survey import Survey
from h3core.device import own_randomness, peak_memory_gib, seed_globally
from h3core.errors import TrainingError
from h3core.files import derive_seed, write_json
from h3core.media.clip import Clip
from h3core.reporting.pictures import frame_grid
from h3core.trainers import trainer_config
from h3core.trainers.frozen_base import FrozenBase
from h3core.trainers.shared import SharedModules
from h3core.weights.shards import write_tensors

if TYPE_CHECKING:
    from h3core.reporting.gallery import Gallery


class Outcome(NamedTuple):
    """One forward and backward pass."""

    trainer: str
    sample: str
    figures: dict[str, Any]  # `loss` and the trainer's `ext_logs`


class BasicTrainer(torch.nn.Module, ABC):
    """One source of gradients for the shared transformer. Its own parameters are trained and saved with it."""

    @dataclass(kw_only=True)
    class TrainerConfig(trainer_config.TrainerConfig):
        """Subclass it, under the same name, to add keys."""

    #: False for a trainer that reads its own data; `dataset_name` is then not looked at.
    uses_cache: ClassVar[bool] = True
    #: True if validation samples from the dataset, with or without prompts.
    validates_with_data: ClassVar[bool] = False

    # Set by the run before `init_shared_modules`.
    shared_modules: SharedModules
    active_in: dict[str, AttnConfig]  # `training` and `validation`: `cfg.attn_config` with the frozen adapters
    gallery: Gallery
    output_dir: Path
    transformer: ConfigurableH3Transformer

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
        self.accelerator, self.logger, self.weight_dtype, self.index = accelerator, logger, weight_dtype, index
        self.cfg = config
        self.name: str = config.name or config.trainer_name.rpartition(":")[2]
        self.ext_logs: dict[str, Any] = {}
        self.survey = Survey()
        self.requests: list[Request] = []  # the validation prompts, with their files read
        self.processes = Processes()
        self.base: FrozenBase | None = None
        self.train_dataloader: Iterable[Any] = ()
        self.test_dataset: Any = None
        self.batches_per_step = 1
        self.global_step = self.steps_taken = self.samples_seen = 0
        self._batches: Iterator[Any] | None = None
        self._current = 0  # the sample's place in the global batch
        self.validate_trainer_config()
        self.configure()

    # What a subclass provides

    @abstractmethod
    def init_shared_modules(self, shared_modules: SharedModules) -> None:
        """Load or look up what this trainer shares with others. The transformer has its weights by now."""

    @abstractmethod
    def init_train_dataloader(self, shared_modules: SharedModules) -> Iterable[Any] | None:
        """Return the batches (or set `train_dataloader`), and set `test_dataset`."""

    @abstractmethod
    def forward_step(self, batch: Any, shared_modules: SharedModules) -> torch.Tensor:
        """The loss of a batch. A list of `Sample`s arrives one `Sample` at a time."""

    @abstractmethod
    def construct_pipeline(self, shared_modules: SharedModules, transformer: ConfigurableH3Transformer) -> Any:
        """Whatever `pipeline_forward` samples with."""

    @abstractmethod
    def pipeline_forward(self, pipeline: Any, **kwargs: Any) -> Clip:
        """One sample, given prompt, seed, guidance_scale, height, width, num_frames and num_inference_steps."""

    @abstractmethod
    def batched_validation_forward(self, pipeline: Any, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        """Titles and samples, given the same but with a list of `guidance_scales`."""

    # Hooks. All run before any weights load.

    def validate_trainer_config(self) -> None:
        """Raise ConfigError(key, problem) for settings that do not fit together."""

    def configure(self) -> None:
        """Create the trainer's own modules and parameters."""

    @classmethod
    def select_data(cls, config: Any, survey: Survey) -> Survey:
        """Narrow down the dataset's items before they are encoded."""
        return survey

    def prompts_to_encode(self) -> list[str]:
        """Texts besides the captions and validation prompts that `shared_modules.text` will be asked for."""
        return []

    @property
    def uses_blank(self) -> bool:
        """Whether samples come with the blank prompt's embedding."""
        return bool(self.cfg.caption_dropout) or (self.validates_with_data and self.validates_guided)

    @property
    def uses_base(self) -> bool:
        """Whether `frozen_base` is called. A full fine-tune then holds a copy of its weights."""
        return False

    @property
    def log_name(self) -> str:
        """What its figures are logged under."""
        return self.name

    # Data

    def load_dataset(self, held_out: bool = False) -> LatentDataset:
        """The cached training samples, or the held-out ones."""
        items, dropout = (self.survey.held_out, 0.0) if held_out else (self.survey.train, self.cfg.caption_dropout)
        return LatentDataset(items, self.shared_modules.cache_keys, dropout, self.uses_blank)

    def make_dataloader(self, dataset: LatentDataset) -> DataLoader[Sample]:
        """Endless batches for this process, in an order that a resumed run continues."""
        sampler = StreamSampler(
            *(dataset.table.data.column(name).to_pylist() for name in ("group", "repeats")),
            seed=self.cfg.seed or 0,
            batch_size=self.cfg.train_batch_size,
            batches_per_step=self.batches_per_step,
            rank=self.processes.data_rank,
            world_size=self.processes.data_size,
        )
        workers = self.cfg.dataloader_num_workers
        return DataLoader(
            dataset,
            batch_sampler=sampler,
            collate_fn=list,
            num_workers=workers,
            multiprocessing_context="spawn" if workers else None,
            generator=torch.Generator(),
        )

    def get_HW(self) -> tuple[int, int]:
        """The configured training height and width."""
        height, width = self.cfg.resolution
        return height, width

    def _endless_batches(self) -> Iterator[Any]:
        sampler = getattr(self.train_dataloader, "batch_sampler", None)
        if isinstance(sampler, StreamSampler):
            sampler.position = self.samples_seen
            return iter(self.train_dataloader)
        return itertools.islice(self._epochs(), self.steps_taken * self.batches_per_step, None)

    def _epochs(self) -> Iterator[Any]:
        for epoch in itertools.count():
            with own_randomness(self.accelerator.device, derive_seed(self.cfg.seed, epoch, self.processes.data_rank)):
                batches = iter(self.train_dataloader)
                first = list(itertools.islice(batches, 1))  # a DataLoader shuffles here
            if not first:
                raise TrainingError("its dataloader gives no batch")
            yield from itertools.chain(first, batches)

    # Training

    def frozen_base(self) -> AbstractContextManager[None]:
        """A scope in which the transformer is the untrained one. Leave it before the pass with gradients."""
        if self.base is None:
            raise TrainingError("a full fine-tune keeps no frozen base unless the trainer's `uses_base` is true")
        return self.base()

    def is_train_finished(self) -> bool:
        return bool(0 <= self.cfg.max_train_steps <= self.steps_taken)

    def next_train_step(self, step: int) -> list[Outcome]:
        """Forward and backward on this process's share of step `step`. The loop has activated the `AttnConfig`."""
        self.global_step, outcomes, batch = step, [], None
        try:
            if self._batches is None:
                self._batches = self._endless_batches()
            batches = [part for _ in range(self.batches_per_step) for part in split_batch(next(self._batches))]
            for place, batch in enumerate(batches, self.processes.data_rank * len(batches)):
                self._current = place
                seed_globally(derive_seed(self.cfg.seed, step, place), self.accelerator.device)
                self.ext_logs = {}
                loss = self.forward_step(batch, self.shared_modules)
                (loss * (self.cfg.loss_weight / len(batches))).backward()
                figures = {name: as_figure(name, value) for name, value in {**self.ext_logs, "loss": loss}.items()}
                outcomes.append(Outcome(self.log_name, self._describe(batch), figures))
        except Exception as error:
            raise TrainingError(self._failure(batch, error)) from error
        self.steps_taken += 1
        self.samples_seen += len(batches) * self.processes.data_size
        return outcomes

    def _describe(self, batch: Any) -> str:
        if not isinstance(batch, Sample):
            return "reading its data" if batch is None else "a batch of its own"
        patch = math.prod(self.shared_modules.geometry.patch_size)
        parts: list[Any] = [batch, *batch.conditions]
        rows = len(batch.text.tags) + sum(part.video[0].numel() // patch for part in parts if part.video is not None)
        rows += sum(2 * part.audio.shape[-1] for part in parts if part.audio is not None)
        return f"{batch.file} ({rows:,} rows)"

    def _failure(self, batch: Any, error: Exception) -> str:
        peak = peak_memory_gib(self.accelerator.device)
        message = f"Step {self.global_step} failed in trainer '{self.name}', on {self._describe(batch)}, "
        message += f"with a peak of {peak:.1f} GiB: {type(error).__name__}: {error}"
        if isinstance(error, torch.OutOfMemoryError):
            message += "\nLower memory.budget_gib, resolution or num_frames, or set attn_config.mlp to chunked."
        return message

    # Validation

    @property
    def validates(self) -> bool:
        return self.validates_with_data or bool(self.cfg.validation_prompts)

    @property
    def validates_guided(self) -> bool:
        return bool(max(self.cfg.validation_guidance_scales) > 1)

    def validation_shape(self) -> tuple[int, int, int]:
        """Frames, height and width."""
        height, width = self.cfg.validation_resolution or self.get_HW()
        return self.cfg.validation_num_frames or self.cfg.num_frames, height, width

    def validation_requests(self) -> list[dict[str, Any]]:
        """The keyword arguments of each `batched_validation_forward` call; `conditions` and `edit` only if given."""
        return [
            {"prompt": request.text, **{k: v for k in ("conditions", "edit") if (v := getattr(request, k))}, **settings}
            for request in self.requests
            for settings in self.sampling_settings()
        ]

    def sampling_settings(self) -> list[dict[str, Any]]:
        """What all prompts share, for each seed."""
        cfg, shape = self.cfg, dict(zip(("num_frames", "height", "width"), self.validation_shape(), strict=True))
        steps, scales = cfg.validation_num_inference_steps, cfg.validation_guidance_scales
        return [
            {"seed": seed, **shape, "num_inference_steps": steps, "guidance_scales": scales}
            for seed in cfg.validation_seeds
        ]

    def do_validation(self, step: int, *, final: bool = False) -> bool:
        """Validate if it is due at `step`, and say whether it was. The loop has activated the `AttnConfig`."""
        due = final or step % self.cfg.validation_interval == 0
        if due:
            self.global_step = step
            with torch.no_grad(), own_randomness(self.accelerator.device, self.cfg.seed):
                self.log_validation(step)
        return due

    def log_validation(self, step: int) -> None:
        """Sample every request, and write and log the clips, their grid, and any `ext_logs` set on the way."""
        self.ext_logs = {}
        titles, clips = [], []
        if requests := self.validation_requests():
            pipeline = self.construct_pipeline(self.shared_modules, self.transformer)
            for request in requests:
                more_titles, more_clips = self.batched_validation_forward(pipeline, **request)
                titles += more_titles
                clips += more_clips
        figures = {**self.ext_logs, **self.evaluate()}
        if self.accelerator.is_main_process:  # last, so that no other process waits for one that failed to write
            self.gallery.record(self.log_name, step, figures)
            if clips:
                self.gallery.show(self.name, step, titles, clips, self.make_image_into_grid(titles, clips))

    def evaluate(self) -> dict[str, float]:
        """Figures on `test_dataset`, logged at each validation."""
        return {}

    def make_image_into_grid(self, titles: Sequence[str], samples: Sequence[Clip]) -> Image.Image:
        return frame_grid(titles, samples)

    # Files

    def save_model(self, folder: Path) -> None:
        """Write this trainer's part of an export: the `AttnConfig` it was trained with. Extend it to add files."""
        write_json(
            folder / "attn_configs" / f"{self.name}.json", {"format_version": 1, **self.cfg.attn_config.to_dict()}
        )

    def save_debug_info(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """With `debug` on, write the tensors of the sample in hand."""
        if self.cfg.debug and self.processes.leads_sequence:
            path = self.output_dir / "debug" / self.name / f"step-{self.global_step}-sample-{self._current}.safetensors"
            write_tensors(path, {name: tensor.clone() for name, tensor in tensors.items()})


def as_figure(name: str, value: Any) -> torch.Tensor | float:
    try:
        return value.detach() if torch.is_tensor(value) else float(value)
    except (TypeError, ValueError):
        raise TrainingError(f"ext_logs[{name!r}] is {value!r:.80}. Give a number or a tensor.") from None


def split_batch(batch: Any) -> list[Any]:
    """Samples with their own prompt and noise level share no layout, so they run one after another."""
    return batch if isinstance(batch, list) and all(isinstance(part, Sample) for part in batch) else [batch]
