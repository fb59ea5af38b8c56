"""The optimizer step, on float32 copies of whatever is trained in bf16."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed.tensor import DTensor

from h3core.custom_modules.parallel.collectives import average_gradients
from h3core.custom_modules.parallel.sharding import local
from h3core.engine.optim.scheduled import ScheduledOptimizer
from h3core.engine.stages.blueprint import Blueprint
from h3core.trainers.frozen_base import swapped


class Optimization:
    """A run's trained weights, their optimizers and their EMA.

    `masters` are what the optimizers, checkpoints and exports see: float32, and this process's rows if sharded.
    bf16 has 8 bits, so it would lose any update under 0.4% of a weight. Gradients move to the masters as they
    arrive, and so accumulate in float32 too.
    """

    def __init__(self, blueprint: Blueprint, state_on_host: bool = False) -> None:
        run, processes = blueprint.config, blueprint.processes
        weights = blueprint.trained_weights(blueprint.transformer)
        self.weights, self.ema_decay, self.processes = weights, run.ema_decay, processes
        self.masters = {name: master_of(weight) for name, weight in weights.items()}
        self.sharded = {name for name, weight in weights.items() if isinstance(weight, DTensor)}
        self.averages = {name: master.detach().clone() for name, master in self.masters.items() if run.ema_decay}
        self.optimizers = [
            ScheduledOptimizer(assignment, self.masters, run, processes, state_on_host)
            for assignment in blueprint.assignments(blueprint.transformer)
        ]

    def reduce(self) -> dict[ScheduledOptimizer, torch.Tensor]:
        """Average the gradients over the processes, and clip them. Returns the norms from before the clipping.

        An optimizer whose weights got no gradient is left out, and sits this step out.
        """
        # FSDP has seen to the sharded ones.
        average_gradients([master for name, master in self.masters.items() if name not in self.sharded])
        return {
            optimizer: optimizer.clip(self.sharded, self.processes)
            for optimizer in self.optimizers
            if optimizer.has_gradients()
        }

    @torch.no_grad()
    def step(self, step: int, position: int | None = None) -> None:
        """Update the weights that have gradients, and the EMA. The schedules are read at `position`, if given."""
        for optimizer in self.optimizers:
            if optimizer.has_gradients():
                optimizer.step(position or step)
        self.publish()
        for name, average in self.averages.items():  # it starts short, so that the untrained weights soon fade
            average.lerp_(self.masters[name], 1 - min(self.ema_decay or 0, step / (step + 9)))

    def drop_gradients(self) -> None:
        """Set the gradients back to None: AdamW would move a weight on zeros."""
        for master in self.masters.values():
            master.grad = None

    @torch.no_grad()
    def publish(self) -> None:
        """Copy the masters into the model."""
        for name, weight in self.weights.items():
            if self.masters[name] is not weight:
                local(weight).copy_(self.masters[name])

    def evaluation_weights(self) -> dict[str, torch.Tensor]:
        """Return the weights to validate and export in place of the masters: the EMA, or a schedule-free average."""
        if self.averages:
            return self.averages
        return {
            name: weight for optimizer in self.optimizers for name, weight in optimizer.evaluation_weights().items()
        }

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A scope in which the masters and the model contain the evaluation weights."""
        pairs = [(self.masters[name].detach(), weight) for name, weight in self.evaluation_weights().items()]
        try:
            with swapped(pairs):
                self.publish()
                yield
        finally:
            self.publish()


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
