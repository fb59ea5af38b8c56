"""Read a run's config values from its files, mappings and overrides."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig

from h3core.config.compose import SECTIONS, Draft, Sections, compose
from h3core.config.interpolation import Place, from_omegaconf, map_values
from h3core.config.layers import Layer, Layers
from h3core.config.recipe import recipe_files
from h3core.config.schema import convert, to_plain
from h3core.config.text import read_yaml
from h3core.data.cache.bundled import in_its_bundle
from h3core.data.config import DataConfig
from h3core.engine.output.marker import in_its_place


def read_sources(
    source: Any, overrides: Sequence[str], config_class: Callable[[str], type], moved: bool = True
) -> Draft:
    """Merge one source or a list of them, with all that they extend, and apply the overrides.

    `config_class` gives the config dataclass of a `trainer_name`. With `moved`, a run's own config follows its folder.
    """
    recipes = recipe_files()

    def sections_for(name: Any) -> Sections:
        return sections_of(config_class(name if isinstance(name, str) and "${" not in name else "audio_video"))

    def read(path: Path) -> dict[str, Any]:
        values = read_yaml(path)
        if path in recipes.values():  # its sections are ours, even if a later file names a class with a key `data`
            return compose([Layer(values, str(path))], (), sections_for).values
        values = in_its_bundle(values, path)
        return in_its_place(values, path) if moved else values

    layers = Layers(read, recipes)
    for one in source if isinstance(source, list | tuple | ListConfig) else [source]:
        if isinstance(one, str | os.PathLike):
            layers.add_file(Path(one))
        else:
            layers.add_values(convert(dict, to_plain(map_values(one, without_omegaconf))))
    return compose(layers.found, list(overrides), sections_for)


def without_omegaconf(value: Any, place: Place) -> Any:
    """Resolve a container, as Hydra's users expect. One with the key `interpolate` is read like a file instead."""
    if not isinstance(value, DictConfig | ListConfig):
        return value
    return from_omegaconf(value, place, resolve=isinstance(value, ListConfig) or "interpolate" not in value)


def sections_of(config_class: type) -> Sections:
    """Group a trainer's keys: `validation_seeds` is `seeds` in `validation`. A key of the same name hides a section."""
    keys = [field.name for field in dataclasses.fields(config_class)]
    sections = {
        name: {key.removeprefix(f"{name}_"): key for key in keys if key.startswith(f"{name}_")} for name in SECTIONS
    }
    sections["data"] |= {field.name: field.name for field in dataclasses.fields(DataConfig)}
    return {name: own for name, own in sections.items() if name not in keys}
