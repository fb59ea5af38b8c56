"""A run's text log: all that h3core says while it trains, whatever the program shows on its console."""

from __future__ import annotations

import logging
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Self

LOG_FILE = "train.log"
FILE_ONLY = logging.INFO - 5  # the level of lines that no console needs, such as one for each step


class RunLog(logging.Handler):
    """Within its scope it takes h3core's messages, and passes on those that the program would have shown without it.

    Messages wait in memory until `write_to` is called, so a run that is refused changes no file.
    """

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self.path: Path | None = None
        self.waiting: list[str] = []
        self.logger = logging.getLogger("h3core")
        self.before = logging.Logger("h3core", self.logger.level)  # a copy of the logger as the program set it up
        self.before.parent, self.before.propagate = self.logger.parent, self.logger.propagate

    def __enter__(self) -> Self:
        self.before.handlers, self.logger.handlers = self.logger.handlers, [self]
        self.logger.propagate = False
        self.logger.setLevel(min(FILE_ONLY, self.before.getEffectiveLevel()))
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error is not None:
            self.write(logging.makeLogRecord({"msg": "".join(traceback.format_exception(error)).rstrip()}))
        self.logger.handlers = [*self.before.handlers, *(own for own in self.logger.handlers if own is not self)]
        self.logger.propagate = self.before.propagate
        self.logger.setLevel(self.before.level)

    def write_to(self, folder: Path) -> None:
        self.path = folder / LOG_FILE
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.write(record)
        has_own_level = logging.getLogger(record.name).getEffectiveLevel() != self.logger.level
        if has_own_level or record.levelno >= self.before.getEffectiveLevel():
            self.before.callHandlers(record)

    def write(self, record: logging.LogRecord) -> None:
        day, time, text = self.format(record).split(" ", 2)
        level = f"{record.levelname.lower()}: " if (record.levelno or 0) > logging.INFO else ""
        self.waiting.append(f"{day} {time} {level}{text}\n")
        self.flush()

    def flush(self) -> None:
        if self.path is not None and self.waiting:
            # On a full disk the lines go on waiting. The run does not depend on its log.
            with suppress(OSError):
                with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(self.waiting)
                self.waiting.clear()
