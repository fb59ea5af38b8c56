"""Combine configs and `key=value` overrides into one set of values, in which each trainer's keys are flat."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from h3core.config.interpolation import IS_MISSING, Missing, Place, is_prompt, map_values, resolved_at, to_omegaconf
from h3core.config.layers import Layer, merged
from h3core.config.overrides import set_value, split_override
from h3core.config.schema import Typed, convert_at, parsed, to_plain, under
from h3core.errors import ConfigError, suggest

logger = logging.getLogger(__name__)

SECTIONS = ("data", "validation", "preservation", "guidance_loss", "given", "health", "late")
Sections = dict[str, dict[str, str]]  # for each section, the flat key that each of its keys stands for


def compose(layers: Sequence[Layer], overrides: Sequence[str], sections_of: Callable[[Any], Sections]) -> Draft:
    """Merge the layers in order, and apply the overrides. `sections_of` is given a `trainer_name`."""
    # A trainer's class says what its sections are, and the last override can still change it. So that comes first.
    outline = Draft(lambda index: {})
    outline.fill(layers, list(outline_of(overrides)))

    def sections_at(index: int) -> Sections:
        entry = outline.trainers[index] if index < len(outline.trainers) else None
        with under(f"trainers.{index}.trainer_name"):
            return sections_of(to_plain(entry.get("trainer_name")) if isinstance(entry, dict) else None)

    draft = Draft(sections_at)
    draft.fill(layers, overrides)
    return draft


class Draft:
    """A config's values before they are checked. It remembers which keys were given in a section."""

    def __init__(self, sections_at: Callable[[int], Sections]) -> None:
        self.sections_at = sections_at
        self.values: dict[str, Any] = {}
        self.spelling: dict[tuple[int, str], tuple[str, str]] = {}  # (trainer, flat key) -> (section, key)

    @property
    def trainers(self) -> list[Any]:
        trainers = self.values.get("trainers")
        return trainers if isinstance(trainers, list) else []

    def fill(self, layers: Sequence[Layer], overrides: Sequence[str]) -> None:
        for layer in layers:
            values = to_plain(layer.values)  # a copy
            if isinstance(values.get("trainers"), list) and values["trainers"]:  # an empty list removes them all
                values["trainers"] = self.merged_trainers(values["trainers"], layer.origin)
            self.values = merged(self.values, values)
        for override in overrides:
            parts, text = split_override(override)
            for path in self.targets_of(parts):
                set_value(self.values, path, text, ".".join(parts))
            if isinstance(parsed(self.values.get("trainers")), list):
                entries = map(parsed, parsed(self.values["trainers"]))
                self.values["trainers"] = [self.flattened(index, entry) for index, entry in enumerate(entries)]

    def merged_trainers(self, entries: list[Any], origin: str) -> list[Any]:
        """Merge each entry into the trainer of its name, or else of its position, unless that has another name."""
        earlier, trainers, changed = self.trainers, list(self.trainers), set()
        names = trainer_names(earlier)
        for position, entry in enumerate(entries):
            name = entry.get("name") if isinstance(entry, dict) else None
            if name in names:
                index = names.index(name)
            elif position < len(earlier) and not (name and text_of(earlier[position], "name")):
                index = position
                if name and "trainer_name" in entry:  # it may have been meant as a further trainer
                    fix = "To add a trainer instead, put an empty entry, `- {}`, before it."
                    logger.warning("In %s, the entry %r changes the trainer %r. %s", origin, name, names[index], fix)
            elif name and earlier and "trainer_name" not in entry:
                fix = f"{suggest(str(name), names)} To add a trainer, give it a trainer_name."
                raise ConfigError(f"trainers.{position}.name", f"{origin} changes {name!r}, an unknown trainer. {fix}")
            else:
                index = len(trainers)
                trainers.append({})
            if index in changed:
                problem = f"has two entries for the trainer {names[index]!r}. Give each entry its own `name`."
                raise ConfigError("trainers", f"{origin} {problem}")
            changed.add(index)
            trainers[index] = self.merged_trainer(index, trainers[index], entry, origin)
        return trainers

    def merged_trainer(self, index: int, old: Any, entry: Any, origin: str) -> Any:
        if not (isinstance(old, dict) and isinstance(entry, dict)):
            return entry
        for key in entry:
            self.spelling.pop((index, key), None)
        for section, given in self.given_sections(index, entry).items():
            if given is None:  # it clears what came before, but not this entry's own flat keys
                old = self.flattened(index, old | {section: entry.pop(section)})
            for flat, key in (given or {}).items():
                if flat in entry:
                    problem = f"is also given as {flat} in {origin}. Remove one of the two."
                    raise ConfigError(f"trainers.{index}.{section}.{key}", problem)
        return merged(old, self.flattened(index, entry))

    def given_sections(self, index: int, entry: dict[str, Any]) -> dict[str, dict[str, str] | None]:
        """Find the sections in a trainer's entry. For each, map the flat keys to those given; None if it is null."""
        sections = self.sections_at(index) if entry.keys() & SECTIONS else {}
        found: dict[str, dict[str, str] | None] = {}
        for section in filter(entry.__contains__, sections):
            values = parsed(entry[section])
            if values is not None and not isinstance(values, dict):
                problem = f"is a section, and expects `key: value` lines below it, got {values!r:.80}."
                raise ConfigError(f"trainers.{index}.{section}", problem)
            found[section] = None if values is None else {self.flat_key(index, section, key): key for key in values}
        return found

    def flattened(self, index: int, entry: Any) -> Any:
        """Move the keys of an entry's sections to their flat names. A section that is null removes its flat keys."""
        for section, given in (self.given_sections(index, entry) if isinstance(entry, dict) else {}).items():
            values = parsed(entry.pop(section))
            if given is None:
                own = self.sections_at(index)[section].values()
                removed = [key for key in entry if key in own or str(key).startswith(f"{section}_")]
                entry = {key: value for key, value in entry.items() if key not in removed}
                if removed:
                    logger.info("trainers.%d.%s is null, which removes %s.", index, section, ", ".join(removed))
            else:
                entry |= {flat: values[key] for flat, key in given.items()}
                self.spelling |= {(index, flat): (section, key) for flat, key in given.items()}
        return entry

    def flat_key(self, index: int, section: str, key: Any) -> str:
        keys = self.sections_at(index)[section]
        if key not in keys:
            raise ConfigError(f"trainers.{index}.{section}.{key}", f"unknown key. {suggest(str(key), keys)}")
        return keys[key]

    def targets_of(self, parts: list[str]) -> Iterator[list[str]]:
        """Turn an override's key into the paths that it sets, with positions for trainers' names, and flat keys."""
        if parts[0] == "extends":
            raise ConfigError("extends", "works only in a file. On the command line, give --config once for each file.")
        if parts[0] != "trainers" or len(parts) == 1:
            yield parts
            return
        for index in self.trainers_called(parts[1]):
            rest = parts[2:]
            if len(rest) > 1 and rest[0] in SECTIONS and rest[0] in self.sections_at(index):
                flat = self.flat_key(index, rest[0], rest[1])
                self.spelling[index, flat], rest = (rest[0], rest[1]), [flat, *rest[2:]]
            elif len(rest) == 1:
                self.spelling.pop((index, rest[0]), None)
            yield ["trainers", str(index), *rest]

    def trainers_called(self, name: str) -> Sequence[int]:
        names = trainer_names(self.trainers)
        if name.isdecimal():
            return [int(name)]
        if name == "*" and names:
            return range(len(names))
        if name not in names:
            problem = f"is neither the name of a trainer nor a position in the list. {suggest(name, names)}"
            raise ConfigError(f"trainers.{name}", problem)
        return [names.index(name)]

    def interpolate(self, defaults: Callable[[], dict[str, Any]]) -> None:
        """Resolve `${...}` if the values say `interpolate: true`, and warn of it if they do not say."""
        wanted = convert_at("interpolate", bool | None, self.values.pop("interpolate", None))
        view = None
        if wanted:
            values = merged(defaults(), to_plain(map_values(self.values, as_interpolated)))
            view = to_omegaconf(values | self.trainers_by_every_name(values["trainers"] if self.trainers else []))

        def resolve(value: Any, place: Place) -> Any:
            if isinstance(value, Missing):
                key = ".".join(map(str, self.as_written(place)))
                raise ConfigError(key, IS_MISSING)
            if is_prompt(place):
                return value
            text = as_interpolated(value)
            if isinstance(value, Typed) and isinstance(text, dict | list):
                return Typed(value.text, map_values(text, resolve, place))
            if not isinstance(text, str) or "${" not in text:
                return value
            place = self.as_written(place)
            if wanted is None:
                key = ".".join(map(str, place))
                logger.warning("%s contains ${, which is kept as text. To resolve it, set `interpolate: true`.", key)
            return resolved_at(view, place) if wanted else value

        self.values = map_values(self.values, resolve)

    def trainers_by_every_name(self, entries: list[Any]) -> dict[str, Any]:
        """Lay the trainers out so that `${...}` finds them by position or name, and their keys flat or in a section."""
        trainers: dict[str, Any] = {name: f"${{trainers.{i}}}" for i, name in enumerate(trainer_names(self.trainers))}
        for index, entry in enumerate(entries):
            trainers[str(index)] = entry
            for section, keys in self.sections_at(index).items() if isinstance(entry, dict) else ():
                entry[section] = {key: f"${{trainers.{index}.{flat}}}" for key, flat in keys.items() if flat in entry}
        for (index, flat), (section, key) in self.spelling.items():  # a relative key starts from where it was written
            entry = trainers.get(str(index))
            if isinstance(entry, dict) and flat in entry:
                entry[section][key], entry[flat] = entry[flat], f"${{trainers.{index}.{section}.{key}}}"
        return {"trainers": trainers} if self.trainers else {}

    def as_written(self, place: Place) -> Place:
        if place[0] != "trainers" or len(place) < 2 or not self.trainers:
            return place
        return ("trainers", str(place[1]), *self.spelling.get(place[1:3], place[2:3]), *place[3:])

    @contextmanager
    def naming_keys_as_written(self) -> Iterator[None]:
        """Let a ConfigError name a key in its section, if it was given there."""
        try:
            yield
        except ConfigError as error:
            place = tuple(int(part) if part.isdecimal() else part for part in error.key.split("."))
            if place[1:3] not in self.spelling:
                raise
            raise ConfigError(".".join(map(str, self.as_written(place))), error.problem) from error.__cause__


def as_interpolated(value: Any, place: Place = ()) -> Any:
    """Take an override as it was typed if it is a prompt or has a `${`, though YAML may see a mapping or a comment."""
    if not isinstance(value, Typed):
        return value
    is_text = (is_prompt(place) or "${" in value.text) and not value.text.startswith(("'", '"', "[", "{"))
    return value.text if is_text else value.parsed


def trainer_names(entries: Sequence[Any]) -> list[str]:
    """Name each trainer. Without a `name` it goes by its class, with its position if others have that class too."""
    usual = [re.split("[.:]", text_of(entry, "trainer_name"))[-1] for entry in entries]
    counts = Counter(usual)
    return [
        text_of(entry, "name") or (name if counts[name] == 1 else f"{name}_{index}")
        for index, (entry, name) in enumerate(zip(entries, usual, strict=True))
    ]


def text_of(entry: Any, key: str) -> str:
    value = entry.get(key) if isinstance(entry, dict) else None
    if isinstance(value, Typed) and isinstance(value.parsed, int | float):  # name=007
        return value.text
    return "" if parsed(value) is None else str(parsed(value))


def outline_of(overrides: Sequence[str]) -> Iterator[str]:
    """Keep only the overrides that can add a trainer, or change a trainer's name or class."""
    for override in overrides:
        parts, _ = split_override(override)
        if parts[0] == "trainers":
            yield override if len(parts) <= 3 else f"trainers.{parts[1]}={{}}"
