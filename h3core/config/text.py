"""YAML and `key=value` overrides through OmegaConf, with interpolation off: `${...}` in a prompt is text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from h3core.config.schema import Typed, to_plain
from h3core.errors import ConfigError, DataError
from h3core.files import read_text

MAX_CONFIG_BYTES = 4 * 2**20
# OmegaConf parses every `${` even when nothing is resolved, so it sees a private-use character instead.
MASK = "\ue3a7{"


def replace_everywhere(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: replace_everywhere(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_everywhere(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def unmasked(config: Any) -> Any:
    return replace_everywhere(OmegaConf.to_container(config, resolve=False), MASK, "${")


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ConfigError("", f"The config file {path} does not exist.")
    try:
        text = read_text(path, MAX_CONFIG_BYTES).replace("${", MASK)
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise ConfigError("", f"{path} must hold `key: value` lines.")
        values: dict[str, Any] = unmasked(OmegaConf.create(text))
    except (yaml.YAMLError, OmegaConfBaseException, DataError) as error:
        problem = str(error).replace(MASK, "${").replace('"<unicode string>"', path.name)
        mend = "\nPut a Windows path in single quotes." if "escape" in problem else ""
        raise ConfigError("", f"{path} is not valid YAML: {problem}{mend}") from None
    return values


def to_yaml(config: Any) -> str:
    masked = replace_everywhere(to_plain(config), "${", MASK)
    return OmegaConf.to_yaml(OmegaConf.create(masked)).replace(MASK, "${")


def parse_value(text: str) -> Any:
    try:
        return unmasked(OmegaConf.from_dotlist(["value=" + text.replace("${", MASK)]))["value"]
    except (yaml.YAMLError, OmegaConfBaseException):
        return text


def apply_overrides(values: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """`values` with each `a.0.b=value` set. A mapping is merged into the one it replaces."""
    result: dict[str, Any] = to_plain(values)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (equals and key):
            raise ConfigError("", f"The override {override!r} must look like key=value, as in trainers.0.seed=1.")
        *parents, last = key.replace("[", ".").replace("]", "").split(".")
        node: Any = result
        for part in parents:
            slot = slot_in(node, part, key)
            node[slot] = node[slot].parsed if isinstance(node[slot], Typed) else node[slot]
            node[slot] = {} if node[slot] is None else node[slot]
            node = node[slot]
        slot, value = slot_in(node, last, key), parse_value(text)
        merge = isinstance(value, dict) and isinstance(node[slot], dict)
        node[slot] = node[slot] | value if merge else Typed(text, value)
    return result


def slot_in(node: Any, part: str, key: str) -> Any:
    """The key or index that `part` names, added if it is new."""
    if isinstance(node, dict):
        node.setdefault(part, None)
        return part
    if not isinstance(node, list):
        raise ConfigError(key, f"{node!r} has no part {part!r}. Set the whole value.")
    if not part.isdecimal() or int(part) > len(node):
        raise ConfigError(key, f"{part!r} must be a position in the list, from 0 to {len(node)}.")
    if int(part) == len(node):
        node.append(None)
    return int(part)
