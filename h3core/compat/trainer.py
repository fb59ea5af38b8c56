"""Released members and base classes of `BasicTrainer` that h3core itself no longer uses."""

from __future__ import annotations

import importlib
from abc import ABC
from typing import Any

import torch

from h3core.compat.unstaged import FIX, LATE_CHANGE
from h3core.custom_modules.parallel.collectives import largest
from h3core.custom_modules.parallel.processes import Processes
from h3core.device import SizeWatcher


class TrainerState(torch.nn.Module, ABC):
    @property
    def held_prompts(self: Any) -> list[str]:
        needs = (component.needs for component in self.keyed_components)
        return [text for part in needs if part.swapped_share for text, _ in part.all_prompts() if text.strip()]

    @property
    def health(self: Any) -> Any:
        return self._runner.health


class ValidationHooks(TrainerState):
    pass


class FlowPasses(TrainerState):
    _warned_of_late_change = False

    def _must_repeat(self: Any, inputs_changed: bool) -> bool:
        """Say whether any process must apply its objectives again, since one without a stage changed the inputs."""
        if inputs_changed and not self._warned_of_late_change:
            self._warned_of_late_change = True
            self.logger.warning("In trainer '%s', %s, so all objectives run twice. %s", self.name, LATE_CHANGE, FIX)
        return bool(largest([inputs_changed])[0]) if self.processes.in_lockstep else inputs_changed


class ReleasedTrainer(FlowPasses, ValidationHooks):
    def _work_alone(self, accelerator: Any) -> Any:
        """Give a trainer that was built outside a run what a run would give it, and return its runner."""
        vars(self).setdefault("processes", Processes())
        vars(self).setdefault("batches_per_step", 1)
        vars(self).setdefault("size_watcher", SizeWatcher(accelerator.device))
        return importlib.import_module("h3core.engine.runner.runner").TrainerRunner(lambda _: self)  # it imports us
