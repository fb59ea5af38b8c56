"""Resolve `${...}` with OmegaConf, everywhere but in prompts and captions."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from h3core.errors import ConfigError

Place = tuple[Any, ...]  # the keys and positions that lead to a value
MAX_DEPTH = 32
IS_MISSING = "is ???, which marks a missing value. Give it a value."


class Missing(str):
    """OmegaConf's `???`, which a later config or an override must replace."""


def is_prompt(place: Place) -> bool:
    """Whether a text is a prompt or a caption: its key's name ends in one of those words, or its list's name does."""
    keys = [part for part in place if isinstance(part, str)]
    if not keys:
        return False
    return keys[-1].endswith(("prompt", "caption") if place[-1] == keys[-1] else ("prompts", "captions"))


def map_values(value: Any, change: Callable[[Any, Place], Any], place: Place = ()) -> Any:
    """Pass each value that is neither a dict nor a list through `change`, with its place."""
    if isinstance(value, dict):
        return {key: map_values(item, change, (*place, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_values(item, change, (*place, index)) for index, item in enumerate(value)]
    return change(value, place)


def to_omegaconf(values: dict[str, Any]) -> DictConfig:
    """Make a DictConfig in which prompts and captions are escaped, so that they stay text."""

    def escape(value: Any, place: Place) -> Any:
        if isinstance(value, str) and is_prompt(place):
            return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
        return value

    try:
        return OmegaConf.create(map_values(values, escape), flags={"allow_objects": True})
    except OmegaConfBaseException as error:
        key = str(error.full_key or "").replace("[", ".").replace("]", "")
        problem = f"is not a valid interpolation: {first_line(error)}. For a plain ${{, write \\${{."
        raise ConfigError(key, problem) from None


def from_omegaconf(config: DictConfig | ListConfig, place: Place = (), *, resolve: bool = True) -> Any:
    """Turn an OmegaConf container into dicts and lists. `place` says where in a config it stands."""

    def read(value: Any, within: Place) -> Any:
        if not isinstance(value, str):
            return value
        if is_prompt((*place, *within)):
            return re.sub(r"(\\*)\1\\\$\{", r"\1${", value)
        if value == "???":
            return Missing(value)
        return resolved_at(config, within, place) if resolve else value

    return map_values(OmegaConf.to_container(config, resolve=False), read)


def resolved_at(config: Any, within: Place, place: Place = ()) -> Any:
    """Resolve the value that `within` leads to, in a container that itself stands at `place`."""
    place = (*place, *within)
    if len(place) > MAX_DEPTH:
        raise ConfigError(".".join(map(str, place[:2])), "cannot be resolved: it refers to itself, through other keys.")
    try:
        for part in within:
            config = config[part]
    except MissingMandatoryValue:
        raise ConfigError(".".join(map(str, place)), IS_MISSING) from None
    except OmegaConfBaseException as error:
        raise ConfigError(".".join(map(str, place)), f"cannot be resolved: {first_line(error)}") from None
    return from_omegaconf(config, place) if isinstance(config, DictConfig | ListConfig) else config


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
