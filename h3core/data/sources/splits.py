"""Choose a split of a dataset whose files lie in folders such as `train/` and `test/`."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

from h3core.config.schema import UnsetText
from h3core.data.config import DataConfig
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import fold
from h3core.data.sources.unused import some_of
from h3core.errors import DataError

logger = logging.getLogger(__name__)

# The names that `datasets` accepts for each split.
TRAIN = ("train", "training")
SPLITS = (TRAIN, ("validation", "valid", "val", "dev"), ("test", "testing", "eval", "evaluation"))
SLICE = re.compile(r"\[.*?\]")


def folder_names(split: str) -> list[str]:
    """List the names of the folders that a split such as `train+validation` asks for."""
    if isinstance(split, UnsetText):
        return [split]
    parts = [fold(part.strip()) for part in SLICE.sub("", split).split("+")]
    return [*parts, *(name for names in SPLITS if set(names) & set(parts) for name in names if name not in parts)]


def split_folders(root: Path, entries: Sequence[Entry], names: set[str]) -> list[tuple[str, str] | None]:
    """Find each entry's innermost folder that has one of the `names`, as its path from `root` and that name."""

    places = [os.path.dirname(os.path.abspath(entry.path or root)) for entry in entries]
    chains = {place: folders_beside(root, Path(place)) for place in dict.fromkeys(places)}  # many files share one
    folded = {folder: fold(folder.name) for chain in chains.values() for folder in chain}
    exact = {folder: name for folder, name in folded.items() if name in names}
    words = {folder: set(re.split(r"[-._ 0-9]+", name)) & names for folder, name in folded.items()}
    found = {folder: min(own) for folder, own in words.items() if own} | exact
    if len({split for split in SPLITS for name in found.values() if name in split}) < 2:
        found = exact  # `train_videos` is a split beside `test_videos`, but `train_station` alone is none
    splits = {folder: (Path(os.path.relpath(folder, root)).as_posix(), name) for folder, name in found.items()}
    nearest = {place: next(filter(None, map(splits.get, chain)), None) for place, chain in chains.items()}
    return [nearest[place] for place in places]


def folders_beside(root: Path, folder: Path) -> list[Path]:
    """List a folder and its parents, up to the first that contains `root`."""
    return [own for own in (folder, *folder.parents) if own.anchor == root.anchor and not root.is_relative_to(own)]


def in_split(name: str, entries: Sequence[Entry], config: DataConfig) -> tuple[list[Entry], list[Entry]]:
    """Divide the entries of a folder or a manifest into those of `dataset_split` and the others."""
    split, root, is_held_out = config.dataset_split, Path(os.path.abspath(name)), name != config.dataset_name
    root = root if (is_folder := root.is_dir()) else root.parent
    folders = split_folders(root, entries, set(folder_names(split)).union(*SPLITS))
    present = dict(filter(None, folders))
    listed = some_of([f"{folder}/" for folder in present])
    if isinstance(split, UnsetText):
        held_out = os.path.abspath(config.holdout_dataset_name or root)
        others = [
            folder
            for folder, kind in present.items()
            if kind not in TRAIN and os.path.abspath(root / folder) != held_out
        ]
        if others and not is_held_out:
            fix = "To train on one alone, set it, as in `dataset_split: train`."
            logger.warning("dataset_split is not set, so all the splits in %s are read: %s. %s", name, listed, fix)
        return list(entries), []
    if SLICE.search(split):
        logger.warning("The slice in dataset_split has no effect on %s. Set max_train_samples instead.", name)

    chosen: set[str | None] = set()
    for part in SLICE.sub("", split).split("+"):
        own: set[str | None] = {folder for folder, kind in present.items() if kind in folder_names(part)}
        if not own and present and None in folders and "train" in folder_names(part):
            own = {None}
        if not own and present and is_folder and not is_held_out:
            raise DataError(
                f"{name} has no folder for the dataset_split {part!r}. It has {listed}; choose one of them."
            )
        chosen |= own
    if not chosen:  # a held-out set, or a manifest that the user picked, need not have the split
        warn_of_no_effect(name, config)
        return list(entries), []
    is_kept = [
        bool(entry.problem) or (folder and folder[0]) in chosen for entry, folder in zip(entries, folders, strict=True)
    ]
    return list(compress(entries, is_kept)), list(compress(entries, (not kept for kept in is_kept)))


def warn_of_no_effect(name: str, config: DataConfig) -> None:
    """Say that a dataset without splits is read whole. As in `datasets`, such data is the split `train`."""
    if name == config.dataset_name and config.dataset_split not in TRAIN:
        logger.warning(
            "dataset_split has no effect: %s has no split %r, so all of it is read.", name, config.dataset_split
        )
