"""Which adapters are active and how strongly: set for a scope, and brought back for a recomputation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer

from h3core import stock
from h3core.errors import ConfigError, suggest

FROZEN_PREFIX = "frozen:"  # of the names of a run's `frozen_adapters`

Strength = float | Mapping[str, float]


def adapter_layers(module: torch.nn.Module) -> list[Any]:
    return [layer for layer in dict.fromkeys(stock.parts_of(module)) if isinstance(layer, BaseTunerLayer)]


class LayerState(NamedTuple):
    active: tuple[str, ...]
    scaling: dict[str, float]

    @classmethod
    def of(cls, layer: Any) -> LayerState:
        return cls(stock.active_adapters(layer), dict(layer.scaling) if isinstance(layer, LoraLayer) else {})


class AdapterState:
    """The active adapters and their strengths in some layers, as they are now."""

    def __init__(self, layers: Iterable[Any]) -> None:
        self.states = {layer: LayerState.of(layer) for layer in layers}

    def apply(self) -> None:
        for layer, state in self.states.items():
            if stock.active_adapters(layer) != state.active:
                stock.set_active_adapters(layer, state.active)
            if state.scaling:
                layer.scaling.update(state.scaling)

    @contextmanager
    def applied(self) -> Iterator[None]:
        present = AdapterState(self.states)
        self.apply()
        try:
            yield
        finally:
            present.apply()


def set_strength(layers: list[Any], strength: Strength) -> None:
    """Scale active adapters, where 1 is an adapter as trained. A single number skips a run's frozen adapters."""
    active = list(dict.fromkeys(name for layer in layers for name in stock.active_adapters(layer)))
    if not isinstance(strength, Mapping):
        strength = {name: strength for name in active if not name.startswith(FROZEN_PREFIX)}
        if not strength:
            raise ConfigError("strength", "no adapter is active, so it would change nothing.")
    for name, value in strength.items():
        if name not in active:
            raise ConfigError("strength", f"the adapter {name!r} is not active. {suggest(name, active)}")
        if not math.isfinite(value):
            raise ConfigError("strength", f"must be finite, got {value} for {name!r}.")
        scalable = [layer for layer in layers if isinstance(layer, LoraLayer) and name in layer.scaling]
        if not scalable:
            raise ConfigError("strength", f"the adapter {name!r} is not a LoRA, so it has no strength.")
        for layer in scalable:
            layer.set_scale(name, float(value))
