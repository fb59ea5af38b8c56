"""Atomic writes, digests and text files."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypeVar

import chardet

from h3core.errors import DataError

PARTIAL = ".h3core-partial"
NO_DATA = ".h3core-output"  # in a folder of our own pictures, which are not training data
PREPARED = ".h3core-prepare"  # what `h3core prepare` keeps beside its manifest
PREPARED_PAGE = "clips.html"
# Legacy code pages cannot be told apart, and a wrong guess would train on garbled text.
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
RENAME_WAITS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8)  # seconds

Function = TypeVar("Function", bound=Callable[..., Any])


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a folder. It becomes `target` only once it is complete and on disk."""
    if any(
        folder.name.endswith(PARTIAL) for folder in (target, *target.parents)
    ):  # that folder's own rename does it for all
        target.parent.mkdir(parents=True, exist_ok=True)
        yield target
        return
    partial = partial_path(target)
    try:
        yield partial
        finish(partial, target)
    finally:
        remove(partial)


def partial_path(target: Path) -> Path:
    """Return a new hidden path beside `target`, to write to until the content is complete."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL}")


def finish(partial: Path, target: Path) -> None:
    """Wait until a file or a folder is on the disk, and then give it its name."""

    def flush(file: Path) -> None:
        with file.open("r+b") as handle:
            os.fsync(handle.fileno())

    for file in partial.rglob("*") if partial.is_dir() else [partial]:
        if file.is_file():
            until_allowed(flush, file)
    rename(partial, target)


def rename(source: Path, target: Path) -> None:
    """Rename a file or a folder. A file at `target` is replaced."""
    until_allowed(os.replace, source, target)


def until_allowed(action: Callable[..., None], *paths: Path) -> None:
    """Retry `action` for some seconds. On Windows, a virus scanner locks a new file while it reads it."""
    for seconds in RENAME_WAITS:
        try:
            return action(*paths)
        except PermissionError:
            time.sleep(seconds)
    return action(*paths)


def advice_on_writing(error: OSError) -> str:
    """Say what to check when a file cannot be written."""
    if isinstance(error, PermissionError):
        return "Check the folder's permissions, and that no other program, such as a virus scanner, has the file open."
    return "Is the disk full?"


def make_output_folder(folder: Path) -> None:
    """Create a folder that dataset scans skip. One that already has files is the user's, and is not skipped."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / NO_DATA).touch()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with atomic(target) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    """Read one of our own JSON files. Return None if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def digest(*parts: Any) -> str:
    """Hash plain values into a key of 32 hex digits."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def derive_seed(*parts: Any) -> int:
    """Make a seed that depends only on these values, and so is the same on every process and after a resume."""
    return int(digest(*parts)[:15], 16)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: Path) -> list[Any]:
    """Return a stamp that changes with the file. The change time catches a copy that kept its modification time."""
    stat = path.stat()
    return [os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def once_per_file(most: int = 4096) -> Callable[[Function], Function]:
    """Remember the last results of a function of a path, for as long as the file stays as it is."""

    def decorate(function: Any) -> Any:
        @functools.lru_cache(most)
        def slot(*key: Any) -> tuple[threading.Lock, list[Any]]:
            return threading.Lock(), []

        @functools.wraps(function)
        def remembered(path: Path, *arguments: Any) -> Any:
            lock, results = slot(*file_stamp(path), *arguments)
            with lock:  # threads that ask at once wait for the first
                if not results:
                    results.append(function(path, *arguments))
            return results[0]

        return remembered

    return decorate


def is_absolute(path: str) -> bool:
    """Whether a path is absolute on any system. A config may have been written on another one."""
    return PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()


def copy_file(source: Path, target: Path) -> None:
    with atomic(target) as partial:
        shutil.copyfile(source, partial)


def in_number_order(name: str) -> list[str | int]:
    """A sort key that puts `2.png` before `10.png`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def read_text(path: Path, max_bytes: int) -> str:
    """Read a user's text file in UTF-8, -16 or -32, and turn its line ends into `\\n`."""
    if (size := path.stat().st_size) > max_bytes:
        raise DataError(f"{path.name} has {size:,} bytes, over the limit of {max_bytes:,}; shorten or split it")
    return text_from(path.read_bytes(), path.name)


def text_from(raw: bytes, name: str) -> str:
    """Decode the bytes of a user's text file. Errors call the file by `name`."""
    sample = raw * 5 if len(raw) < 10 else raw  # chardet needs ten bytes
    encoding = chardet.detect(
        sample, include_encodings=UNICODE, no_match_encoding="utf-8", empty_input_encoding="utf-8"
    )["encoding"]
    try:
        text = raw.decode(encoding or "utf-8").rstrip("\0\x1a")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(f"{name} is not UTF-8 or UTF-16 text (line {line}); save it as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{name} has a NUL character in line {line}; remove it, or save the file as UTF-8")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
