"""Released members and base classes of `BasicTrainer` that h3core itself no longer uses."""

from __future__ import annotations

import importlib
from abc import ABC
from typing import Any

import torch


class TrainerState(torch.nn.Module, ABC):
    @property
    def held_prompts(self: Any) -> list[str]:
        needs = (component.needs for component in self.keyed_components)
        return [prompt for part in needs if part.swapped_share for prompt in part.prompts if prompt.strip()]

    @property
    def health(self: Any) -> Any:
        return self._runner.health


class ValidationHooks(TrainerState):
    pass


class FlowPasses(TrainerState):
    pass


class ReleasedTrainer(FlowPasses, ValidationHooks):
    def _work_alone(self, accelerator: Any) -> Any:
        """Give a trainer that was built outside a run what a run would give it, and return its runner."""
        from_module = importlib.import_module
        vars(self).setdefault("processes", from_module("h3core.custom_modules.parallel.processes").Processes())
        vars(self).setdefault("batches_per_step", 1)
        vars(self).setdefault("size_watcher", from_module("h3core.device").SizeWatcher(accelerator.device))
        return from_module("h3core.engine.runner.runner").TrainerRunner(lambda _: self)
