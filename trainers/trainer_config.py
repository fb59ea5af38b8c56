"""One entry of `trainers:`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from h3core.config.schema import REQUIRED, setting, under
from h3core.custom_modules import AttnConfig
from h3core.data.scan.prompts import ValidationPrompt, prompt_texts, read_prompts
from h3core.errors import ConfigError
from h3core.geometry import Geometry, optional_resolution
from h3core.schedule import StepKind, problem_with_levels
from h3core.trainers.components.base import check_other_prompts
from h3core.trainers.components.config import ObjectiveSpec
from h3core.trainers.components.registry import BuiltInKeys, read_objectives
from h3core.trainers.optimizer_config import OptimizerConfig

SCHEDULE_KEYS = ("video_shift", "audio_shift", "levels", "step_kind")  # in `validation`, and of `Sampler.denoise`


def check_name(name: str) -> None:
    """Refuse a name that cannot be used for a folder or a tag."""
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise ConfigError("", f"{name!r} must be 1 to 64 letters, digits, '_' or '-'.")


@dataclass(kw_only=True)
class TrainerConfig(BuiltInKeys):
    trainer_name: str = setting(REQUIRED, "The trainer: audio_video, video_only, overfit, or package.module:Class.")
    name: str | None = setting(None, "Its name in the logs and the validation folder. Default: from trainer_name.")
    attn_config: AttnConfig = setting(AttnConfig, "The processors and adapters that are active for this trainer.")
    train_batch_size: int = setting(
        1, "The number of samples for each process and accumulation step. They run one by one.", least=1, most=2**16
    )
    training_step_interval: int = setting(1, "Train at the steps that are multiples of this.", least=1, most=10**6)
    training_step_offset: int = setting(0, "Train this many steps after those multiples, to take turns.", least=0)
    max_train_steps: int = setting(-1, "Finish after taking part in this many steps. -1 means no limit.", least=-1)
    loss_weight: float = setting(1.0, "The factor for this trainer's loss.", above=0)
    objectives: list[ObjectiveSpec] = setting(
        list, "The components to add. Each is a name, an import path, or `type` with options.", parse=read_objectives
    )
    optimizer: OptimizerConfig | None = setting(None, "A separate optimizer for this trainer's weights.")
    dataloader_num_workers: int = setting(0, "How many processes read the cache ahead.", least=0, most=256)
    debug: bool = setting(False, "Save each sample's tensors under debug/.")

    validation_prompts: list[str | ValidationPrompt] = setting(
        list,
        "The prompts to sample: texts, or mappings with files. Without any, nothing is sampled.",
        parse=read_prompts,
    )
    validation_interval: int = setting(
        250, "The number of steps between validations. Step 0 and the last step are validated too.", least=1
    )
    validation_seeds: list[int] = setting(lambda: [0], "Each prompt is sampled with each seed.", least=0, most=2**63)
    validation_guidance_scales: list[float] = setting(
        lambda: [1.0], "The guidance scales to sample at. Above 1 is true guidance.", least=1
    )
    validation_resolution: tuple[int, int] | None = setting(
        None, "The resolution of validation samples. Default: resolution.", parse=optional_resolution
    )
    validation_num_frames: int | None = setting(
        None, "The frames of a validation sample. Default: num_frames.", least=1
    )
    validation_num_inference_steps: int = setting(
        30, "The number of sampling steps. As in the stock pipeline, the final zero counts.", least=2, most=10_000
    )
    validation_video_shift: float | None = setting(
        None, "The shift of the video's noise levels in validation. Default: the base's, 12.", least=0.01, most=100
    )
    validation_audio_shift: float | None = setting(
        None, "The shift of the audio's noise levels in validation. Default: the base's, 3.", least=0.01, most=100
    )
    validation_levels: list[float] | None = setting(
        None, "The base noise level of each pass, from 1 down and without the final 0, in place of evenly spaced steps."
    )
    validation_step_kind: StepKind | None = setting(
        None, "renoise adds fresh noise to the predicted clean latents in each step. Default: the base's, euler."
    )
    validation_attn_config: AttnConfig | None = setting(
        None, "The attn_config for validation. Default: attn_config. Without `adapters`, it uses those of attn_config."
    )
    health_samples: int | None = setting(
        0, "How many samples the health report measures. 0 turns it off; null is 16 held out, or else 4.", least=0
    )
    health_prompts: list[str] = setting(list, "Prompts without the concept, on which `prompt_leak` is measured.")
    likeness_model: str | None = setting(
        None, "A DINOv2 model (hub id or folder) that scores how much the samples look like the training data."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for index, spec in enumerate(self.objectives):
            for component in spec.as_component():
                with under(f"objectives.{index}"):
                    component.check(self)
        with under("health_prompts"):
            check_other_prompts(self.health_prompts, self.trigger_words())
            if self.health_prompts and (self.health_samples == 0 or self.task == "ref2va"):
                raise ConfigError("", "has no effect with health_samples: 0, or in the task ref2va. Remove it.")
        if self.name is not None:
            with under("name"):
                check_name(self.name)
        for key in ("validation_seeds", "validation_guidance_scales"):
            if not getattr(self, key):
                raise ConfigError(key, "is empty. To turn validation off, leave validation_prompts empty.")
        if self.training_step_offset >= self.training_step_interval:
            problem = f"must be below training_step_interval, which is {self.training_step_interval}."
            raise ConfigError("training_step_offset", problem)
        if self.validation_attn_config and self.validation_attn_config.routing:
            raise ConfigError("validation_attn_config.routing", "applies in training only. Remove it.")
        if self.max_train_steps == 0:
            raise ConfigError("max_train_steps", "must be -1 for no limit, or at least 1.")
        for index, prompt in enumerate(self.validation_prompts):
            if (isinstance(prompt, ValidationPrompt) and bool(prompt.references)) != (self.task == "ref2va"):
                raise ConfigError(
                    f"validation_prompts.{index}",
                    "`references` need task: ref2va, and in that task every prompt needs them.",
                )
        self._check_schedule()

    def validation_texts(self) -> list[str]:
        """List the texts that validation samples. A prompt with `[trigger]` gives one for each subject."""
        return prompt_texts(self.validation_prompts, self.trigger_words())

    def _check_schedule(self) -> None:
        if self.validation_levels is not None:
            if problem := problem_with_levels(self.validation_levels):
                raise ConfigError("validation_levels", problem)
            key, steps = "validation_num_inference_steps", self.validation_sampling_steps
            default = next(field.default for field in fields(self) if field.name == key)
            if self.validation_num_inference_steps not in (default, steps):
                problem = f"does not fit the levels, which make {steps} steps with the final zero."
                raise ConfigError(key, f"{problem} Remove it, or set it to {steps}.")
        edits = any(isinstance(prompt, ValidationPrompt) and prompt.edit for prompt in self.validation_prompts)
        if edits and self.validation_step_kind == "renoise":
            problem = "a prompt with `edit` retraces the steps, and renoise steps cannot be retraced. Use euler."
            raise ConfigError("validation_step_kind", problem)

    @property
    def validation_sampling_steps(self) -> int:
        """The `num_inference_steps` of a validation sample, with or without levels. The final zero counts."""
        return len(self.validation_levels) + 1 if self.validation_levels else self.validation_num_inference_steps

    def validation_schedule(self) -> dict[str, Any]:
        """Return the arguments of `Sampler.denoise` that choose the steps. Keys that are not set are left out."""
        chosen = {key: value for key in SCHEDULE_KEYS if (value := getattr(self, f"validation_{key}")) is not None}
        return {"num_inference_steps": self.validation_sampling_steps, **chosen}

    def resolve_beside(self, trainers: Sequence[TrainerConfig]) -> None:
        """Settle the keys whose defaults depend on the run's trainers. `load_config` calls it."""

    def attn_configs(self) -> dict[str, AttnConfig]:
        """Return the AttnConfigs that the trainer uses, by their keys."""
        if self.validation_attn_config is None:
            return {"attn_config": self.attn_config}
        return {"attn_config": self.attn_config, "validation_attn_config": self.validation_attn_config}

    def check_against(self, geometry: Geometry) -> None:
        """Refuse sizes that the model cannot take."""
        geometry.check_sizes(self)
        geometry.check_sizes(self, "validation_")
        for key, choice in self.listed_sizes():
            with under(key):
                geometry.check_sizes(choice)

    def steps_taken_by(self, step: int) -> int:
        """In how many of the steps 1 to `step` the trainer takes part."""
        first = self.training_step_offset or self.training_step_interval
        turns = len(range(first, step + 1, self.training_step_interval))
        return turns if self.max_train_steps < 0 else min(turns, self.max_train_steps)

    def is_turn(self, step: int) -> bool:
        """Whether the trainer takes part in `step`, unless it has finished."""
        return step % self.training_step_interval == self.training_step_offset

    def trains_at(self, step: int) -> bool:
        return self.steps_taken_by(step) > self.steps_taken_by(step - 1)
