"""h3core train: train or resume a run or a sweep, and save it when a signal arrives."""

from __future__ import annotations

import argparse
import re
import shlex
import signal
import sys
import threading
from typing import Any

from h3core.engine.loop import Progress
from h3core.engine.run import TrainResult, train
from h3core.engine.sweep import sweep
from h3core.errors import ConfigError
from h3core.evaluation.status import read_results
from h3core.reporting.console import is_first_process

# A closed terminal or a lost connection sends SIGHUP, and Ctrl-Break on Windows SIGBREAK.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


def is_heard(number: int) -> bool:
    """Under `nohup`, a run is meant to outlive its terminal."""
    return number != getattr(signal, "SIGHUP", None) or signal.getsignal(number) != signal.SIG_IGN


class StopOnSignal:
    """From the first step on, a signal finishes the step and saves. A second Ctrl-C gives that step up."""

    def __init__(self) -> None:
        self.received = 0
        self.previous: dict[int, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.previous = {number: signal.signal(number, self.note) for number in STOP_SIGNALS if is_heard(number)}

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

    def end_of_run(self) -> bool:
        """Stop listening until the next run's first step, and say whether a signal came."""
        self.restore()
        return bool(self.received)

    @property
    def exit_code(self) -> int:
        return 128 + (self.received or signal.SIGTERM)


def run(args: argparse.Namespace) -> int:
    stopper = StopOnSignal()
    try:
        if args.sweep:
            return run_sweep(args, stopper)
        result = train(args.config, args.overrides, callback=stopper, on_start=stopper.listen)
    finally:
        stopper.restore()
    if result.status == "stopped":
        print(f"Stopped after step {result.step} and saved. Run the same command to resume.", file=sys.stderr)
        return stopper.exit_code
    if is_first_process():
        print(f"Finished at step {result.step}:", *(result.loras.values() or [result.transformer]), sep="\n  ")
        if result.best_step not in (None, result.step):
            command = shlex.join(["h3core", "export", str(result.output_dir), "--step", "best"])
            print(f"{verdict_of(result)} To get its files, run: {command}")
        elif result.best_step is None and (problem := verdict_of(result)):
            print(problem)
    return 0


def run_sweep(args: argparse.Namespace, stopper: StopOnSignal) -> int:
    values: dict[str, list[str]] = {}
    for key, _, text in (given.partition("=") for given in args.sweep):
        if key in values:
            raise ConfigError("--sweep", f"{key} is given twice. List all of its values in one place.")
        values[key] = split_values(text)
    options: dict[str, Any] = {"callback": stopper, "on_start": stopper.listen, "should_stop": stopper.end_of_run}
    result = sweep(args.config, values, args.overrides, **options)
    if is_first_process():
        for name, own in result.runs.items():
            print(f"{name}: {own.status} at step {own.step}. {verdict_of(own)}".strip())
        for name, error in result.errors.items():
            print(f"{name}: failed. {error}")
        if result.page:
            print(f"The runs are compared in {result.page}.")
    if result.stopped:
        print("Stopped and saved. Run the same command to resume the sweep.", file=sys.stderr)
        return stopper.exit_code
    return 1 if result.errors else 0


def verdict_of(result: TrainResult) -> str:
    """Name the best step, or say why none is usable. A run that measures nothing has neither."""
    if result.best_step:
        return f"The best step is {result.best_step}."
    return (read_results(result.output_dir) or {}).get("best_step_reason") or ""


def split_values(text: str) -> list[str]:
    """Split at the commas that are not within brackets or quotes, so that a value may be a list."""
    values, depth = [""], 0
    for part in re.findall(r"""(?<!\w)"[^"]*"|(?<!\w)'[^']*'|.""", text, re.DOTALL):
        depth += (part in "[{") - (part in "]}")
        if part == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += part
    if not all(value.strip() for value in values):
        raise ConfigError("--sweep", f"expects KEY=A,B,C with no empty value, got the values {text!r}.")
    return [value.strip() for value in values]
