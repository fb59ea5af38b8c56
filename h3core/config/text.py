"""Configs as YAML and `key=value` overrides. There is no interpolation: every text comes back as it was given."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from h3core.config.schema import Typed, to_plain
from h3core.errors import ConfigError, DataError
from h3core.files import read_text

MAX_CONFIG_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with aliases spelled out
TAG = "tag:yaml.org,2002:"


class PastLimit(yaml.MarkedYAMLError):
    pass


class Loader(yaml.SafeLoader):
    """Refuses repeated keys, and documents past the limits. Dates stay text."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise PastLimit(problem=f"it is nested over {MAX_DEPTH} deep", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        level, count = [node], 0
        for _ in range(MAX_DEPTH):
            count += len(level)
            if count + sum(len(part.value) for part in level if isinstance(part, yaml.CollectionNode)) > MAX_VALUES:
                break
            level = [child for part in level for child in children_of(part)]
        if level:
            raise PastLimit(problem=f"with its aliases it has over {MAX_VALUES:,} values, or {MAX_DEPTH} levels")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if key.tag == f"{TAG}str" and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"found duplicate key {key.value}", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, IndexError, OverflowError):
            problem = f"{node.value!r:.40} is no {node.tag.removeprefix(TAG)}; put text in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_text(self, node: Any) -> str:
        """JSON spells a character beyond 16 bits as two escapes, which YAML would leave apart."""
        return str(self.construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Only double quotes can spell every line break and invisible character."""
        return self.represent_scalar(f"{TAG}str", text, style=None if text.isprintable() else '"')


def children_of(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


for cls in (Loader, Dumper):  # YAML 1.1 takes 1e-4 for text
    cls.add_implicit_resolver(
        f"{TAG}float", re.compile(r"^[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
    )
for name in ("str", "timestamp", "value"):
    Loader.add_constructor(TAG + name, Loader.construct_text)
Dumper.add_representer(str, Dumper.represent_text)


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ConfigError("", f"The config file {path} does not exist.")
    text = ""
    try:
        text = read_text(path, MAX_CONFIG_BYTES)
        values = yaml.load(text, Loader)
    except (yaml.YAMLError, DataError, ValueError) as error:
        problem = str(error).replace('"<unicode string>"', path.name)
        mend = "\nPut a Windows path in single quotes." if "escape" in problem else ""
        if misplaced := re.search(r"(^ *|:)\xa0", text, re.MULTILINE):  # as pasted from a web page
            line = text.count("\n", 0, misplaced.end()) + 1
            mend += f"\nLine {line} has a no-break space. Type a plain one in its place."
        raise ConfigError("", f"{path} is not valid YAML: {problem}{mend}") from None
    if not isinstance(values, dict):
        raise ConfigError("", f"{path} must hold `key: value` lines.")
    return values


def to_yaml(config: Any) -> str:
    return yaml.dump(to_plain(config), Dumper=Dumper, allow_unicode=True, sort_keys=False, default_flow_style=False)


def parse_value(text: str) -> Any:
    """An override's value as YAML, or else as the text that it is."""
    try:
        return yaml.load(text, Loader)
    except (yaml.YAMLError, ValueError):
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
