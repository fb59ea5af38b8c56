"""Read and write configs as YAML. Every text comes back as it was given."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

import yaml

from h3core.config.interpolation import MAX_DEPTH
from h3core.config.schema import UnsetText, to_plain
from h3core.errors import ConfigError, DataError
from h3core.files import read_text

MAX_CONFIG_BYTES = 4 * 2**20
MAX_VALUES = 200_000  # with aliases spelled out
TAG = "tag:yaml.org,2002:"


class Loader(yaml.composer.Composer, yaml.constructor.SafeConstructor, yaml.resolver.Resolver):
    """Builds values from a parser's events as OmegaConf does, but within our limits. `${` and `???` stay text."""

    def __init__(self, parser: Any) -> None:
        for base in Loader.__bases__:
            base.__init__(self)  # type: ignore[misc]
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event
        self.depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            problem = f"it is nested more than {MAX_DEPTH} levels deep"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.peek_event().start_mark)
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
            raise yaml.YAMLError(f"with its aliases it has over {MAX_VALUES:,} values, or {MAX_DEPTH} levels")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False, unique: bool = True) -> Any:
        """Refuse a repeated key, and merge every `<<:` key, where PyYAML would keep only the last."""
        if not isinstance(node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem=f"expected a mapping, found a {node.id}", problem_mark=node.start_mark)
        merged, own, seen = {}, [], set()
        for key, value in node.value:
            if key.tag == f"{TAG}merge":
                for part in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    merged.update(self.construct_mapping(part, deep, unique=False))
                continue
            if key.tag == f"{TAG}str" and str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"found duplicate key {key.value}", problem_mark=key.start_mark)
            if key.tag == f"{TAG}str" and unique:
                seen.add(str(key.value))
            own.append((key, value))
        return merged | super().construct_mapping(yaml.MappingNode(node.tag, own, node.start_mark), deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, TypeError, KeyError, IndexError, OverflowError):
            problem = f"{node.value!r:.40} is not a valid {node.tag.removeprefix(TAG)}; put text in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_text(self, node: Any) -> str:
        """Join the two escapes with which JSON spells a character beyond 16 bits."""
        return str(self.construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_path(self, node: Any) -> str:
        """Read a path as `OmegaConf.save` writes it. Nothing is imported or called by the tag's name."""
        return str(Path(*self.construct_sequence(node)))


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
    exponent = re.compile(r"^[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")
    cls.add_implicit_resolver(f"{TAG}float", exponent, list("-+0123456789"))
Loader.yaml_constructors = {
    **Loader.yaml_constructors,
    **{TAG + name: Loader.construct_text for name in ("str", "timestamp", "value")},
    **{
        f"{TAG}python/object/apply:{module}.{name}": Loader.construct_path
        for module in ("pathlib", "pathlib._local")
        for name in ("Path", "PosixPath", "WindowsPath")
    },
}
Dumper.add_representer(str, Dumper.represent_text)
Dumper.add_representer(UnsetText, lambda dumper, _: dumper.represent_none(None))


def parse_yaml(text: str) -> Any:
    """Read what either of PyYAML's parsers can: only libyaml takes `[Who?]`, and only the other JSON's emoji."""
    with contextlib.suppress(yaml.YAMLError, ValueError):
        return Loader(yaml.CSafeLoader(text)).get_single_data()
    return Loader(yaml.SafeLoader(text)).get_single_data()


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ConfigError("", f"The config file {path} does not exist.")
    if not isinstance(values := read_any_yaml(path), dict):
        raise ConfigError("", f"{path} must contain `key: value` lines.")
    return values


def read_any_yaml(path: Path) -> Any:
    text = ""
    try:
        text = read_text(path, MAX_CONFIG_BYTES)
        return parse_yaml(text)
    except (yaml.YAMLError, DataError, ValueError) as error:
        problem = str(error).replace('"<unicode string>"', path.name)
        fix = "\nPut a Windows path in single quotes." if "escape" in problem else ""
        if misplaced := re.search(r"(^ *|:)\xa0", text, re.MULTILINE):  # as pasted from a web page
            line = text.count("\n", 0, misplaced.end()) + 1
            fix += f"\nLine {line} has a no-break space. Replace it with a normal space."
        raise ConfigError("", f"{path} is not valid YAML: {problem}{fix}") from None


def to_yaml(config: Any) -> str:
    return yaml.dump(to_plain(config), Dumper=Dumper, allow_unicode=True, sort_keys=False, default_flow_style=False)


def parse_value(text: str) -> Any:
    """Read an override's value as YAML. If it is not valid YAML, it stays text."""
    try:
        return parse_yaml(text)
    except (yaml.YAMLError, ValueError):
        return text
