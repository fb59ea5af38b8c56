"""Edit a recipe as text, since reading its YAML and writing it again would lose the comments."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml


def recipe_files() -> dict[str, Path]:
    """Find the recipes that come with h3core, by name and in alphabetical order."""
    return dict(sorted((path.stem, path) for path in Path(str(files("h3core.configs"))).glob("*.yaml")))


def recipe_summaries() -> dict[str, str]:
    """Give each recipe's first line, which says what it is for."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in recipe_files().items()}
    return {name: text.splitlines()[0].removeprefix("# ") for name, text in texts.items()}


def on_one_line(value: Any) -> str:
    """Write a value as YAML that fits after a key, or after an override's `=`."""
    value = str(value) if isinstance(value, str) else value  # PyYAML refuses subclasses
    return str(yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=math.inf)).strip()[1:-1]


def quote(value: str) -> str:
    return str(yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf)).strip()


class Section:
    """The recipe's top level, a trainer, or one of its sections. Each key keeps its own lines, comments included."""

    def __init__(self, text: str, indent: int) -> None:
        self.margin = " " * indent
        self.preamble, *entries = re.split(rf"^(?={self.margin}\w+:)", text, flags=re.MULTILINE)
        self.entries = {entry.partition(":")[0].strip(): entry for entry in entries}

    def __str__(self) -> str:
        return self.preamble + "".join(self.entries.values())

    def get(self, key: str, default: Any = None) -> Any:
        return yaml.safe_load(self.entries[key])[key] if key in self.entries else default

    def set(self, key: str, value: str, after: str | None = None) -> None:
        """Give `key` a text as its value. A new key goes after the key `after`, or else last."""
        if key in self.entries:
            self.entries[key] = re.sub(r"(?<=: )\S+", lambda _: quote(value), self.entries[key], count=1)
            return
        keys = list(self.entries)
        keys.insert(keys.index(after) + 1 if after in keys else len(keys), key)
        self.entries[key] = f"{self.margin}{key}: {quote(value)}\n"
        self.entries = {name: self.entries[name] for name in keys}

    def put(self, keys: Sequence[str], value: Any, comment: str) -> None:
        """Set a value of any type, under one key or within a mapping, which is added if it is missing."""
        key, *inner = keys
        first_line = self.entries.get(key, f"{self.margin}{key}:\n").partition("\n")[0]
        if inner and not first_line.partition(":")[2].partition("#")[0].strip():
            section = Section(self.entries.get(key, first_line + "\n"), indent=len(self.margin) + 2)
            section.put(inner, value, comment)
            self.entries[key] = str(section)
            return
        if inner:  # a mapping on one line
            (name,) = inner
            value = self.get(key) | {name: value}
        self.entries[key] = f"{self.margin}{key}: {on_one_line(value)}  # {comment}\n"
        if "prompts" in self.entries:  # they are long, and would hide a key after them
            self.entries["prompts"] = self.entries.pop("prompts")

    def remove(self, key: str) -> None:
        self.entries.pop(key, None)

    def edit_prompts(self, field: str, edit: Callable[[int, str], str]) -> None:
        """Pass one field of each validation prompt through `edit`, with its index. `edit` may add no line."""
        text = self.entries.get("prompts")
        if text is None:
            return
        root = yaml.compose(text, yaml.SafeLoader)
        assert root is not None
        ((_, prompts),) = root.value
        for index, prompt in reversed(list(enumerate(prompts.value))):  # backwards, so that the places stay true
            is_mapping = isinstance(prompt, yaml.MappingNode)
            fields = {key.value: value for key, value in prompt.value} if is_mapping else {"prompt": prompt}
            node = fields.get(field)
            if node is None or edit(index, node.value) == node.value:
                continue
            start, end = node.start_mark.index, node.end_mark.index
            if node.style == "|":  # a literal block takes any text as it is
                start = text.index("\n", start)
                new = edit(index, text[start:end])
            else:
                new = quote(edit(index, node.value))
            text = text[:start] + new + text[end:]
        self.entries["prompts"] = text


class Trainer(Section):
    """One trainer, with the two sections that get edited."""

    def __init__(self, text: str) -> None:
        super().__init__(text, indent=4)
        self.data = Section(self.entries["data"], indent=6)
        self.validation = Section(self.entries.get("validation", "    validation:\n"), indent=6)

    def put(self, keys: Sequence[str], value: Any, comment: str) -> None:
        if keys[0] in ("data", "validation"):
            getattr(self, keys[0]).put(keys[1:], value, comment)
        else:
            super().put(keys, value, comment)

    def __str__(self) -> str:
        edited = {"data": str(self.data)} | ({"validation": str(self.validation)} if self.validation.entries else {})
        return "".join((self.entries | edited).values())


class Recipe:
    """A recipe's top level and its trainers, which are its last key. Unedited, it prints as it was read."""

    def __init__(self, text: str) -> None:
        head, _, trainers = text.partition("\ntrainers:\n")
        self.run = Section(head + "\n", indent=0)
        blocks = re.split(r"^  - ", trainers, flags=re.MULTILINE)[1:]
        self.trainers = [Trainer("    " + block) for block in blocks]

    def __str__(self) -> str:
        return f"{self.run}trainers:\n" + "".join("  - " + str(trainer).lstrip(" ") for trainer in self.trainers)
