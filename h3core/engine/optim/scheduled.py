"""One optimizer with its schedule and its clipping."""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch

from h3core.custom_modules.parallel.processes import Processes
from h3core.engine.config import RunConfig
from h3core.engine.optim.host_state import step_with_state_on_host
from h3core.engine.optim.ownership import Assignment
from h3core.trainers.optimizer_config import is_schedule_free, set_mode


class ScheduledOptimizer:
    """The run's optimizer, or a trainer's own. A trainer's schedule counts only the steps that it takes part in."""

    def __init__(
        self,
        assignment: Assignment,
        masters: Mapping[str, torch.nn.Parameter],
        run: RunConfig,
        processes: Processes,
        state_on_host: bool,
    ) -> None:
        self.trainer, self.config = assignment.trainer, assignment.config
        self.state_on_host = state_on_host and self.config.steps_weights_apart
        self.masters = {name: masters[name] for name in assignment.names}
        scale = 1
        if self.config.scale_lr:
            batch_size = max(trainer.train_batch_size for trainer in ([self.trainer] if self.trainer else run.trainers))
            scale = processes.data_size * run.gradient_accumulation_steps * batch_size
        self.rates = [group.learning_rate * scale for group in assignment.groups]
        self.optimizer = self.config.create(
            [
                {"params": [masters[name] for name in group.names], "lr": rate, **group.options}
                for rate, group in zip(self.rates, assignment.groups, strict=True)
            ]
        )
        set_mode(self.optimizer, training=True)
        self.schedule = self.config.schedule(self.own_step(run.max_train_steps))

    @property
    def owner(self) -> str | None:
        """The name of the trainer that owns this optimizer, or None for the run's."""
        return self.trainer.name if self.trainer else None

    def own_step(self, step: int) -> int:
        return max(1, self.trainer.steps_taken_by(step)) if self.trainer else step

    def rate_at(self, step: int) -> float:
        """The first group's learning rate."""
        return self.rates[0] * self.schedule(self.own_step(step))

    def clip(self, sharded: Container[str], processes: Processes) -> torch.Tensor:
        """Clip the gradients by their norm over all processes, and return that norm as it was."""
        norm = norm_of([master for name, master in self.masters.items() if name not in sharded])
        parts = [master for name, master in self.masters.items() if name in sharded]
        if parts:
            squares = processes.over_shards(norm_of(parts).to(parts[0].device).square())
            norm = (squares + norm.to(squares.device).square()).sqrt()
        if self.config.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.masters.values(), self.config.max_grad_norm, norm)
        return norm

    def has_gradients(self) -> bool:
        return any(master.grad is not None for master in self.masters.values())

    def step(self, step: int) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * self.schedule(self.own_step(step))
        if self.state_on_host:
            step_with_state_on_host(self.optimizer)
        else:
            self.optimizer.step()

    @torch.no_grad()
    def evaluation_weights(self) -> dict[str, torch.Tensor]:
        """A schedule-free optimizer's averaged weights; none for any other."""
        if not is_schedule_free(self.optimizer):
            return {}
        trained = {name: master.clone() for name, master in self.masters.items()}
        set_mode(self.optimizer, training=False)
        averaged = {name: master.clone() for name, master in self.masters.items()}
        set_mode(self.optimizer, training=True)
        for name, master in self.masters.items():  # its own way back rounds, so a validation would change the run
            master.copy_(trained[name])
        return averaged


def norm_of(masters: list[torch.nn.Parameter]) -> torch.Tensor:
    return torch.nn.utils.get_total_norm([master.grad for master in masters if master.grad is not None])
