"""The errors that h3core raises on purpose. Each message names the key or file, and says how to fix it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

__all__ = ["CheckpointError", "ConfigError", "DataError", "H3Error", "ProcessorError", "TrainingError"]


class H3Error(Exception):
    """The base class of all errors that h3core raises on purpose."""


class ConfigError(H3Error):
    """A setting is unknown, of the wrong type or impossible. `key` is its dotted path."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}" if self.key else self.problem

    def under(self, parent: str) -> ConfigError:
        """Return the same error, with `parent` in front of its key."""
        return ConfigError(".".join(part for part in (parent, self.key) if part), self.problem)


class DataError(H3Error):
    """A dataset, or one of its files, cannot be used."""


class CheckpointError(H3Error):
    """Weights or saved state cannot be read or written."""


class ProcessorError(H3Error):
    """A processor or adapter would give wrong gradients."""


class TrainingError(H3Error):
    """A training step failed. `__cause__` is the original error."""


def causes_of(error: BaseException | None) -> list[BaseException]:
    """List an error, and those that it was raised from."""
    return [] if error is None else [error, *causes_of(error.__cause__)]


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest valid name."""
    names = sorted(valid)
    if close := difflib.get_close_matches(name, names, n=1, cutoff=0.6):
        return f"Did you mean '{close[0]}'?"
    if len(names) > 12:
        return f"The nearest is '{difflib.get_close_matches(name, names, n=1, cutoff=0)[0]}'."
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
