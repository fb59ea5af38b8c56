"""How a trainer's config turns components on: by listing them under `objectives`, or by keys of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from h3core.config.schema import is_subclass, to_plain, typed_options
from h3core.data.config import DataConfig
from h3core.errors import ConfigError
from h3core.trainers.components.base import Component, Objective, only_components


@dataclass(frozen=True)
class ObjectiveSpec:
    """One entry of a trainer's `objectives`: a name or an import path, with the options of its class."""

    type: str
    options: dict[str, Any]
    target: Any  # the class or function

    def create(self) -> Objective:
        is_class = isinstance(self.target, type)
        made: Objective = self.target(**typed_options(self.target, self.options)) if is_class else self.target
        return made

    def as_component(self) -> list[Component]:
        """Build it only if it is a `Component`. Anything else declares nothing that a config could be checked by."""
        return only_components([self.create()]) if is_subclass(self.target, Component) else []

    def to_plain(self) -> dict[str, Any]:
        return {"type": self.type, **to_plain(self.options)}


@dataclass(kw_only=True)
class ComponentKeys(DataConfig):
    """The base of each group of keys that belongs to a component."""

    def components_from_keys(self) -> list[Component]:
        """Build the components that every trainer with these keys gets. Each group of keys adds its own."""
        return []

    def configured_components(self) -> list[Component]:
        """Build those and the listed ones, to read their declarations where there is no trainer."""
        return [*self.components_from_keys(), *(part for spec in self._listed() for part in spec.as_component())]

    def is_replaced(self, cls: Callable[..., Component], harmless: Mapping[str, tuple[Any, ...]]) -> bool:
        """Whether a listed component takes the place of `cls`. The keys of `cls` may then have only harmless values."""
        for spec in self._listed():
            if spec.target is cls or cls in getattr(spec.target, "replaces", ()):
                for key in (key for key, values in harmless.items() if getattr(self, key) not in values):
                    raise ConfigError(key, f"has no effect beside {spec.type} in `objectives`. Remove one of them.")
                return True
        return False

    def _listed(self) -> list[ObjectiveSpec]:
        specs: list[ObjectiveSpec] = vars(self)["objectives"]  # a key of TrainerConfig
        return specs
