"""Set a value by a `key=value` override."""

from __future__ import annotations

from typing import Any

from h3core.config.schema import Typed, parsed
from h3core.config.text import MAX_DEPTH, parse_value
from h3core.errors import ConfigError


def split_override(override: str) -> tuple[list[str], str]:
    """Split `a.0.b=value`, or `a[0].b=value`, into the parts of the key and the value's text."""
    key, equals, text = override.partition("=")
    if not (equals and key):
        raise ConfigError("", f"The override {override!r} must look like key=value, as in trainers.0.seed=1.")
    parts = key.replace("[", ".").replace("]", "").split(".")
    if len(parts) > MAX_DEPTH:
        raise ConfigError("", f"The override {override!r:.80} has a key of over {MAX_DEPTH} levels.")
    return parts, text


def set_value(node: Any, parts: list[str], text: str, key: str) -> None:
    """Set what `parts` lead to. A mapping is merged into the one that it replaces. `key` is for messages."""
    for part in parts[:-1]:
        slot = slot_in(node, part, key)
        node[slot] = {} if parsed(node[slot]) is None else parsed(node[slot])
        node = node[slot]
    slot, value = slot_in(node, parts[-1], key), parse_value(text)
    merge = isinstance(value, dict) and isinstance(node[slot], dict)
    node[slot] = node[slot] | value if merge else Typed(text, value)


def slot_in(node: Any, part: str, key: str) -> Any:
    """Find the key or position that `part` names, and add it if it is new."""
    if isinstance(node, dict):
        node.setdefault(part, None)
        return part
    if not isinstance(node, list):
        raise ConfigError(key, f"{node!r} has no part {part!r}. Set the whole value instead.")
    if not part.isdecimal() or int(part) > len(node):
        raise ConfigError(key, f"{part!r} must be a position in the list, from 0 to {len(node)}.")
    if int(part) == len(node):
        node.append(None)
    return int(part)
