"""Progress bars. They go to standard error, and only from the first process."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

from tqdm.auto import tqdm

RULE = "=" * 79


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def loudly(*lines: str) -> str:
    """A warning between two rules, so that it stands out in a long log."""
    return "\n".join(["", RULE, *lines, RULE])


def progress(title: str, total: int, initial: int = 0, *, transient: bool = False, in_bytes: bool = False) -> Any:
    """A tqdm bar. A `transient` one is erased when it ends, and reaches a log file only if it lasts."""
    on_terminal = bool(sys.stderr) and sys.stderr.isatty()
    interval = 0.2 if on_terminal else float(os.environ.get("H3CORE_PROGRESS_SECONDS", 20))  # a log needs few lines
    units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024} if in_bytes else {}
    return tqdm(
        desc=title,
        total=total,
        initial=initial,
        mininterval=interval,
        leave=not transient,
        delay=interval if transient and not on_terminal else 0,
        disable=not is_first_process(),
        **units,
    )


class AboveBars(logging.Handler):
    """Prints log records without tearing a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        tqdm.write(prefix + self.format(record), file=sys.stderr)
