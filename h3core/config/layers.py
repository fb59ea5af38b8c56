"""Find the configs that a config `extends`, and merge one config's values over another's."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from h3core.errors import ConfigError, suggest

MOST_FILES = 100


class Layer(NamedTuple):
    """The values of one file or mapping, without its `extends`."""

    values: dict[str, Any]
    origin: str  # names it in messages


@dataclass
class Layers:
    """Collects configs in the order of merging. A file that several of them extend counts once, at its first place."""

    read: Callable[[Path], dict[str, Any]]
    recipes: Mapping[str, Path]
    found: list[Layer] = field(default_factory=list)
    files: set[str] = field(default_factory=set)

    def add_file(self, path: Path, extended_by: tuple[Path, ...] = ()) -> None:
        chain, real = (*extended_by, path), os.path.realpath(path)
        if real in map(os.path.realpath, extended_by):
            raise ConfigError("extends", f"these files form a cycle: {' extends '.join(map(str, chain))}. Remove one.")
        self.files.add(real)
        if len(self.files) > MOST_FILES:
            raise ConfigError("extends", f"leads to over {MOST_FILES} files, which is the limit. Combine some of them.")
        self.add_values(self.read(path), chain)

    def add_values(self, values: dict[str, Any], chain: tuple[Path, ...] = ()) -> None:
        """Add the configs that the values extend, then the values. `chain` ends with their file, if they have one."""
        origin, names = str(chain[-1]) if chain else "the config", values.pop("extends", None)
        for name in [] if names is None else names if isinstance(names, list) else [names]:
            if not (isinstance(name, str) and name.strip() and name.isprintable()):
                raise ConfigError("extends", f"expected a file or a recipe's name in {origin}, got {name!r:.80}.")
            path = (chain[-1].parent if chain else Path()) / os.path.expanduser(name)
            if not os.path.isfile(path) and name not in self.recipes:
                problem = f"{origin} names {name!r}, but there is no file {os.path.abspath(path)} and no such recipe."
                raise ConfigError("extends", f"{problem} {suggest(name, self.recipes)}")
            path = path if os.path.isfile(path) else self.recipes[name]
            if os.path.realpath(path) not in self.files - set(map(os.path.realpath, chain)):
                self.add_file(path, chain)
        self.found.append(Layer(values, origin))


def merged(old: Any, new: Any) -> Any:
    """Merge mappings key by key. Anything else is replaced, and so is a mapping whose `type` changes.

    `OmegaConf.merge` would drop a prompt `???`, and refuse one that has a stray `${`.
    """
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    if "type" in old and new.get("type", old["type"]) != old["type"]:
        return new
    return old | {key: merged(old.get(key), value) for key, value in new.items()}
