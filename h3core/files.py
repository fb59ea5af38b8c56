"""Atomic writes, digests and text files."""

from __future__ import annotations

import codecs
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from h3core.errors import DataError

PARTIAL = ".h3core-partial"
NO_DATA = ".h3core-output"  # in a folder of our own pictures, which are no training data


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path for a file or a folder, which becomes `target` only once it is whole and on disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL}")
    try:
        yield partial
        for file in partial.rglob("*") if partial.is_dir() else [partial]:
            if file.is_file():
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
        os.replace(partial, target)
    finally:
        remove(partial)


def make_output_folder(folder: Path) -> None:
    """It may lie inside a dataset. One that already holds files is the user's, and stays part of it."""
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
    """One of our own JSON files, or None if it is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def digest(*parts: Any) -> str:
    """A key for plain values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts)[:15], 16)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: Path) -> list[Any]:
    """Changes whenever the file may have. The change time catches a copy that kept its modification time."""
    stat = path.stat()
    return [os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def read_text(path: Path, max_bytes: int) -> str:
    """A user's text file, in UTF-8, -16 or -32, with its line ends made `\\n`."""
    if (size := path.stat().st_size) > max_bytes:
        raise DataError(f"{path.name} has {size:,} bytes, over the limit of {max_bytes:,}; shorten or split it")
    raw = path.read_bytes()
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif (head := raw.rstrip(b"\0")[:1024]).count(0) > len(head) / 8 and len(raw) % 2 == 0:  # UTF-16 without a mark
        encoding = "utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"
    else:
        encoding = "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        # Legacy code pages cannot be told apart, and a wrong guess would train on garbled text.
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path.name} is not UTF-8 or UTF-16 text (line {line}); save it as UTF-8") from None
    if "\0" in (text := text.rstrip("\0\x1a")):
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path.name} has a NUL character in line {line}; remove it, or save the file as UTF-8")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
