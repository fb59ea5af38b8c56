"""A JSON Lines file of metrics, one line a step."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from h3core.files import write_text


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, line: Mapping[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        values = {name: value if math.isfinite(value) else None for name, value in line.items()}  # JSON has no NaN
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(values) + "\n")

    def read(self) -> list[dict[str, float | None]]:
        """Read the numbers of each line that has a step. Skip anything else that people have written there."""
        lines = [json.loads(text) for text in self._texts() if step_of(text) is not None]
        return [
            {name: value for name, value in line.items() if isinstance(value, int | float | None)} for line in lines
        ]

    def last_step(self) -> int | None:
        return max((step for step in map(step_of, self._texts()) if step is not None), default=None)

    def rewind(self, first_step: int) -> None:
        """Drop the lines from `first_step` on, which will be run again, and a last one that a crash cut short."""
        texts = self._texts()
        if texts and texts[-1].startswith("{") and step_of(texts[-1]) is None:
            texts.pop()
        kept = [text for text in texts if (step := step_of(text)) is None or step < first_step]
        if self.path.exists():
            write_text(self.path, "".join(f"{text}\n" for text in kept))

    def _texts(self) -> list[str]:
        return self.path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if self.path.is_file() else []


def step_of(text: str) -> int | None:
    try:
        step = json.loads(text)["step"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return step if isinstance(step, int) else None
