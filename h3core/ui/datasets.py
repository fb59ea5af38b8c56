"""A dataset as the page shows it: its clips, as they are on the disk now."""

from __future__ import annotations

import json
import os
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from h3core.data.config import DataConfig
from h3core.data.sources.cells import is_blank
from h3core.data.sources.entries import Entry, RowReader
from h3core.data.sources.folder import Finder, walk
from h3core.data.sources.layouts import CAPTIONS_FILE, read_layout
from h3core.data.sources.listing import manifest_in
from h3core.data.sources.manifest import locate
from h3core.data.sources.unused import RUN_MARKER
from h3core.errors import DataError
from h3core.files import digest, once_per_file, read_text
from h3core.prepare.rows import MANIFEST, Row
from h3core.ui.folder import Folder, Refused
from h3core.ui.tables import Table


@dataclass(frozen=True)
class Clip:
    id: str  # changes with every edit, so a request that has it cannot overwrite a newer one
    place: str  # stays the same when the caption or the end is edited
    index: int
    cells: Row
    entry: Entry
    text: str | None = None  # of its caption file
    problem: str | None = None

    @property
    def captions(self) -> list[str]:
        return list(self.entry.captions or [(self.text or "").strip()])


@once_per_file(100_000)
def caption_text(path: Path) -> str:
    return read_text(path, 2**20)


def filled(cells: Row) -> Row:
    """Leave out the empty cells, which a CSV file gains when another row gets a new column."""
    return {name: value for name, value in cells.items() if not is_blank(value)}


class Dataset:
    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name, self.path = folder, name, folder.inside(name)
        self.lock = threading.RLock()
        self.trainers: list[DataConfig] = []  # of the newest config that trains on it
        self.clips: list[Clip] = []
        self.by_id: dict[str, Clip] = {}
        # Finding each row's files takes long, and is kept while the folders have the same files.
        self.entries: dict[str, Entry] = {}
        self.listed: list[Row] | None = None
        self.folders: set[Path] = set()
        self.seen: Any = None

    @property
    def config(self) -> DataConfig:
        return self.trainers[0] if self.trainers else DataConfig(dataset_name=str(self.path))

    def read(self) -> list[Clip]:
        with self.lock:
            if not self.path.exists():
                raise Refused(f"{self.name} does not exist any more.", 404)
            finder, files = Finder(), self.files_now()
            if files != self.seen:
                self.entries, self.listed = {}, None
            path = manifest_in(self.path, finder) if self.path.is_dir() else self.path
            self.table = Table(path or self.path / MANIFEST, self.config, None if path else self.plain_rows(finder))
            if names := dict.fromkeys(name for row in self.table.rows for name in row):
                place = partial(locate, manifest=self.table.path, finder=finder)
                self.reader = RowReader(self.table.path.name, names, self.config, place)
            counts = Counter[str]()
            self.clips = [self.clip(index, cells, finder, counts) for index, cells in enumerate(self.table.rows)]
            self.by_id = {clip.id: clip for clip in self.clips}
            self.seen = self.files_now() if len(self.folders) != len(files[0]) else files
            return self.clips

    def files_now(self) -> tuple[Any, ...]:
        """Collect what decides which files a row has: the names in the rows' folders and in the dataset's own."""

        def names_in(folder: Path) -> set[str]:
            with suppress(OSError, ValueError):
                return {name for name in os.listdir(folder) if not name.startswith(".")} - {MANIFEST}
            return set()

        own, times = {}, []
        for root, folders, files in os.walk(self.path):
            folders[:] = [] if RUN_MARKER in files else [name for name in folders if not name.startswith(".")]
            own[root] = None if RUN_MARKER in files else names_in(Path(root))
            times += [os.path.getmtime(Path(root, name)) for name in files if name == CAPTIONS_FILE]
        return {folder: names_in(folder) for folder in self.folders}, own, times, repr(self.config)

    def plain_rows(self, finder: Finder) -> list[Row]:
        """Make the rows that a manifest of the folder would have. Their captions stay in their .txt files."""
        if self.listed is None:
            files = list(walk(self.path, None, self.config.companion_dirs()))
            entries = read_layout(self.path, files, self.config, finder).entries
            cells = ({"video": e.file, "caption": list(e.captions), "repeats": e.repeats} for e in entries)
            self.listed = list(map(filled, cells))
        return self.listed

    def unlisted(self) -> list[str]:
        """List the folder's footage that its manifest does not name, such as files that came later."""
        if self.table.is_new or not self.path.is_dir():
            return []
        files = [row["video"] for row in self.plain_rows(Finder())]
        named = {os.path.normpath(path) for clip in self.clips if files for path in clip.entry.media_files()}
        return [file for file in files if os.path.normpath(self.path / file) not in named]

    def clip(self, index: int, cells: Row, finder: Finder, counts: Counter[str]) -> Clip:
        key, text, problem = json.dumps(filled(cells), sort_keys=True), None, None
        if (entry := self.entries.get(key)) is None:
            entry = self.entries[key] = self.reader.entry(cells, f"row {index + 1}").with_side_files(finder)
            self.folders.update([entry.path.parent] if entry.path else ())
        try:
            text = caption_text(entry.caption_file) if entry.caption_file else None
        except (DataError, OSError) as error:
            problem = str(error)
        place = f"{entry.file} {entry.start}"
        counts.update([key, place])
        return Clip(
            digest(key, text, counts[key]),
            f"{place} {counts[place]}",
            index,
            cells,
            entry,
            text,
            problem or entry.problem,
        )

    def find(self, clip_id: str) -> Clip:
        """Find a clip whose media are asked for. The dataset is read again only if it is unknown."""
        if clip_id not in self.by_id:
            self.read()
        if (clip := self.by_id.get(clip_id)) is None:
            raise Refused("This clip has been changed elsewhere. Load the page again.", 404)
        return clip
