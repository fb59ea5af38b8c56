"""h3core train: train or resume a run, and save it when a signal arrives."""

from __future__ import annotations

import argparse
import signal
import sys
import threading
from typing import Any

from h3core.engine.loop import Progress
from h3core.engine.run import train
from h3core.reporting.console import is_first_process


class StopOnSignal:
    """From the first step on, SIGTERM or Ctrl-C finishes the step and saves. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received = 0
        self.previous: dict[int, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.previous = {number: signal.signal(number, self.note) for number in (signal.SIGINT, signal.SIGTERM)}

    def __call__(self, progress: Progress) -> None:
        if self.received:
            progress.save_and_stop()

    def note(self, number: int, _: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number

    def restore(self) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)


def run(args: argparse.Namespace) -> int:
    stopper = StopOnSignal()
    try:
        result = train(args.config, args.overrides, callback=stopper, on_start=stopper.listen)
    finally:
        stopper.restore()
    if result.status == "stopped":
        print(f"Stopped after step {result.step} and saved. Run the same command to resume.", file=sys.stderr)
        return 128 + (stopper.received or signal.SIGTERM)
    if is_first_process():
        print(f"Finished at step {result.step}:", *(result.loras.values() or [result.transformer]), sep="\n  ")
    return 0
