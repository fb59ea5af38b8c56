"""The `optimizer:` section, and the optimizers and schedules it names."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from diffusers.optimization import get_scheduler

from h3core.config.schema import REQUIRED, find_class, setting, under
from h3core.errors import ConfigError, suggest

Schedule = Literal[
    "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial", "piecewise_constant"
]


@dataclass(kw_only=True)
class ParamGroup:
    pattern: str = setting(
        REQUIRED, "The trained parameters in this group, such as `lora_B`, `attn` or an adapter's name."
    )
    learning_rate: float = setting(REQUIRED, "The group's learning rate.", least=0)
    weight_decay: float | None = setting(None, "The group's weight decay. Default: the optimizer's.", least=0)


@dataclass(kw_only=True)
class OptimizerConfig:
    name: str = setting("adamw", "The optimizer: adamw, adamw_8bit, adafactor, or package.module:Class.")
    learning_rate: float = setting(1e-4, "The learning rate after warm-up.", above=0)
    scale_lr: bool = setting(False, "Multiply learning rates by processes x accumulation x the largest batch size.")
    weight_decay: float = setting(1e-4, "The decoupled weight decay.", least=0)
    adam_beta1: float = setting(0.9, "The first beta of adamw and adamw_8bit.", least=0, most=0.999999)
    adam_beta2: float = setting(0.999, "The second beta of adamw and adamw_8bit.", least=0, most=0.999999)
    adam_epsilon: float = setting(1e-8, "The epsilon of adamw and adamw_8bit.", above=0)
    options: dict[str, Any] = setting(dict, "More keyword arguments for the optimizer's class.")
    param_groups: list[ParamGroup] = setting(list, "Other learning rates for some parameters; the first match wins.")
    max_grad_norm: float = setting(1.0, "Clip the global gradient norm to this. 0 turns clipping off.", least=0)
    lr_scheduler: Schedule = setting("constant", "The learning rate's schedule, one of diffusers'.")
    lr_warmup_steps: int = setting(0, "The number of steps of linear warm-up.", least=0)
    lr_num_cycles: int = setting(1, "The number of cycles of cosine_with_restarts.", least=1)
    lr_power: float = setting(1.0, "The power of the polynomial schedule.", above=0)
    lr_step_rules: str | None = setting(
        None, "piecewise_constant's factors: '1:100,0.1' is 1 until step 100, then 0.1."
    )

    @property
    def steps_weights_apart(self) -> bool:
        """Whether each weight's update is known to depend on no other's, so that its state can wait on the host."""
        return self.name == "adamw"

    def optimizer_class(self) -> type[torch.optim.Optimizer]:
        known: dict[str, Any] = {"adamw": torch.optim.AdamW, "adafactor": torch.optim.Adafactor, "adamw_8bit": None}
        if self.name == "adamw_8bit":
            try:
                import bitsandbytes
            except ImportError:
                raise ConfigError("name", "adamw_8bit needs bitsandbytes. Run: pip install bitsandbytes") from None
            known["adamw_8bit"] = bitsandbytes.optim.AdamW8bit
        with under("name"):
            return find_class(self.name, known, torch.optim.Optimizer)

    def create(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        cls = self.optimizer_class()
        accepted = inspect.signature(cls).parameters
        arguments: dict[str, Any] = {"lr": self.learning_rate}
        if "weight_decay" in accepted:
            arguments["weight_decay"] = self.weight_decay
        if self.name in ("adamw", "adamw_8bit"):
            arguments |= {"betas": (self.adam_beta1, self.adam_beta2), "eps": self.adam_epsilon}
        if self.name == "adamw":
            arguments["fused"] = True  # the other forms keep a temporary of the parameters' size
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            for key in self.options.keys() - accepted.keys():
                raise ConfigError(f"options.{key}", f"unknown key for {cls.__name__}. {suggest(key, accepted)}")
        try:
            return cls(groups, **arguments | self.options)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError("options", f"{cls.__name__} refused them: {error}") from None

    def schedule(self, max_train_steps: int) -> Callable[[int], float]:
        """The learning rate's factor at a step, counted from 1. It has no state, so a resumed run needs none."""
        name = "constant_with_warmup" if self.lr_scheduler == "constant" and self.lr_warmup_steps else self.lr_scheduler
        if (name == "piecewise_constant") != (self.lr_step_rules is not None):
            raise ConfigError("lr_step_rules", "belongs with lr_scheduler: piecewise_constant. Set both or neither.")
        if name == "piecewise_constant" and self.lr_warmup_steps:
            raise ConfigError("lr_warmup_steps", "piecewise_constant has no warm-up. Write it into lr_step_rules.")
        try:
            scheduler = get_scheduler(
                name,
                torch.optim.SGD([torch.zeros(1)], lr=self.learning_rate),
                step_rules=self.lr_step_rules,
                num_warmup_steps=self.lr_warmup_steps,
                num_training_steps=max_train_steps,
                num_cycles=self.lr_num_cycles,
                power=self.lr_power,
            )
        except (ValueError, ZeroDivisionError) as error:
            raise ConfigError("lr_scheduler", f"{name} cannot be built from these settings: {error}") from None
        return lambda step: float(scheduler.lr_lambdas[0](step - 1))

    def check(self, max_train_steps: int) -> None:
        self.create([{"params": [torch.zeros(2, 2, requires_grad=True)]}])
        self.schedule(max_train_steps)


def set_mode(optimizer: torch.optim.Optimizer, training: bool) -> None:
    """Switch a schedule-free optimizer's weights between those it trains at and those to evaluate."""
    if is_schedule_free(optimizer):
        getattr(optimizer, "train" if training else "eval")()


def is_schedule_free(optimizer: torch.optim.Optimizer) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
