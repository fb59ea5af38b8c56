"""Read what version 1 of `prepare`'s folder stored, so that its rows and the user's corrections are kept."""

from __future__ import annotations

from pathlib import Path

from h3core.data.scan.captions import own_captions
from h3core.files import digest
from h3core.media.frames import frame_files
from h3core.prepare.footage import Footage
from h3core.prepare.options import Options
from h3core.prepare.rows import MANIFEST, Memory, Row

NOTE = (
    "An earlier h3core wrote this row, and checked less. It is kept, since you may have approved it. To have all rows "
    f"written again, delete {MANIFEST}."
)


def written_rows(destination: Path) -> dict[str, list[Row]]:
    return Memory(destination, version=1).get("written") or {}


def finished_rows(destination: Path, cell: str, footage: Footage, options: Options) -> list[Row] | None:
    """Find a file's rows with their notes, if nothing has changed since version 1 wrote them."""
    memory, entry = Memory(destination, version=1), footage.entry
    if not memory.folder.is_dir() or not (destination / MANIFEST).exists():
        return None
    if len(options.words) > 1 or options.audio_track or options.crop_bars or footage.subtitle_file:
        return None
    files = [file for path in entry.media_files() for file in (frame_files(path) if path.is_dir() else [path])]
    version = digest(entry.file, [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    settings = {key: getattr(options, key) for key in ("frames", "speech_model", "describe_model", "language", "style")}
    rows = memory.get(
        ("rows", cell, version, own_captions(entry), settings | {"trigger": next(iter(options.words), None)})
    )
    return rows and [row | {"notes": [*row["notes"], NOTE]} for row in rows]
