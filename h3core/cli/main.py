"""Parse the arguments, run a command, and turn its errors into a message and an exit code."""

from __future__ import annotations

import errno
import importlib
import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from h3core.cli.arguments import build_parser, parse_arguments
from h3core.errors import ConfigError, DataError, H3Error

__all__ = ["build_parser", "main", "parse_arguments"]

INPUT_LOGGERS = ("h3core.config.", "h3core.data.", "h3core.weights.", "h3core.engine.base_model")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The result is 0, 2 for a bad config or data, 1 for other failures, or 128 + n after signal n."""
    args = parse_arguments(argv)
    prepare_process()
    try:
        return int(importlib.import_module(f"h3core.cli.{args.command}").run(args))
    except H3Error as error:
        bad_input = isinstance(error, ConfigError | DataError)
        if not bad_input and error.__cause__ and not isinstance(error.__cause__, H3Error | OSError):
            traceback.print_exception(error.__cause__)
        print(f"error: {error}", file=sys.stderr)
        return 2 if bad_input else 1
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EFBIG)
        print(f"error: {error}{'. Free some space, and run the command again.' * is_full}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def prepare_process() -> None:
    from h3core.reporting.console import AboveBars, is_first_process

    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for `package.module:Class`, as under `python -m`
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names that a Windows console cannot show
    logger = logging.getLogger("h3core")
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    if not logger.handlers:
        logger.addHandler(AboveBars())
    for handler in logger.handlers:
        if isinstance(handler, AboveBars):
            handler.filters = [SaidOnce()]


class SaidOnce(logging.Filter):
    """Drops a repeated message about the input. Two trainers may read one folder, and two stages one file."""

    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith(INPUT_LOGGERS):
            return True
        is_new = record.getMessage() not in self.said
        self.said.add(record.getMessage())
        return is_new
