"""A JSON Lines file of metrics, one line a step."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from h3core.files import write_text


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, line: Mapping[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            # JSON has no NaN.
            file.write(
                json.dumps({name: value if math.isfinite(value) else None for name, value in line.items()}) + "\n"
            )

    def read(self) -> list[dict[str, float | None]]:
        return [json.loads(text) for text, _ in self._lines()] if self.path.exists() else []

    def rewind(self, first_step: int) -> None:
        """Drop the lines from `first_step` on, which are about to be run again, and any that a crash cut short."""
        if self.path.exists():
            write_text(self.path, "".join(f"{text}\n" for text, step in self._lines() if step < first_step))

    def _lines(self) -> Iterator[tuple[str, int]]:
        for text in self.path.read_text(encoding="utf-8", errors="replace").splitlines():
            try:
                yield text, int(json.loads(text)["step"])
            except (ValueError, KeyError, TypeError):
                continue
