"""Cases that end badly. They import nothing heavy, since each starts a process."""

import os
import threading


def runs_out(report, _):
    report({"steps": 1})
    raise ValueError("Step 2 failed.") from RuntimeError("CUDA out of memory. Tried to allocate 4.00 GiB.")


def dies(*_):
    os._exit(9)


def hangs(*_):
    threading.Event().wait()


def counts_results(report, _, path):
    report({"written_before": len(path.read_text().splitlines())})
