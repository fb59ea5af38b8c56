"""The record of which rows `prepare` wrote for which source. A row that differs from it is the user's.

A source is known by its content, so that the rows follow a file that is moved or renamed.
"""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from h3core.data.sources.unused import some_of
from h3core.errors import DataError
from h3core.files import PREPARED, read_json, rename, write_json, write_text
from h3core.prepare import first_version
from h3core.prepare.rows import MANIFEST, STATE_VERSION, Row, as_lines, merge, read_rows, times_of

logger = logging.getLogger(__name__)


@dataclass
class Source:
    content: str | None = None  # a digest; version 1 stored none
    rows: list[Row] = field(default_factory=list)  # as they were written, also those that the user has deleted


class Record:
    def __init__(self, destination: Path) -> None:
        self.destination, self.path = destination, destination / PREPARED / "record.json"
        self.staged = destination / PREPARED / "next-rows.jsonl"
        self.sources = {cell: Source(**source) for cell, source in self.read().items()}  # by their `video` cell

    def read(self) -> dict[str, Any]:
        """Read the sources, and settle a `save` that was interrupted."""
        stored = read_json(self.path)
        if stored and stored["version"] > STATE_VERSION:
            raise DataError(f"{self.path} was written by a newer h3core. Upgrade h3core, or choose another folder.")
        if stored and "next" in stored:
            stored = {"version": STATE_VERSION, "sources": stored["sources" if self.staged.exists() else "next"]}
            write_json(self.path, stored)
        if not (self.destination / MANIFEST).exists():  # deleting it starts afresh
            return {}
        if not stored and self.path.exists():
            logger.warning("%s is damaged, so every row that differs from a new one counts as yours.", self.path)
        if not stored:
            return {cell: {"rows": rows} for cell, rows in first_version.written_rows(self.destination).items()}
        return dict(stored["sources"])

    def save(self, sources: Mapping[str, Source], rows: Sequence[Row] | None) -> None:
        """Store the sources, with a new manifest if there are `rows`. Whenever this is killed, the two agree.

        The record first gets both states. The staged manifest is gone exactly if it has replaced the old one.
        """
        before, after = ({cell: asdict(source) for cell, source in own.items()} for own in (self.sources, sources))
        if rows is not None:
            write_text(self.staged, as_lines(rows))
            write_json(self.path, {"version": STATE_VERSION, "sources": before, "next": after})
            rename(self.staged, self.destination / MANIFEST)
        write_json(self.path, {"version": STATE_VERSION, "sources": after})
        self.sources = dict(sources)

    def moves(self, contents: Mapping[str, str]) -> dict[str, str]:
        """Find the new cell of each source that has moved. `contents` has the digest of each file that is there now."""
        settled = {
            cell
            for cell, source in self.sources.items()
            if cell in contents and source.content in (None, contents[cell])
        }
        free: dict[str | None, list[str]] = defaultdict(list)  # by content, and by name for sources without one
        for cell in (cell for cell in contents if cell not in settled):
            free[contents[cell]].append(cell)
            free[PurePosixPath(cell).name].append(cell)
        pairs = [
            (-common_ending(old, new), old, new)
            for old, source in self.sources.items()
            if old not in settled and (source.content or not (self.destination / old).exists())
            for new in free[source.content or PurePosixPath(old).name]
        ]
        moves, taken = {}, set()
        for _, old, new in sorted(pairs):  # among copies of one file, that with the most similar path
            if old not in moves and new not in taken:
                moves[old] = new
                taken.add(new)
        return moves

    def set_aside(self, rows: Sequence[Row]) -> None:
        """Keep the user's rows for files that others have replaced."""
        if rows:
            path = self.destination / PREPARED / "replaced-rows.jsonl"
            earlier = path.read_text(encoding="utf-8") if path.exists() else ""
            write_text(path, earlier + as_lines(rows))
            names = some_of([str(row["video"]) for row in rows])
            logger.warning("Other files have taken the place of %s. Your rows for those are now in %s.", names, path)

    def update(self, fresh: Mapping[str, list[Row]], contents: Mapping[str, str]) -> tuple[list[Row], int]:
        """Bring the `fresh` rows of each file into the manifest. Return all rows, and how many are the user's."""
        present, moves = read_rows(self.destination), self.moves(contents)

        def moved(row: Row) -> Row:
            return row | {"video": moves[cell]} if (cell := str(row.get("video"))) in moves else row

        # A moved file has taken the name of one that is gone, and must not get that one's rows.
        taken = {cell for cell in moves.values() if cell in self.sources and cell not in moves}
        self.set_aside(
            [row for row in present if str(row.get("video")) in taken and row not in self.sources[row["video"]].rows]
        )
        by_file: dict[str, list[Row]] = defaultdict(list)
        for row in (moved(row) for row in present if str(row.get("video")) not in taken):
            by_file[str(row.get("video"))].append(row)
        sources: dict[str, Source] = {cell: source for cell, source in self.sources.items() if cell not in moves}
        for old, new in moves.items():
            sources[new] = Source(contents[new], list(map(moved, self.sources[old].rows)))
        if moves:
            logger.info("%d files have moved, such as %s. Their rows follow them.", len(moves), next(iter(moves)))

        changed = bool(moves)
        for cell, own in fresh.items():
            source, before = sources.get(cell, Source()), sorted(by_file[cell], key=times_of)
            if source.content not in (None, contents[cell]) and before != sorted(source.rows, key=times_of):
                logger.warning("%s has changed since you edited or deleted its rows. Check that they still fit.", cell)
            by_file[cell], written = merge(by_file[cell], source.rows, own)
            sources[cell], changed = Source(contents[cell], written), changed or by_file[cell] != before
        rows = [row for own in by_file.values() for row in own] if changed else present
        self.save(sources, rows if changed else None)
        return rows, sum(row not in sources.get(str(row.get("video")), Source()).rows for row in rows)


def common_ending(one: str, other: str) -> int:
    """Count the parts at the end of two paths that are the same."""
    pairs = zip(one.split("/")[::-1], other.split("/")[::-1], strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
