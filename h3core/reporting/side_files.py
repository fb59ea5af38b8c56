"""Files that a run can do without: its metrics, its report and its model card."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)


class SideFiles:
    """Turns a failure to write such a file into one warning, so that it costs no checkpoint or export."""

    def __init__(self, outcome: str = "Training goes on.") -> None:
        self.outcome = outcome
        self.failed: set[Path] = set()

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a full disk, a lock, or what somebody typed into it
            if path not in self.failed:
                logger.warning("%s cannot be written (%r). %s", path, error, self.outcome)
            self.failed.add(path)
