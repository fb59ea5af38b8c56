"""The manifest, which is the user's to edit, and what `prepare` remembers beside it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock

from h3core.data.sources.cells import read_seconds
from h3core.data.sources.manifest import MAX_MANIFEST_BYTES, json_rows
from h3core.errors import DataError
from h3core.files import PREPARED, digest, read_json, read_text, write_json

MANIFEST = "metadata.jsonl"
STATE_VERSION = 2

Row = dict[str, Any]


class Memory:
    """Each finished step's result, under a digest of all that decides it."""

    def __init__(self, destination: Path, version: int = STATE_VERSION) -> None:
        self.folder = destination / PREPARED / f"v{version}"

    def path(self, key: Any, suffix: str = ".json") -> Path:
        return self.folder / (digest(key) + suffix)

    def get(self, key: Any) -> Any:
        return read_json(self.path(key))

    def put(self, key: Any, value: Any) -> None:
        write_json(self.path(key), value)

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Compute a result unless it is stored, and return it as read back from JSON."""
        if self.get(key) is None:
            self.put(key, compute())
        return self.get(key)


def cell_for(path: Path, destination: Path) -> str:
    """The path from the manifest's folder, so that both can move together."""
    path = path.parent.resolve() / path.name
    try:
        return Path(os.path.relpath(path, destination.resolve())).as_posix()
    except ValueError:  # on another drive
        return path.as_posix()


def read_rows(destination: Path) -> list[Row]:
    path = destination / MANIFEST
    rows = list(json_rows(str(path), read_text(path, MAX_MANIFEST_BYTES))) if path.exists() else []
    for row in rows:
        if row.problem:
            raise DataError(f"{path}, {row.where}: {row.problem}. Fix that row. Nothing was changed.")
    return [row.cells for row in rows]


def locking_manifest(dataset: Path) -> AbstractContextManager[object]:
    """Lock a prepared folder's manifest, while it is read and written again. `prepare` and the page both do that."""
    return FileLock(dataset / PREPARED / "manifest.lock") if (dataset / PREPARED).is_dir() else nullcontext()


def note_key(row: Row) -> str:
    """Make the key of a row's notes. It changes when the row is edited, since the notes then no longer apply."""
    return digest([row.get(column) for column in ("video", "start", "end", "caption")])


def read_notes(destination: Path) -> dict[str, list[str]]:
    return dict(Memory(destination).get("notes") or {}) if destination.is_dir() else {}


def as_lines(rows: Sequence[Row]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def times_of(row: Row) -> tuple[float, float]:
    """A row's start and end. One without them, or with unreadable ones, stands for its whole file."""
    try:
        return read_seconds(row.get("start"), "start") or 0.0, read_seconds(row.get("end"), "end") or float("inf")
    except DataError:
        return 0.0, float("inf")


def is_taken(row: Row, others: Sequence[Row]) -> bool:
    """Whether another row covers most of this row, or this row covers most of another."""
    start, end = times_of(row)
    for other_start, other_end in map(times_of, others):
        shared = min(end, other_end) - max(start, other_start)
        if (start, end) == (other_start, other_end) or shared > min(end - start, other_end - other_start) / 2:
            return True
    return False


def merge(present: Sequence[Row], written: Sequence[Row], fresh: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Merge one file's rows. Return them, and the rows that now count as written.

    A row that is not as it was `written` is the user's: an edited one stays, a deleted one stays away, and no `fresh`
    row takes the place of either.
    """
    edited = [row for row in present if row not in written]
    missing = [row for row in written if row not in present]
    accepted = [row for row in fresh if row in present or not is_taken(row, edited + missing)]
    accepted = [row for row in accepted if row not in edited]
    return sorted(edited + accepted, key=times_of), accepted + missing
