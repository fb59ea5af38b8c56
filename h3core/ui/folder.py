"""The folder that the page shows, and the datasets, configs and runs in it."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from h3core.data.sources.folder import FOLDER_MANIFESTS, MEDIA_SUFFIXES, is_hidden
from h3core.engine.output.marker import RUN_MARKER
from h3core.engine.output.requests import LOCK_FILE
from h3core.errors import H3Error
from h3core.files import NO_DATA, PREPARED, in_number_order, read_json, write_json
from h3core.reporting.run_log import LOG_FILE

STATE = ".h3core-ui"
STATE_VERSION = 1
DEPTH = 4  # of the subfolders that are searched
OTHER_PROGRAMS = {"pyvenv.cfg", "package.json", "folder_paths.py"}  # a venv, a web project, ComfyUI


class Refused(H3Error):
    """A request that the page does not carry out. `more` is for the page's script."""

    def __init__(self, message: str, status: int = 400, **more: Any) -> None:
        super().__init__(message)
        self.status, self.more = status, more


@dataclass
class Listed:
    """A folder that is a dataset, or footage for one."""

    name: str
    files: int
    captions: int
    has_manifest: bool = False
    is_prepared: bool = False


@dataclass
class Found:
    datasets: list[Listed] = field(default_factory=list)
    configs: list[Path] = field(default_factory=list)  # any YAML file
    runs: list[Path] = field(default_factory=list)


def changed_at(path: Path) -> float:
    """When a file was last written, or 0 if it is missing."""
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.state = self.root / STATE / f"v{STATE_VERSION}"

    def has(self, path: Path) -> bool:
        """Whether a path is in the folder, wherever its links lead."""
        return "\0" not in str(path) and path.resolve().is_relative_to(self.root)

    def inside(self, name: str | Path) -> Path:
        if not self.has(path := self.root / name):
            raise Refused(f"{name} is outside {self.root}, the only folder that this page works in.", 403)
        return path.resolve()

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def remembered(self) -> dict[str, str]:
        """What the user last typed into the forms, such as ComfyUI's folder."""
        return dict(read_json(self.state / "remembered.json") or {})

    def remember(self, **values: str) -> None:
        write_json(self.state / "remembered.json", self.remembered() | values)

    def search(self) -> Found:
        found = Found()
        found.datasets = self.visit(self.root, 0, found)
        return found

    def visit(self, path: Path, depth: int, found: Found) -> list[Listed]:
        """Add a folder's runs and configs to `found`, and return its datasets. The first of them contains the rest."""
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError:
            return []
        names = {entry.name for entry in entries}
        if RUN_MARKER in names or {LOCK_FILE, LOG_FILE} <= names:
            found.runs.append(path)
            return []
        if depth and (NO_DATA in names or names & OTHER_PROGRAMS):
            return []
        # A name that is not valid text cannot stand in an address.
        shown = [e for e in entries if not is_hidden(e.name) and e.name.encode(errors="replace").decode() == e.name]
        suffixes = [os.path.splitext(entry.name)[1].lower() for entry in shown]
        yamls = (entry for entry, suffix in zip(shown, suffixes, strict=True) if suffix in (".yaml", ".yml"))
        found.configs += [Path(entry.path) for entry in yamls if entry.is_file(follow_symlinks=False)]
        folders = sorted((e for e in shown if e.is_dir(follow_symlinks=False)), key=lambda e: in_number_order(e.name))
        subfolders = (self.visit(Path(entry.path), depth + 1, found) for entry in folders if depth < DEPTH)
        inner = list(filter(None, subfolders))
        below = [one for listed in inner for one in listed]
        count, has_manifest = sum(suffix in MEDIA_SUFFIXES for suffix in suffixes), bool(names & {*FOLDER_MANIFESTS})
        files = count + sum(first.files for first, *_ in inner)
        captions = suffixes.count(".txt") + sum(first.captions for first, *_ in inner)
        own = Listed(self.name_of(path), files, captions, has_manifest, PREPARED in names)
        if depth and (count or has_manifest):
            return [own, *(one for one in below if one.has_manifest)]
        # A folder of folders may be one dataset, with a subject in each, or may just collect several.
        may_be_one = depth and len(inner) > 1 and not any(one.has_manifest for one in below)
        return [own, *below] if count or has_manifest or may_be_one else below
