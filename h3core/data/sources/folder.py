"""Find a folder's files, and the captions, sound files and masks that lie beside a clip."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from h3core.files import NO_DATA
from h3core.media.container import AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES

PICTURE_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
MEDIA_SUFFIXES = {*PICTURE_SUFFIXES, *AUDIO_SUFFIXES}
CAPTION_SUFFIXES = (".txt", ".caption")
FOLDER_MANIFESTS = ("videos2caption.json", "metadata.csv", "metadata.jsonl", "metadata.json")
SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_NAMES


def walk(
    folder: Path,
    suffixes: Collection[str] | None,
    exclude: Collection[Path | str] = (),
    hidden: list[Path] | None = None,
) -> Iterator[Path]:
    """Yield the files with these suffixes, or all files, in a fixed order.

    Our own pictures and `exclude` are skipped. So are hidden files and folders, which are added to `hidden`.
    """
    seen = set(map(os.path.realpath, exclude)) - {os.path.realpath(folder)}
    for root, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(root)
        if real in seen or (NO_DATA in files and Path(root) != folder):
            folders.clear()
            continue
        seen.add(real)
        if hidden is not None:
            hidden += [Path(root, name) for name in sorted(folders + files) if is_hidden(name)]
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        for name in sorted(files):
            if not is_hidden(name) and (suffixes is None or os.path.splitext(name)[1].lower() in suffixes):
                yield Path(root, name)


def fold(name: str) -> str:
    """Normalise a name's case and accents, so that spellings which Windows or macOS treats as one are equal."""
    return unicodedata.normalize("NFC", name).casefold()


def stems_of(name: str) -> tuple[str, str]:
    """Return the two ways in which a side file's name may start: `a.mp4`, and `a`."""
    return name, os.path.splitext(name)[0]


class Directory:
    """An index of the file names in one folder."""

    def __init__(self, path: Path) -> None:
        try:
            names = sorted(os.listdir(path), reverse=True)  # lower case first
        except (OSError, ValueError):
            names = []
        self.spellings: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self.spellings[fold(name)].append(name)
        pictures = (name for name in names if os.path.splitext(name)[1].lower() in PICTURE_SUFFIXES)
        self.picture_stems = {stem for name in pictures for stem in stems_of(name)}

    @cached_property
    def inner_suffixes(self) -> dict[tuple[str, str], list[str]]:
        index = defaultdict(list)
        for stem, inner, suffix in (name.rsplit(".", 2) for name in self.spellings if name.count(".") > 1):
            index[stem, f".{suffix}"].append(inner)
        return index


class Finder:
    """Finds files under any spelling, so that a dataset reads the same everywhere. It reads a folder once."""

    def __init__(self) -> None:
        self._directories: dict[Path, Directory] = {}

    def directory(self, path: Path) -> Directory:
        if path not in self._directories:
            self._directories[path] = Directory(path)
        return self._directories[path]

    def find(self, path: Path) -> Path | None:
        """Return `path` if it exists, or else the only other spelling of it that does."""
        if os.path.exists(path):
            return path
        parent = None if path.parent == path else self.find(path.parent)
        names = self.directory(parent).spellings.get(fold(path.name), []) if parent else []
        if parent and path.name in names:
            return parent / path.name
        return parent / names[0] if parent and len(names) == 1 else None

    def beside(self, path: Path, endings: Collection[str]) -> Path | None:
        """Find a side file: for `a.mp4`, `a.mp4.txt`, then `a.txt`, then a spelling that is no other picture's."""
        directory, loose = self.directory(path.parent), []
        for stem in stems_of(path.name):
            for ending in endings:
                for name in directory.spellings.get(fold(stem + ending), ()):
                    if not (path.parent / name).is_file():
                        continue
                    if name[: -len(ending)] == stem:
                        return path.parent / name
                    if name[: -len(ending)] not in directory.picture_stems:
                        loose.append(path.parent / name)
        return next(iter(loose), None)

    def inner_suffixes(self, path: Path, suffixes: Collection[str]) -> list[str]:
        """List what stands between a file's stem and one of the `suffixes` in its neighbours: `de` of `a.de.srt`."""
        index = self.directory(path.parent).inner_suffixes
        return sorted({inner for stem in stems_of(path.name) for end in suffixes for inner in index[fold(stem), end]})

    def caption(self, path: Path) -> Path | None:
        return next(filter(None, (self.beside(path, [suffix]) for suffix in CAPTION_SUFFIXES)), None)

    def sound(self, path: Path) -> Path | None:
        return self.beside(path, AUDIO_SUFFIXES)

    def mask(self, path: Path, mask_suffix: str | None) -> Path | None:
        return self.beside(path, [mask_suffix + end for end in sorted(PICTURE_SUFFIXES)]) if mask_suffix else None
