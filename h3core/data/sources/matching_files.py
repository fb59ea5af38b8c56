"""Find a clip's keyframes, references, guides and masks in the folders that have them under its name."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from h3core.data.config import DataConfig
from h3core.data.items import Item
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import MEDIA_SUFFIXES, PICTURE_SUFFIXES, Finder, fold, walk
from h3core.data.sources.unused import Unused, unused_files
from h3core.errors import ConfigError, DataError
from h3core.files import in_number_order

logger = logging.getLogger(__name__)


class Folder:
    """Finds the files for a clip. For `sub/a.mp4`: `sub/a.*` and those in `sub/a/`, or else `a.*` and those in `a/`."""

    def __init__(self, key: str, name: str, suffixes: set[str]) -> None:
        if not (folder := Path(name)).is_dir():
            raise ConfigError(key, f"{name} is not a folder.")
        self.key, self.name = key, name
        self.files: dict[str, list[Path]] = defaultdict(list)
        for file in sorted(walk(folder, suffixes), key=lambda file: (len(file.parts), in_number_order(file.name))):
            relative = file.relative_to(folder)
            for stem in (relative.with_suffix(""), relative.parent):
                self.files[stem.as_posix()].append(file)
        self.spellings: dict[str, list[str]] = defaultdict(list)
        for stem_name in self.files:
            self.spellings[fold(stem_name)].append(stem_name)

    def all_for(self, entry: Entry) -> list[Path]:
        name = PurePosixPath(entry.file)
        stems = [(name.parent / name.stem).as_posix(), name.stem]
        stems += [self.spellings[key][0] for key in map(fold, stems) if len(self.spellings.get(key, ())) == 1]
        return next(filter(None, map(self.files.get, stems)), [])

    def one_for(self, entry: Entry) -> Path | None:
        files = self.all_for(entry)
        if len(files) > 1:
            raise DataError(f"{self.key} has both {files[0]} and {files[1]} for it; remove one")
        return files[0] if files else None


def single_folders(config: DataConfig) -> dict[str, Folder]:
    names = {role: getattr(config, f"{role}_dir") for role in ("first_frame", "last_frame", "mask", "inpaint_mask")}
    return {role: Folder(f"{role}_dir", name, PICTURE_SUFFIXES) for role, name in names.items() if name}


def reference_folders(config: DataConfig) -> list[Folder]:
    return [Folder(f"reference_dirs.{index}", name, MEDIA_SUFFIXES) for index, name in enumerate(config.reference_dirs)]


def guide_folders(config: DataConfig) -> list[Folder]:
    return [Folder("guide_dir", config.guide_dir, MEDIA_SUFFIXES)] if config.guide_dir else []


def unmatched_companions(entries: Sequence[Entry], config: DataConfig) -> dict[str, Unused]:
    """List the files that belong to no entry, for each folder of keyframes, references or masks."""
    unmatched = {}
    for folder in (*single_folders(config).values(), *reference_folders(config), *guide_folders(config)):
        root = Path(folder.name)
        files = list(walk(root, None))
        used = [file for entry in entries for file in (*folder.all_for(entry), *entry.media_files())]
        reason = f"files in {folder.key} that are not a picture or sound named like a clip; rename them"
        unmatched[folder.name] = unused_files(root, files, used, dict.fromkeys(files, reason))
    return unmatched


def with_companions(contents: Sequence[Entry | Item], config: DataConfig) -> list[Entry | Item]:
    """Add the matching files to the entries. The manifest wins, and what the task cannot use is dropped."""
    singles, folders, finder = single_folders(config), reference_folders(config), Finder()
    guides = guide_folders(config)
    unused = {"first_frame": "fl2va", "last_frame": "fl2va", "references": "ref2va"}
    unused = {role: task for role, task in unused.items() if task != config.task}

    def complete(entry: Entry) -> Entry:
        try:
            files: dict[str, Any] = {role: getattr(entry, role) or f.one_for(entry) for role, f in singles.items()}
        except DataError as error:
            return replace(entry, problem=str(error))
        if entry.path and not entry.mask and not files.get("mask"):
            files["mask"] = finder.mask(entry.path, config.mask_suffix)
        files["references"] = entry.references or tuple(file for folder in folders for file in folder.all_for(entry))
        files["guides"] = entry.guides or tuple(file for folder in guides for file in folder.all_for(entry))
        if guides and not files["guides"]:
            return replace(entry, problem=f"guide_dir has no file of its name; add one to {config.guide_dir}")
        if entry.guide_frame is not None and not files["guides"]:
            return replace(entry, problem="it has a guide_frame, but no guide; give it one, or empty that cell")
        files["guide_frame"] = config.guide_frame if entry.guide_frame is None else entry.guide_frame
        files["guide_sound"] = config.guide_sound
        files |= {role: getattr(Entry(""), role) for role in unused}
        return replace(entry, **files, reference_sounds=entry.reference_sounds if files["references"] else ())

    entries = [part for part in contents if isinstance(part, Entry) and not part.problem]
    for role, task in unused.items():
        if any(getattr(entry, role) for entry in entries):
            logger.warning("The column %s is not used. Set task: %s to train with it.", role, task)
    for role, folder in singles.items():
        bare = [entry.file for entry in entries if not getattr(entry, role) and not folder.all_for(entry)]
        if bare and len(bare) == len(entries):
            raise ConfigError(folder.key, f"no file in {folder.name} is named like a clip, such as {bare[0]}.")
        if bare:
            instead = "are trained without a mask" if "mask" in role else "use their own frame"
            logger.warning("%d files, such as %s, have no match in %s and %s.", len(bare), bare[0], folder.key, instead)
    if config.mask_suffix and entries and not any(e.path and finder.mask(e.path, config.mask_suffix) for e in entries):
        raise ConfigError("mask_suffix", f"no picture is named like a clip with {config.mask_suffix!r} at its end.")
    return [complete(part) if isinstance(part, Entry) and not part.problem else part for part in contents]
