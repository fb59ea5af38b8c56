"""Turn a config's nested values into the dotted keys that an override takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any


def flatten(
    values: Mapping[Any, Any], skip: Callable[[str, str], bool] = lambda prefix, key: False, prefix: str = ""
) -> dict[str, Any]:
    """List each value under its key, such as `trainers.0.noise.shift`. Other lists than `trainers` stay whole."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if skip(prefix, str(key)):
            continue
        if key == "trainers" and isinstance(value, list):
            value = dict(enumerate(value))
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, skip, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
