"""The configs in the folder: which run and datasets each names, and saving one with its errors at their keys."""

from __future__ import annotations

import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from h3core.config.text import MAX_CONFIG_BYTES, parse_value, parse_yaml
from h3core.engine.config import RunConfig, load_config
from h3core.errors import ConfigError, H3Error
from h3core.files import digest, once_per_file, read_text, write_text
from h3core.ui.folder import Folder, Refused

SAVING = threading.Lock()


class Config(NamedTuple):
    path: Path
    output_dir: Path
    loaded: RunConfig | None  # None if it has an error


@once_per_file()
def config_at(path: Path) -> Config | None:
    """Read a YAML file, if it is a run's config. As in the commands, its paths start at the working folder."""
    with suppress(H3Error, OSError):
        text = text_of(path)
        if "trainers" not in text or "output_dir" not in text:
            return None
        with suppress(H3Error):
            loaded = load_config(path)
            return Config(path, Path(loaded.output_dir).resolve(), loaded)
        # A config with a mistake must still be found, so that it can be corrected.
        line = re.search(r"^output_dir: .*", text, re.MULTILINE)
        if line and isinstance(values := parse_value(line[0]), dict) and isinstance(values.get("output_dir"), str):
            return Config(path, Path(values["output_dir"]).resolve(), None)
    return None


def newest_first(paths: list[Path]) -> list[Config]:
    with suppress(OSError):
        return sorted(filter(None, map(config_at, paths)), key=lambda config: -os.path.getmtime(config.path))
    return []


def text_of(path: Path) -> str:
    return read_text(path, MAX_CONFIG_BYTES)


def shortcuts_in(text: str) -> list[str]:
    """Find the shortcuts, with their risks, that `init --hours` explains at the top of a config."""
    found = re.findall(r"^# Shortcut \d+, (.*(?:\n#  .*)*)", text, re.MULTILINE)
    return [" ".join(one.replace("\n#", " ").split()) for one in found]


def line_of(key: str, text: str) -> int | None:
    """Find the line of a dotted key. For a key that is missing, find that of its nearest parent."""
    line = None
    with suppress(yaml.YAMLError):
        node = yaml.compose(text, yaml.SafeLoader)
        for part in key.split("."):
            children = {}
            if isinstance(node, yaml.MappingNode):
                children = {str(name.value): (name, value) for name, value in node.value}
            elif isinstance(node, yaml.SequenceNode):
                children = {str(index): (item, item) for index, item in enumerate(node.value)}
            if part not in children:
                break
            name, node = children[part]
            line = name.start_mark.line + 1
    return line


def save(folder: Folder, path: Path, text: str, version: str) -> RunConfig:
    """Write a config if it is valid, and if the file still has the `version` that the user started from."""
    try:
        if not isinstance(values := parse_yaml(text), dict):
            raise ConfigError("", "A config must have `key: value` lines.")
        config = load_config(values)
        if not folder.has(Path(config.output_dir)):
            raise ConfigError("output_dir", f"must be inside {folder.root}, the only folder that this page works in.")
    except (yaml.YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise Refused(f"This is not valid YAML: {problem}.", line=mark and mark.line + 1) from None
    except ConfigError as error:
        raise Refused(str(error), line=line_of(error.key, text)) from None
    with SAVING:
        if (theirs := text_of(path)) != text and digest(theirs) != version:
            message = f"Not saved: {path.name} was changed elsewhere. It now says:"
            raise Refused(message, 409, id=digest(theirs), theirs=theirs)
        write_text(folder.inside(path), text)
    return config
