"""Build dataclasses from plain values, refusing unknown keys, wrong types and impossible values."""

from __future__ import annotations

import dataclasses
import enum
import importlib
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, Literal, TypeVar

from omegaconf import DictConfig, ListConfig

from h3core.config.interpolation import from_omegaconf
from h3core.errors import ConfigError, suggest

__all__ = ["REQUIRED", "setting", "under"]

T = TypeVar("T")
REQUIRED: Any = dataclasses.MISSING
TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclasses.dataclass(frozen=True)
class Typed:
    """A command-line value. Only its key's type says whether `1: a cat` is text or a mapping."""

    text: str
    parsed: Any


class Unset(float):
    """Marks a default, so that it differs from the same number given by a user, until `load_config` resolves it."""


class UnsetText(str):
    """Marks a default text, so that it differs from the same text given by a user. YAML stores it as null."""


def setting(
    default: Any,
    doc: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    parse: Callable[[Any], Any] | None = None,
) -> Any:
    """Make a config key: a dataclass field with its default, its description and its bounds.

    The field's annotation is checked: scalars, `Literal`, `Enum`, `Path`, containers and nested dataclasses. A callable
    default is a factory, and `REQUIRED` makes the key mandatory. `parse` reads the value instead of the annotation.
    """
    metadata = {"doc": doc, "least": least, "above": above, "most": most, "parse": parse}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@contextmanager
def under(key: str | int) -> Iterator[None]:
    """Put `key` in front of the path of any ConfigError."""
    try:
        yield
    except ConfigError as error:
        raise error.under(str(key)) from error.__cause__


def build(cls: type[T], values: Any) -> T:
    values = convert(dict, to_plain(values) if isinstance(values, cls) else values)
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
    hints = typing.get_type_hints(cls)
    arguments = {}
    for key, value in values.items():
        if key not in fields:
            raise ConfigError(str(key), f"unknown key. {suggest(str(key), fields)}")
        with under(key):
            parse = fields[key].metadata.get("parse")
            arguments[key] = parse(parsed(value)) if parse else convert(hints[key], value)
            check_bounds(arguments[key], fields[key].metadata)
    for name, field in fields.items():
        if name not in arguments and field.default is REQUIRED and field.default_factory is REQUIRED:
            raise ConfigError(name, f"is required. {field.metadata.get('doc', '')}".strip())
    return cls(**arguments)


def parsed(value: Any) -> Any:
    return value.parsed if isinstance(value, Typed) else value


def convert(hint: Any, value: Any) -> Any:
    """Check `value` against the type `hint`, and convert it to that type."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return convert_union(arguments, value)
    if isinstance(value, Typed):
        is_text = (hint is str or is_subclass(hint, PurePath)) and value.parsed is not None
        value = value.text if is_text and not value.text.startswith(("'", '"')) else value.parsed
    if origin is Literal:
        value = "no" if value is False and "no" in arguments else value  # YAML reads `no` as false
        if not any(value == choice and type(value) is type(choice) for choice in arguments):
            choices = [str(choice).lower() for choice in arguments]
            raise ConfigError("", f"{value!r} is not a choice. {suggest(str(value), choices)}")
        return value
    if is_subclass(origin, enum.Enum):
        return convert_enum(origin, value)
    if is_subclass(origin, PurePath):  # absolute, like every other path of a loaded config
        return origin(os.path.abspath(os.path.expanduser(convert_scalar(str, value))))
    if dataclasses.is_dataclass(origin):
        return build(hint, value)
    if origin in (set, frozenset):
        return origin(convert_items(arguments, to_plain(value), fixed=False))
    if origin in (list, tuple, Sequence):
        items = convert_items(arguments, value, fixed=origin is tuple and ... not in arguments)
        return tuple(items) if origin is tuple else items
    if origin in (dict, Mapping):
        if not isinstance(value, Mapping):
            raise ConfigError("", f"expected a mapping of keys to values, got {value!r}.")
        return {key: convert_at(key, arguments[1], item) if arguments else item for key, item in value.items()}
    return convert_scalar(hint, value) if hint in TYPE_NAMES else to_plain(value)


def is_subclass(hint: Any, base: type) -> bool:
    return isinstance(hint, type) and issubclass(hint, base)


def convert_enum(cls: type[enum.Enum], value: Any) -> enum.Enum:
    """Find the member that `value` is, or whose value or name it is."""
    for member in cls:
        if value is member or (to_plain(member) == value and type(to_plain(member)) is type(value)):
            return member
    if isinstance(value, str) and value in cls.__members__:
        return cls[value]
    choices = [member.value if isinstance(member.value, str) else member.name for member in cls]
    raise ConfigError("", f"{value!r} is not a choice. {suggest(str(value), choices)}")


def convert_at(key: str | int, hint: Any, value: Any) -> Any:
    with under(key):
        return convert(hint, value)


def convert_union(options: tuple[Any, ...], value: Any) -> Any:
    if parsed(value) is None and types.NoneType in options:
        return None
    *others, last = [option for option in options if option is not types.NoneType]
    for option in others:
        try:
            return convert(option, value)
        except ConfigError:
            continue
    return convert(last, value)


def convert_items(hints: tuple[Any, ...], value: Any, fixed: bool) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise ConfigError("", f"expected a list, got {value!r}. Put it in [brackets].")
    if fixed and hints and len(value) != len(hints):
        raise ConfigError("", f"expected {len(hints)} values, got {len(value)}.")
    return [convert_at(i, hints[i if fixed else 0] if hints else Any, item) for i, item in enumerate(value)]


def convert_scalar(hint: type, value: Any) -> Any:
    if isinstance(value, Unset):
        return value
    if hint is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):  # how Python stores bytes that are not text
        raise ConfigError("", f"{value!a:.80} is not valid UTF-8 text. Type it again, or rename the file.")
    if type(value) is int and abs(value) >= 2**128:
        raise ConfigError("", f"expected {TYPE_NAMES[hint]}, got a number of over 38 digits.")
    if hint in (int, float) and type(value) in (int, float) and math.isfinite(value) and hint(value) == value:
        return hint(value)
    if hint in (bool, str) and isinstance(value, hint):
        return value
    fix = " Put it in quotes." if hint is str and value is not None else ""
    raise ConfigError("", f"expected {TYPE_NAMES[hint]}, got {value!r}.{fix}")


def check_bounds(value: Any, bounds: Mapping[str, Any]) -> None:
    for number in value if isinstance(value, list | tuple) else [value]:
        if number is None:
            continue
        if bounds.get("least") is not None and number < bounds["least"]:
            raise ConfigError("", f"must be at least {bounds['least']}, got {number}.")
        if bounds.get("above") is not None and number <= bounds["above"]:
            raise ConfigError("", f"must be above {bounds['above']}, got {number}.")
        if bounds.get("most") is not None and number > bounds["most"]:
            raise ConfigError("", f"must be at most {bounds['most']}, got {number}.")


def to_plain(value: Any) -> Any:
    """Turn `value` into the dicts, lists and scalars that `build` would read back."""
    value = from_omegaconf(value) if isinstance(value, DictConfig | ListConfig) else parsed(value)
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str | int | float) else value.name
    if isinstance(value, set | frozenset):
        return sorted(map(to_plain, value), key=repr)
    if hasattr(value, "to_plain"):
        return value.to_plain()
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def find_object(name: str, registered: Mapping[str, Any]) -> Any:
    """Find the object that is registered under `name`, or import `package.module:Name`."""
    if name in registered:
        return registered[name]
    module_name, colon, attribute = name.partition(":")
    if not (colon and module_name and attribute) or module_name.startswith("."):
        raise ConfigError("", f"unknown name {name!r}. {suggest(name, registered)} Or give package.module:Class.")
    try:
        found: Any = importlib.import_module(module_name)
    except ImportError as error:
        raise ConfigError("", f"cannot import {module_name!r} ({error}). Install it, or set PYTHONPATH.") from None
    for part in attribute.split("."):
        if not hasattr(found, part):
            classes = [key for key, item in vars(found).items() if isinstance(item, type)]
            raise ConfigError("", f"{module_name} has no {attribute!r}. {suggest(part, classes)}")
        found = getattr(found, part)
    return found


def find_class(name: str, registered: Mapping[str, type[T]], base: type[T]) -> type[T]:
    """Find a registered class, or import the subclass of `base` at `package.module:Class`."""
    found = find_object(name, registered)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError("", f"{name} must be a subclass of {base.__name__}.")
    return found


def typed_options(cls: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Check `options` against the signature of a class's constructor, and return them as its keyword arguments."""
    constructor = cls.__init__  # type: ignore[misc]
    # A torch module that has no constructor of its own inherits one that claims to take anything.
    inherited = constructor is object.__init__ or constructor.__module__.startswith("torch.")
    parameters = {} if inherited else inspect.signature(cls).parameters
    named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    hints = typing.get_type_hints(cls if dataclasses.is_dataclass(cls) else constructor) if named else {}
    for name in options:
        if name not in named and not takes_any:
            raise ConfigError(name, f"unknown key for {cls.__name__}. {suggest(name, [*named, 'type'])}")
    for name, parameter in named.items():
        if name not in options and parameter.default is parameter.empty:
            raise ConfigError(name, f"is required by {cls.__name__}.")
    typed = {name: convert_at(name, hints.get(name, Any), value) for name, value in options.items()}
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        with under(field.name):
            check_bounds(typed.get(field.name), field.metadata)
    return typed
