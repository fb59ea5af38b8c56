"""The run's config: the keys of `run.yaml`."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any, Literal

import torch

from h3core.config.compose import trainer_names
from h3core.config.schema import REQUIRED, build, convert, find_class, find_object, setting, to_plain, under
from h3core.custom_modules.lora.adapters import DEFAULT_ADAPTER, FrozenAdapterConfig, LoraConfig
from h3core.custom_modules.parallel.processes import ParallelConfig
from h3core.data.scan.prompts import PATH_KEYS
from h3core.data.sources.listing import is_hub_dataset
from h3core.engine.config_sources import read_sources
from h3core.engine.planning.config import MemoryConfig
from h3core.errors import ConfigError, suggest
from h3core.reporting.trackers import WandbConfig
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.optimizer_config import OptimizerConfig
from h3core.trainers.trainer_config import TrainerConfig, check_name
from h3core.weights.hub import hub_location, looks_like_hub_id
from h3core.weights.native import Qkv
from h3core.weights.pretrained import MINI

MOST_CHECKED_STEPS = 10**5
TRAINERS = {
    "audio_video": "h3core.trainers:AudioVideoTrainer",
    "video_only": "h3core.trainers:VideoOnlyTrainer",
    "overfit": "h3core.trainers:OverfitTrainer",
}


def trainer_class(name: str) -> type[BasicTrainer]:
    """Find a trainer class by its short name, or by `package.module:Class`."""
    named: dict[str, type[BasicTrainer]] = {short: find_object(path, {}) for short, path in TRAINERS.items()}
    cls = find_class(name, named, BasicTrainer)  # type: ignore[type-abstract]
    if cls.__abstractmethods__:
        raise ConfigError("", f"{name} does not define {', '.join(sorted(cls.__abstractmethods__))}.")
    return cls


def config_class(trainer_name: str) -> type:
    return trainer_class(trainer_name).TrainerConfig


def read_trainers(values: Any) -> list[Any]:
    """Read each entry as the TrainerConfig of the class that it names."""
    if not isinstance(values, list | tuple) or not values:
        raise ConfigError("", "expected a list of at least one trainer, each starting with '- trainer_name:'.")
    configs = []
    for index, value in enumerate(values):
        with under(index):
            entry = convert(dict, to_plain(value) if dataclasses.is_dataclass(value) else value)
            if "trainer_name" not in entry:
                build(config_class("audio_video"), entry)  # names a mistyped key, or else the missing one
            with under("trainer_name"):
                cls = trainer_class(convert(str, entry["trainer_name"]))
            configs.append(build(cls.TrainerConfig, entry))
    return configs


@dataclass(kw_only=True)
class RunConfig:
    """All of a run's settings, as `load_config` returns them. docs/config.md lists the keys."""

    pretrained_model_name_or_path: str = setting(REQUIRED, "The base model: a hub id, a folder, or `mini`.")
    revision: str | None = setting(None, "The branch, tag or commit of that hub id.")
    text_encoder_path: str | None = setting(None, "A ComfyUI file to use as the text encoder, local or on the hub.")
    vae_path: str | None = setting(None, "A ComfyUI file to use as the video VAE, local or on the hub.")
    audio_vae_path: str | None = setting(None, "A ComfyUI file to use as the audio VAE, local or on the hub.")
    transformer_path: str | None = setting(
        None, "Another transformer, local or on the hub: a ComfyUI file, MiniMax's shards or a diffusers folder."
    )
    transformer_qkv: Qkv | None = setting(
        None, "The QKV order of transformer_path. Default: stacked in a file, interleaved in MiniMax's shards."
    )
    check_base: bool = setting(True, "Before training, warn if the base's files or its loss show that it is broken.")
    output_dir: str = setting(REQUIRED, "The folder for the run's results. Running again resumes from it.")
    resume_from_checkpoint: str | None = setting(None, "Another run's checkpoints/step-N, to continue in output_dir.")
    cache_dir: str | None = setting(
        None, "The latent cache's folder. Default: $H3CORE_CACHE, or the user's cache folder."
    )
    seed: int = setting(0, "The seed of the adapters' first values, the data order and the noise.", least=0, most=2**62)
    max_train_steps: int = setting(1000, "The number of optimizer steps to train for.", least=1)
    max_train_hours: float | None = setting(
        None, "End within this time, with fewer steps if necessary. The schedules then follow the clock.", above=0
    )
    checkpointing_steps: int = setting(250, "The number of steps between checkpoints.", least=1)
    checkpointing_minutes: float | None = setting(None, "Also save a checkpoint after this many minutes.", above=0)
    checkpoints_total_limit: int | None = setting(2, "How many checkpoints to keep; null keeps all.", least=1)
    gradient_accumulation_steps: int = setting(
        1, "How many batches each trainer runs in one step.", least=1, most=2**16
    )
    gradient_checkpointing: bool = setting(True, "Recompute activations. false is the same as `memory.keep: all`.")
    mixed_precision: Literal["auto", "no", "bf16"] = setting(
        "auto", "The precision. auto is bf16 on a GPU and float32 on the CPU."
    )
    ema_decay: float | None = setting(
        None, "Validate and export a moving average of the trained weights, with this decay.", above=0, most=0.999999
    )
    max_dropped_steps: int = setting(
        3, "Stop after this many steps in a row whose loss or gradient is not finite.", least=1
    )
    report_to: list[Literal["tensorboard", "wandb"]] = setting(
        lambda: ["tensorboard"], "Where to log. It may be empty."
    )
    tracker_project_name: str = setting("h3core", "The wandb project.")
    wandb: WandbConfig = setting(WandbConfig, "The wandb run's name, entity, group and tags.")
    comfyui_dtype: Literal["float32", "bf16", "fp16"] = setting(
        "float32", "The dtype of the ComfyUI LoRA file that is written for each step."
    )
    push_to_hub: bool = setting(False, "Upload the finished result and its model card. A new repository is private.")
    hub_model_id: str | None = setting(None, "The repository to upload to. Default: the name of output_dir.")
    lora: LoraConfig | None = setting(LoraConfig, "The adapter to train. null trains the weights themselves.")
    adapters: dict[str, LoraConfig] = setting(dict, "More adapters by name, for a trainer's `attn_config.adapters`.")
    frozen_adapters: list[FrozenAdapterConfig] = setting(list, "Adapters from files that are used but not trained.")
    trainable_modules: list[str] | None = setting(None, "With `lora: null`, train only what these patterns match.")
    optimizer: OptimizerConfig = setting(OptimizerConfig, "The optimizer and its schedule.")
    memory: MemoryConfig = setting(MemoryConfig, "How much memory the run may use, and how it saves memory.")
    parallel: ParallelConfig = setting(ParallelConfig, "How several processes share the work.")
    trainers: list[Any] = setting(REQUIRED, "The trainers that share the transformer.", parse=read_trainers)

    def __post_init__(self) -> None:
        if not self.output_dir.strip():
            raise ConfigError("output_dir", "is empty. Name a folder.")
        if self.wandb.given() and "wandb" not in self.report_to:
            raise ConfigError(
                "wandb", "has no effect unless report_to has wandb. Add it there, or remove this section."
            )
        if self.lora is None and self.adapters:
            raise ConfigError("adapters", "cannot be combined with `lora: null`, which trains the weights themselves.")
        if self.trainable_modules is not None and (self.lora is not None or not self.trainable_modules):
            raise ConfigError(
                "trainable_modules",
                "needs at least one pattern, and `lora: null`. For a LoRA, set lora.target_modules.",
            )
        if not self.gradient_checkpointing and self.memory.keep not in ("auto", "all"):
            raise ConfigError(
                "gradient_checkpointing", f"false contradicts memory.keep: {self.memory.keep}. Remove one."
            )
        if not self.gradient_checkpointing:
            with under("memory"):
                self.memory = dataclasses.replace(self.memory, keep="all")
        for index, trainer in enumerate(self.trainers):
            if (trainer.task == "ref2va") != (self.partition == "transformer_ref"):
                raise ConfigError(f"trainers.{index}.task", "ref2va trains other weights. Give it a separate run.")
        for name in self.adapters:
            with under(f"adapters.{name}"):
                check_name(str(name))
                if not isinstance(name, str) or name == DEFAULT_ADAPTER or hasattr(torch.nn.ModuleDict(), name):
                    raise ConfigError("", "this name is reserved. Choose another.")

    @property
    def partition(self) -> str:
        """The checkpoint's folder whose transformer is trained."""
        return "transformer_ref" if self.trainers[0].task == "ref2va" else "transformer"

    def adapters_in_use(self) -> dict[str, LoraConfig]:
        """The adapters that are trained, by name."""
        used = {name for trainer in self.trainers for name in trainer.attn_config.adapters or ()}
        known = {DEFAULT_ADAPTER: self.lora, **self.adapters} if self.lora else {}
        return {name: lora for name, lora in known.items() if name in used}

    def exported_adapters(self) -> dict[str, LoraConfig]:
        """The trained adapters that are the run's result: all except the helpers."""
        return {name: lora for name, lora in self.adapters_in_use().items() if not lora.helper}

    def trains_helper(self, trainer: TrainerConfig) -> bool:
        """Whether all of a trainer's adapters are helpers."""
        names = set(trainer.attn_config.adapters or ())
        return bool(names) and not names & self.exported_adapters().keys()


OneSource = str | os.PathLike[str] | Mapping[Any, Any] | RunConfig
ConfigSource = OneSource | Sequence[OneSource]


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> RunConfig:
    """Read and check a YAML file, a dict, a DictConfig or a RunConfig, or merge a list of them in order.

    In the result all paths are absolute, and all trainers have a name.
    """
    draft = read_sources(source, overrides, config_class)
    if isinstance(source, RunConfig) and not overrides:
        draft.values["interpolate"] = False  # any warning was given when it was first read
    draft.interpolate(default_values)
    with draft.naming_keys_as_written():
        config = build(RunConfig, draft.values)
        resolve(config)
    return config


def default_values(cls: Any = RunConfig) -> dict[str, Any]:
    values = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(cls)
    }
    return {key: to_plain(value) for key, value in values.items() if value is not REQUIRED}


def resolve(config: RunConfig) -> None:
    """Fill in and check what depends on several keys."""
    resolve_paths(config)
    resolve_names(config)
    resolve_adapters(config)
    check_schedule(config)
    with under("optimizer"):
        config.optimizer.check(config.max_train_steps)
    for index, trainer in enumerate(config.trainers):
        trainer.resolve_beside(config.trainers)
        if trainer.optimizer:
            with under(f"trainers.{index}.optimizer"):
                trainer.optimizer.check(max(1, trainer.steps_taken_by(config.max_train_steps)))


def given_values(source: ConfigSource, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Find the keys that somebody has set. In a RunConfig those are the ones that differ from their defaults."""
    sources = source if isinstance(source, list | tuple) else [source]
    given = [off_defaults(one) if isinstance(one, RunConfig) else one for one in sources]
    draft = read_sources(given, overrides, config_class, moved=False)
    if to_plain(draft.values.get("interpolate")) is True:
        draft.interpolate(default_values)
    return draft.values


def off_defaults(config: Any) -> dict[str, Any]:
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    changed = {f.name: values[f.name] for f in dataclasses.fields(config) if values[f.name] != f.default}
    return changed | {key: off_defaults(values[key]) for key in ("memory", "parallel") if key in values}


def absolute(path: str) -> str:
    """Make a path absolute. One from Windows stays as it is, since a bundle's cache knows its data by that name."""
    is_foreign = os.name != "nt" and PureWindowsPath(path).is_absolute() and not path.startswith("/")
    return path if is_foreign else os.path.abspath(os.path.expanduser(path))


def make_absolute(owner: object, *keys: str) -> None:
    for key in keys:
        if (value := getattr(owner, key)) is not None:
            setattr(owner, key, list(map(absolute, value)) if isinstance(value, list) else absolute(value))


def resolve_paths(config: RunConfig) -> None:
    model = config.pretrained_model_name_or_path
    if model != MINI and os.path.isdir(absolute(model)):
        config.pretrained_model_name_or_path = absolute(model)
    make_absolute(config, "output_dir", "cache_dir", "resume_from_checkpoint")
    adapters = (config.lora, *config.adapters.values(), *config.frozen_adapters)
    weight_files: list[tuple[object, str]] = [
        (config, f"{part}_path") for part in ("transformer", "text_encoder", "vae", "audio_vae")
    ]
    weight_files += [(adapter, "path") for adapter in adapters if adapter]
    for owner, key in weight_files:
        if (path := getattr(owner, key)) is not None and not hub_location(path):
            setattr(owner, key, absolute(path))
    for trainer in config.trainers:
        for key in ("dataset_name", "holdout_dataset_name", "manifest_path"):
            name = getattr(trainer, key, None)
            if name and trainer_class(trainer.trainer_name).uses_cache and not is_hub_dataset(name):
                setattr(trainer, key, absolute(name))
        make_absolute(trainer, "first_frame_dir", "last_frame_dir", "mask_dir", "reference_dirs")
        make_absolute(trainer, "guide_dir", "inpaint_mask_dir")
        if trainer.likeness_model and not looks_like_hub_id(trainer.likeness_model):
            make_absolute(trainer, "likeness_model")
        for prompt in trainer.validation_prompts:
            if not isinstance(prompt, str):
                make_absolute(prompt, *PATH_KEYS, "references")
                for guide in prompt.guides:
                    make_absolute(guide, "path")


def resolve_names(config: RunConfig) -> None:
    names, seen = trainer_names([vars(trainer) for trainer in config.trainers]), set()
    for index, (trainer, name) in enumerate(zip(config.trainers, names, strict=True)):
        trainer.name = name
        if trainer.name.casefold() in seen:  # they become folders
            raise ConfigError(f"trainers.{index}.name", f"{trainer.name!r} is used twice. Give each a different name.")
        seen.add(trainer.name.casefold())
        trainer.seed = config.seed + index if trainer.seed is None else trainer.seed


def resolve_adapters(config: RunConfig) -> None:
    known = [DEFAULT_ADAPTER, *config.adapters] if config.lora else []
    for trainer in config.trainers:
        if trainer.attn_config.adapters is None and config.lora:
            trainer.attn_config = dataclasses.replace(trainer.attn_config, adapters=(DEFAULT_ADAPTER,))
        if trainer.validation_attn_config and trainer.validation_attn_config.adapters is None:
            adapters = trainer.attn_config.adapters
            trainer.validation_attn_config = dataclasses.replace(trainer.validation_attn_config, adapters=adapters)
    for index, trainer in enumerate(config.trainers):
        for key, attn_config in trainer.attn_configs().items():
            choices = known if key == "attn_config" else list(config.adapters_in_use())
            for name in attn_config.adapters or ():
                if name not in choices:
                    problem = f"there is no adapter {name!r}. {suggest(name, choices)}"
                    raise ConfigError(f"trainers.{index}.{key}.adapters", problem)
    if config.adapters_in_use() and not config.exported_adapters():
        raise ConfigError("adapters", "all are helpers, so the run would save no LoRA. Remove `helper` from one.")
    for name in config.adapters.keys() - config.adapters_in_use().keys():
        raise ConfigError(f"adapters.{name}", "no trainer would train it. List it in a trainer's attn_config.adapters.")


def check_schedule(config: RunConfig) -> None:
    trainers = config.trainers
    if any(t.training_step_interval == 1 and t.max_train_steps < 0 for t in trainers):
        return
    # Between two trainers' ends the turns repeat, so one round after the start and after each end shows any gap.
    ends = [0, *(t.max_train_steps * t.training_step_interval for t in trainers if t.max_train_steps > 0)]
    longest = max(trainer.training_step_interval for trainer in trainers)
    round_length = min(math.lcm(*(trainer.training_step_interval for trainer in trainers)), MOST_CHECKED_STEPS)
    rounds = (range(max(1, end - longest), min(end + round_length, config.max_train_steps) + 1) for end in sorted(ends))
    for step in itertools.chain.from_iterable(rounds):
        if not any(trainer.trains_at(step) for trainer in trainers):
            fix = "Give one a training_step_interval of 1 and enough max_train_steps, or end the run sooner."
            raise ConfigError("trainers", f"no trainer would run at step {step}. {fix}")
