"""Keep the released names of two of `Sample`'s fields working."""

from __future__ import annotations

import inspect
from operator import attrgetter
from typing import Any, TypeVar

RENAMED = {"preserved": "swapped", "keyframed": "unshown"}
T = TypeVar("T")


def with_released_fields(cls: type[T]) -> type[T]:
    """Let the released names be read as attributes, and be given to the constructor and to `dataclasses.replace`."""
    dataclass: Any = cls
    construct, signature = dataclass.__init__, inspect.signature(cls)

    def __init__(self: T, *values: Any, **named: Any) -> None:
        released = {RENAMED[name]: named.pop(name) for name in RENAMED if name in named}
        construct(self, *values, **named | released)

    old_names = {new: old for old, new in RENAMED.items()}
    parameters = [part.replace(name=old_names.get(name, name)) for name, part in signature.parameters.items()]
    parameters += [signature.parameters[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in old_names]
    dataclass.__init__, dataclass.__signature__ = __init__, signature.replace(parameters=parameters)
    for old, new in RENAMED.items():
        setattr(cls, old, property(attrgetter(new)))
    return cls
