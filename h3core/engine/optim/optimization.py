"""The optimizer step, on float32 copies of whatever is trained in bf16."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from h3core.config.schema import under
from h3core.custom_modules.lora.adapters import select
from h3core.custom_modules.parallel.processes import Processes, average_gradients
from h3core.custom_modules.parallel.sharding import local
from h3core.errors import ConfigError
from h3core.trainers.frozen_base import swapped
from h3core.trainers.optimizer_config import OptimizerConfig


class Optimization:
    """`masters` are what the optimizer, checkpoints and exports see: float32, and this process's rows if sharded.

    bf16 has 8 bits, so it would lose any update under 0.4% of a weight. Gradients move to the masters as they
    arrive, and so accumulate in float32 too.
    """

    def __init__(
        self,
        weights: Mapping[str, torch.nn.Parameter],
        config: OptimizerConfig,
        max_train_steps: int,
        lr_scale: int = 1,
        ema_decay: float | None = None,
    ) -> None:
        self.weights, self.config, self.ema_decay = dict(weights), config, ema_decay
        self.masters = {name: master_of(weight) for name, weight in weights.items()}
        self.sharded = {name for name, weight in weights.items() if isinstance(weight, DTensor)}
        self.averages = {name: master.detach().clone() for name, master in self.masters.items() if ema_decay}
        self.groups = group_names(config, list(weights))
        self.rates = [rate * (lr_scale if config.scale_lr else 1) for rate, _, _ in self.groups]
        self.optimizer = config.create(
            [
                {"params": [self.masters[name] for name in names], "lr": rate, **options}
                for rate, (_, options, names) in zip(self.rates, self.groups, strict=True)
            ]
        )
        self.schedule = config.schedule(max_train_steps)

    def reduce(self, processes: Processes) -> torch.Tensor:
        """Average the gradients over the processes, and clip them. Returns their global norm before clipping."""
        whole = [master for name, master in self.masters.items() if name not in self.sharded]
        average_gradients(whole)  # FSDP has seen to the others
        norm = norm_of(whole)
        if self.sharded:
            parts = [master for name, master in self.masters.items() if name in self.sharded]
            squares = processes.over_shards(norm_of(parts).to(parts[0].device).square())
            norm = (squares + norm.to(squares.device).square()).sqrt()
        if self.config.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.masters.values(), self.config.max_grad_norm, norm)
        return norm

    def rate_at(self, step: int) -> float:
        """The first group's learning rate."""
        return self.rates[0] * self.schedule(step)

    @torch.no_grad()
    def step(self, step: int) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * self.schedule(step)
        self.optimizer.step()
        self.publish()
        for name, average in self.averages.items():  # it starts short, so that the untrained weights soon fade
            average.lerp_(self.masters[name], 1 - min(self.ema_decay or 0, step / (step + 9)))

    def drop_gradients(self) -> None:
        """Back to None: AdamW would move a weight on zeros."""
        self.optimizer.zero_grad(set_to_none=True)

    @torch.no_grad()
    def publish(self) -> None:
        """Copy the masters into the model."""
        for name, weight in self.weights.items():
            if self.masters[name] is not weight:
                local(weight).copy_(self.masters[name])

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the scope the masters and the model hold the EMA, if there is one."""
        try:
            with swapped([(self.masters[name].detach(), average) for name, average in self.averages.items()]):
                self.publish()
                yield
        finally:
            self.publish()


def norm_of(masters: list[torch.nn.Parameter]) -> torch.Tensor:
    return torch.nn.utils.get_total_norm([master.grad for master in masters if master.grad is not None])


def master_of(weight: torch.nn.Parameter) -> torch.nn.Parameter:
    if weight.dtype.itemsize >= 4 and not isinstance(weight, DTensor):
        return weight
    master = torch.nn.Parameter(local(weight).to(torch.float32, copy=True))
    weight.register_post_accumulate_grad_hook(functools.partial(move_gradient, master))
    return master


def move_gradient(master: torch.Tensor, weight: torch.Tensor) -> None:
    if weight.grad is not None:
        grad, weight.grad = local(weight.grad), None
        master.grad = grad.to(torch.float32, copy=True) if master.grad is None else master.grad.add_(grad)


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
