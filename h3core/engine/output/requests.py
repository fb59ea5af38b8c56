"""Ask a run to stop or to sample, and see whether it is running. These are files, so they work on every system."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

LOCK_FILE, STOP, SAMPLE = ".lock", "stop-now", "sample-now"


def is_running(folder: Path) -> bool:
    """Whether a run has this folder. Somebody else who only looks lets go of the lock within the timeout."""
    with suppress(OSError):
        try:
            if (folder / LOCK_FILE).exists():
                with FileLock(folder / LOCK_FILE, timeout=0.05):
                    return False
        except Timeout:
            return True
    return False


def take(folder: Path, request: str) -> bool:
    """Remove a request, and return whether it was there."""
    with suppress(OSError):
        (folder / request).unlink()
        return True
    return False
