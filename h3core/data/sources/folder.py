"""Find a folder's media, and the captions and sound files that lie beside them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from h3core.files import NO_DATA
from h3core.media.container import AUDIO_SUFFIXES


def walk(folder: Path, suffixes: Collection[str], exclude: Collection[Path | str] = ()) -> Iterator[Path]:
    """Files with these suffixes, in a fixed order. Hidden files, our own pictures and `exclude` are passed over."""
    seen = set(map(os.path.realpath, exclude)) - {os.path.realpath(folder)}
    for root, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(root)
        if real in seen or (NO_DATA in files and Path(root) != folder):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        for name in sorted(files):
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in suffixes:
                yield Path(root, name)


def beside(path: Path, suffixes: Collection[str]) -> Path | None:
    """For `a.mp4`: `a.mp4.txt`, or else `a.txt`; in lower, upper or title case."""
    stems = (os.fspath(path), os.path.splitext(path)[0])
    names = (stem + form for stem in stems for end in suffixes for form in (end, end.upper(), end.title()))
    return next((Path(name) for name in names if os.path.isfile(name)), None)


def sound_beside(path: Path) -> Path | None:
    return beside(path, AUDIO_SUFFIXES)
