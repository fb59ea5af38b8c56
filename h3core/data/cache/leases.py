"""Let running programs say which entries they read, so that `h3core cache --delete` leaves those alone."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from filelock import FileLock, Timeout

from h3core.data.cache.store import Cache
from h3core.files import read_json, write_json


class Lease(NamedTuple):
    user: str  # the run's folder
    entries: Collection[str]  # a kind alone, such as `generated`, stands for all of its entries

    def covers(self, entry: str) -> bool:
        return entry in self.entries or entry.partition("/")[0] in self.entries


@contextmanager
def leasing(cache: Cache, lease: Lease) -> Iterator[None]:
    """Keep entries from removal within this scope. The system frees the lock of a process that dies."""
    record = cache.root / "locks" / f"lease-{uuid.uuid4().hex}.json"
    with ExitStack() as stack:
        with suppress(OSError), cache.lock("leases"):  # a read-only cache takes no lease
            for file in (record, record.with_suffix(".lock")):
                stack.callback(file.unlink, missing_ok=True)
            stack.enter_context(FileLock(record.with_suffix(".lock")))
            write_json(record, {"user": lease.user, "entries": sorted(lease.entries)})
        yield


def live_leases(cache: Cache) -> list[Lease]:
    """List the leases of running programs. To keep new ones from starting meanwhile, take `cache.lock("leases")`."""
    leases = []
    for record in sorted(cache.root.glob("locks/lease-*.json")):
        try:
            with FileLock(record.with_suffix(".lock"), blocking=False):
                record.unlink(missing_ok=True)  # its process has died
        except (Timeout, PermissionError):
            if stored := read_json(record):
                leases.append(Lease(stored["user"], set(stored["entries"])))
    return leases
