"""Recognise a run's folder, also after it was copied or moved."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from h3core.engine.output.home import read_home
from h3core.files import read_json

logger = logging.getLogger(__name__)

RUN_MARKER = ".h3core"
HUB_COMMITS = "hub_commits"  # a key of the marker, and of a checkpoint's state


def read_record(file: Path) -> dict[str, Any]:
    """Read a JSON mapping. The result is empty if the file is missing or damaged."""
    record = read_json(file) if file.is_file() else None
    return record if isinstance(record, dict) else {}


def recorded_place(folder: Path) -> str | None:
    """Find the `output_dir` under which the run in `folder` last ran, by its marker or else by a checkpoint."""
    place = read_record(folder / RUN_MARKER).get("output_dir")
    for file in () if place else sorted(folder.glob("checkpoints/step-*/state.json"), key=os.path.getmtime):
        if isinstance(identity := read_record(file).get("identity"), dict):
            place = identity.get("output_dir")
    return place if isinstance(place, str) else None


def is_run_folder(folder: Path) -> bool:
    """Tell whether h3core wrote this folder. A copy often lacks the hidden marker, so our checkpoints count too."""
    return (folder / RUN_MARKER).exists() or recorded_place(folder) is not None


def in_its_place(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """If `path` is the config.yaml of a run that was copied or moved, point its paths to the new place.

    An `output_dir` that somebody has changed in the file is kept.
    """
    folder, written = Path(os.path.abspath(path)).parent, values.get("output_dir")
    if path.name != "config.yaml" or not isinstance(written, str) or not is_run_folder(folder):
        return values
    if written != (recorded_place(folder) or written) or (os.path.exists(written) and folder.samefile(written)):
        return values
    logger.info("This run has moved from %s, and continues in %s.", written, folder)
    moved: dict[str, Any] = follow(values, written, folder)
    return read_home(folder).restore(moved) | {"output_dir": str(folder)}


def follow(value: Any, old: str, new: Path) -> Any:
    """Replace each missing path with the same relative path from the run's new place, if that exists."""
    if isinstance(value, dict):
        return {key: follow(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [follow(item, old, new) for item in value]
    is_gone = isinstance(value, str) and os.path.isabs(value) and not os.path.exists(value)
    if is_gone and Path(value).drive == Path(old).drive:
        there = os.path.normpath(new / os.path.relpath(value, old))
        return there if os.path.exists(there) else value
    return value
