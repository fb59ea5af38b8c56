"""The optimizer step, on float32 copies of whatever is trained in bf16."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from h3core.config.schema import under
from h3core.custom_modules.adapters import select
from h3core.errors import ConfigError
from h3core.trainers.optimizer_config import OptimizerConfig


class Optimization:
    """`masters` are what the optimizer, checkpoints and exports see. For float32 weights they are the weights.

    bf16 has 8 bits, so it would lose any update under 0.4% of a weight. Gradients move to the masters as they
    arrive, and so accumulate in float32 too.
    """

    def __init__(
        self, weights: Mapping[str, torch.nn.Parameter], config: OptimizerConfig, max_train_steps: int, lr_scale: int
    ) -> None:
        self.weights, self.config = dict(weights), config
        self.masters = {name: master_of(weight) for name, weight in weights.items()}
        self.groups = group_names(config, list(weights))
        self.rates = [rate * (lr_scale if config.scale_lr else 1) for rate, _, _ in self.groups]
        self.optimizer = config.create(
            [
                {"params": [self.masters[name] for name in names], "lr": rate, **options}
                for rate, (_, options, names) in zip(self.rates, self.groups, strict=True)
            ]
        )
        self.schedule = config.schedule(max_train_steps)

    def clip(self) -> torch.Tensor:
        """The global gradient norm before clipping."""
        masters = [master for master in self.masters.values() if master.grad is not None]
        norm = torch.nn.utils.get_total_norm([master.grad for master in masters if master.grad is not None])
        if self.config.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(masters, self.config.max_grad_norm, norm)
        return norm

    def step(self, step: int) -> float:
        """Returns the first group's learning rate. Gradients go back to None: AdamW would move a weight on zeros."""
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * self.schedule(step)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        self.publish()
        return self.rates[0] * self.schedule(step)

    @torch.no_grad()
    def publish(self) -> None:
        """Copy the masters into the model."""
        for name, weight in self.weights.items():
            if self.masters[name] is not weight:
                weight.copy_(self.masters[name])


def master_of(weight: torch.nn.Parameter) -> torch.nn.Parameter:
    if weight.dtype.itemsize >= 4:
        return weight
    master = torch.nn.Parameter(weight.detach().float())
    weight.register_post_accumulate_grad_hook(functools.partial(move_gradient, master))
    return master


def move_gradient(master: torch.Tensor, weight: torch.Tensor) -> None:
    if weight.grad is not None:
        master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
        weight.grad = None


def group_names(config: OptimizerConfig, names: list[str]) -> list[tuple[float, dict[str, Any], list[str]]]:
    """Each group's learning rate, further options and parameter names. The default group, if any is left, is first."""
    left, groups = dict.fromkeys(names), []
    for index, group in enumerate(config.param_groups):
        with under(f"optimizer.param_groups.{index}"):
            try:
                chosen = select([group.pattern], left, main_blocks_first=False)
            except ConfigError as error:
                raise ConfigError("pattern", f"among the trained parameters left, {error.problem}") from None
        options = {} if group.weight_decay is None else {"weight_decay": group.weight_decay}
        groups.append((group.learning_rate, options, chosen))
        for name in chosen:
            del left[name]
    return [(config.learning_rate, {}, list(left)), *groups] if left else groups
