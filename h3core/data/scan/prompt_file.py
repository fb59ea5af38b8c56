"""Read a file of prompts to sample."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from h3core.config.schema import to_plain
from h3core.config.text import read_any_yaml
from h3core.data.scan.prompt_list import prompt_lines
from h3core.data.scan.prompts import read_prompts
from h3core.errors import ConfigError, DataError

MOST_PROMPTS = 10_000
LIST_KEYS = ("validation_prompts", "prompts")


def read_prompt_file(path: Path) -> list[Any]:
    """Read a YAML list in the form of `validation_prompts`, or a .txt file with a prompt on each line."""
    if not path.is_file():
        raise ConfigError("--prompts", f"{path} is not a file. To give the text of one prompt, use --prompt.")
    try:
        values = [text for _, text in prompt_lines(path)] if path.suffix.lower() == ".txt" else read_any_yaml(path)
    except DataError as error:
        raise ConfigError("--prompts", f"{error}.") from None
    except ConfigError as error:
        raise ConfigError(
            "--prompts", f"{error}\nPut a prompt in quotes if it starts with [ or contains a colon."
        ) from None
    if isinstance(values, dict) and len(values) == 1 and next(iter(values)) in LIST_KEYS:
        (values,) = values.values()
    if not values:
        raise ConfigError("--prompts", f"{path} has no prompt in it. Add some.")
    if not isinstance(values, list):
        raise ConfigError("--prompts", f"{path} has no list of prompts. Start each with '- ' on a line of its own.")
    if len(values) > MOST_PROMPTS:
        raise ConfigError("--prompts", f"{path} has {len(values):,} prompts; the limit is {MOST_PROMPTS:,}. Split it.")
    try:
        prompts: list[Any] = to_plain(read_prompts(values))
    except ConfigError as error:
        number, _, key = error.key.partition(".")
        raise ConfigError("--prompts", f"{path}, prompt {int(number) + 1}: {ConfigError(key, error.problem)}") from None
    return prompts
