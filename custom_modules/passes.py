"""What a processor can know of the forward pass that it runs in, and how a recomputation finds that pass again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from h3core.sampling import SamplingStep

PassKind = Literal["gradient", "no_gradient", "recomputation", "sampling"]
Reports = dict[str, list[torch.Tensor]]


@dataclass(frozen=True)
class ForwardPass:
    """One call of the transformer, as a processor's `current_pass` describes it.

    Attributes:
        kind: `gradient`, `no_gradient`, `sampling` within a `Sampler`, or `recomputation` when the backward pass
            repeats part of a pass with gradient. A recomputation must compute exactly what that pass did.
        video_time: the target video's time, from 0 for noise to 1 for clean. A float32 scalar on the device. If its
            rows have different times, it is that of the noisiest.
        audio_time: the same for the target's sound.
        step: the sampler's step, or None outside sampling.
        inputs: what the transformer's `carrying` gave this pass, by name.
    """

    kind: PassKind
    video_time: torch.Tensor
    audio_time: torch.Tensor
    step: SamplingStep | None = None
    inputs: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def noise_level(self) -> torch.Tensor:
        """The target video's sigma, from 1 for noise to 0 for clean."""
        return 1 - self.video_time


class Report(NamedTuple):
    name: str
    tensor: torch.Tensor


class Visit:
    """One block's part in one forward pass. Whatever repeats it in the backward pass does so within `again`.

    `restore` opens a scope in which the block has the weights and adapters that it had the first time.
    """

    def __init__(
        self,
        block: torch.nn.Module,
        forward_pass: ForwardPass,
        collectors: Sequence[Reports],
        restore: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.block, self.forward_pass, self.collectors, self.restore = block, forward_pass, collectors, restore
        self.is_repeat = False
        self.was_asked_for = False  # by a processor
        self._held_back: list[Report] | None = None

    @contextmanager
    def first(self) -> Iterator[None]:
        """The scope of the forward pass itself."""
        try:
            with self._as_current():
                yield
        finally:
            self.is_repeat, self.forward_pass = True, replace(self.forward_pass, kind="recomputation")
            self.collectors = ()  # the graph holds this visit, and reports hold the graph

    @contextmanager
    def again(self) -> Iterator[None]:
        """The scope of code that may be a recomputation. Within `first` it does nothing."""
        if CURRENT_VISIT.get() is self:
            yield
            return
        with self.restore(), self._as_current():
            yield

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        token = CURRENT_VISIT.set(self)
        try:
            yield
        finally:
            CURRENT_VISIT.reset(token)

    def report(self, name: str, tensor: torch.Tensor) -> None:
        if self._held_back is not None:
            self._held_back.append(Report(name, tensor))
            return
        for collector in self.collectors:
            collector.setdefault(name, []).append(tensor)

    @contextmanager
    def holding_back_reports(self) -> Iterator[list[Report]]:
        """Reports made in this scope go to the list instead of the collectors."""
        self._held_back = []
        try:
            yield self._held_back
        finally:
            self._held_back = None


CURRENT_VISIT: ContextVar[Visit | None] = ContextVar("visit", default=None)
