"""Run cases one by one before a deadline, each in a new process, and write each result as it comes."""

from __future__ import annotations

import json
import multiprocessing
import pkgutil
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

Result = dict[str, Any]
Report = Callable[[Result], None]
SHARES = 2  # a case may take this many equal shares of the time that is left, so that one that hangs leaves some


class Case(NamedTuple):
    name: str
    measure: str  # "module:function", called with a `Report`, a scratch folder and the arguments
    arguments: tuple[Any, ...] = ()
    instead_of: str | None = None  # it runs only if that case ran out of memory


def run_cases(cases: Sequence[Case], output: Path, deadline: float) -> list[Result]:
    """`deadline` is on the clock of `time.monotonic`."""
    results: dict[str, Result] = {}
    output.parent.mkdir(parents=True, exist_ok=True)
    output.touch()
    for place, case in enumerate(cases):
        if case.instead_of in results and results[case.instead_of]["status"] != "out of memory":
            continue
        left = deadline - time.monotonic()
        result = run_case(case, seconds=left * min(1, SHARES / (len(cases) - place)))
        results[case.name] = result
        with output.open("a", encoding="utf-8") as file:
            file.write(json.dumps(result) + "\n")
        print(as_text(result), flush=True)
    return list(results.values())


def run_case(case: Case, seconds: float) -> Result:
    """What the case has reported when it ends, fails, dies or is stopped."""
    result: Result = {"case": case.name, "status": "out of time"}
    if seconds <= 0:
        return result
    started = time.monotonic()
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        process = context.Process(target=measure, args=(case, Path(folder), sender))
        process.start()
        sender.close()
        try:
            while result["status"] == "out of time" and receiver.poll(max(0, started + seconds - time.monotonic())):
                result |= receiver.recv()
            if result["status"] != "out of time":
                process.join(timeout=5)  # to clean up after itself
        except EOFError:  # as when the system runs out of RAM
            process.join()
            result |= {"status": "died", "exit_code": process.exitcode}
        finally:
            process.kill()
            process.join()
    return result | {"wall_s": time.monotonic() - started}


def measure(case: Case, folder: Path, sender: Connection) -> None:
    try:
        pkgutil.resolve_name(case.measure)(sender.send, folder, *case.arguments)
        sender.send({"status": "done"})
    except Exception as error:  # whatever it is, it belongs in the results
        status = "out of memory" if ran_out_of_memory(error) else "failed"
        if status == "failed":
            traceback.print_exc()
        sender.send({"status": status, "error": f"{type(error).__name__}: {error}"})


def ran_out_of_memory(error: BaseException | None) -> bool:
    return error is not None and ("out of memory" in str(error).lower() or ran_out_of_memory(error.__cause__))


def as_text(result: Result) -> str:
    lines = [f"{result['case']}: {result['status']}"]
    for name, value in result.items():
        if name not in ("case", "status"):
            lines.append(f"  {name}: {value:.4g}" if isinstance(value, float) else f"  {name}: {value}")
    return "\n".join(lines)
