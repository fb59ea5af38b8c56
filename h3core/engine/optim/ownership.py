"""Decide which optimizer, and which of its parameter groups, each trained weight belongs to."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from h3core.config.schema import under
from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.lora.adapters import select
from h3core.engine.config import RunConfig
from h3core.errors import ConfigError
from h3core.trainers.optimizer_config import OptimizerConfig
from h3core.trainers.trainer_config import TrainerConfig


class WeightGroup(NamedTuple):
    learning_rate: float
    options: dict[str, Any]
    names: list[str]


@dataclass(frozen=True)
class Assignment:
    """One optimizer's weights."""

    trainer: TrainerConfig | None  # whose own optimizer it is; None for the run's
    config: OptimizerConfig
    groups: list[WeightGroup]

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]


def assign_weights(run: RunConfig, model: ConfigurableH3Transformer, names: Iterable[str]) -> list[Assignment]:
    """List the optimizers with their weights: first the run's, if any weight is left for it, then the trainers'."""
    left, assignments = list(names), []
    for index, trainer in enumerate(run.trainers):
        if trainer.optimizer is None:
            continue
        with under(f"trainers.{index}"):
            own = weights_of(trainer, run, model, left)
            assignments.append(Assignment(trainer, trainer.optimizer, group_weights(trainer.optimizer, own)))
        taken = set(own)
        left = [name for name in left if name not in taken]
    if left:
        return [Assignment(None, run.optimizer, group_weights(run.optimizer, left)), *assignments]
    if run.optimizer != OptimizerConfig():
        raise ConfigError("optimizer", "has no effect: the trainers' own optimizers train all weights. Remove it.")
    return assignments


def weights_of(trainer: TrainerConfig, run: RunConfig, model: ConfigurableH3Transformer, names: list[str]) -> list[str]:
    """The weights of a trainer's adapters and processors, and its own parameters."""
    own = [name for name in names if name.startswith(f"trainers.{trainer.name}.")]
    others = {other.name: parts_of(other, model) for other in run.trainers if other is not trainer}
    for marker, label in parts_of(trainer, model).items():
        weights = [name for name in names if marker in name]
        sharing = [name for name, parts in others.items() if marker in parts]
        if weights and sharing:
            fix = "Give each trainer a separate one, or remove this optimizer so that the run's trains it."
            raise ConfigError("optimizer", f"cannot own {label}, which trainer '{sharing[0]}' trains too. {fix}")
        own += weights
    if not own:
        raise ConfigError(
            "optimizer", "would have nothing to train: this trainer has no adapter or parameter of its own."
        )
    chosen = set(own)
    return [name for name in names if name in chosen]


def parts_of(trainer: TrainerConfig, model: ConfigurableH3Transformer) -> dict[str, str]:
    """Describe a trainer's adapters and processors. Each key is the text that marks the names of its weights."""
    parts = {
        f"{found.name}.": f"the processor {found.spec.type}"
        for found in model.installed_processors(trainer.attn_config)
    }
    for name in trainer.attn_config.adapters or ():
        parts |= {f".lora_{side}.{name}.": f"the adapter '{name}'" for side in "AB"}
    return parts


def group_weights(config: OptimizerConfig, names: list[str]) -> list[WeightGroup]:
    """Split an optimizer's weights by its `param_groups`. The default group, if any weight is left to it, is first."""
    left, groups = dict.fromkeys(names), []
    for index, group in enumerate(config.param_groups):
        with under(f"optimizer.param_groups.{index}"):
            try:
                chosen = select([group.pattern], left, main_blocks_first=False)
            except ConfigError as error:
                raise ConfigError(
                    "pattern", f"among the trained parameters that no earlier group has, {error.problem}"
                ) from None
        options = {} if group.weight_decay is None else {"weight_decay": group.weight_decay}
        groups.append(WeightGroup(group.learning_rate, options, chosen))
        for name in chosen:
            del left[name]
    if left:
        groups.insert(0, WeightGroup(config.learning_rate, {}, list(left)))
    return groups
