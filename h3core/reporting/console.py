"""Progress bars. They go to standard error, and only from the first process."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

from tqdm.auto import tqdm


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def progress(title: str, total: int, initial: int = 0) -> Any:
    interval = 0.2 if sys.stderr and sys.stderr.isatty() else 20  # a log file needs few lines
    return tqdm(desc=title, total=total, initial=initial, mininterval=interval, disable=not is_first_process())


class AboveBars(logging.Handler):
    """Prints log records without tearing a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        tqdm.write(prefix + self.format(record), file=sys.stderr)
