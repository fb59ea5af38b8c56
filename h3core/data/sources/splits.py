"""Choose a split of a dataset whose files lie in folders such as `train/` and `test/`."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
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


def in_split(name: str, entries: Sequence[Entry], config: DataConfig) -> tuple[list[Entry], list[Entry]]:
    """Divide a folder's entries into those of `dataset_split` and the others."""
    split, wanted, root = config.dataset_split, set(folder_names(config.dataset_split)), Path(os.path.abspath(name))
    known = wanted.union(*SPLITS)

    def split_folder(entry: Entry) -> Path | None:
        path = Path(os.path.abspath(entry.path or root))
        inside = reversed(path.relative_to(root).parents) if path.is_relative_to(root) else ()
        return next((folder for folder in inside if fold(folder.name) in known), None)

    folders = list(map(split_folder, entries))
    present = list(dict.fromkeys(filter(None, folders)))
    names = some_of([f"{folder.as_posix()}/" for folder in present])
    if isinstance(split, UnsetText):
        held_out = Path(os.path.abspath(config.holdout_dataset_name or root))
        if name == config.dataset_name and any(fold(f.name) not in TRAIN and root / f != held_out for f in present):
            fix = "To train on one alone, set it, as in `dataset_split: train`."
            logger.warning("dataset_split is not set, so all the splits in %s are read: %s. %s", name, names, fix)
        return list(entries), []
    if SLICE.search(split):
        logger.warning("The slice in dataset_split has no effect on %s. Set max_train_samples instead.", name)

    chosen: set[Path | None] = {folder for folder in present if fold(folder.name) in wanted}
    if not chosen and (not present or name != config.dataset_name):  # a held-out set need not have the split
        warn_of_no_effect(name, config)
        return list(entries), []
    if not chosen and "train" in wanted and None in folders:
        chosen = {None}
    if not chosen:
        raise DataError(f"{name} has no folder for the dataset_split {split!r}. It has {names}; choose one of them.")
    pairs = list(zip(entries, folders, strict=True))
    kept = [entry for entry, folder in pairs if folder in chosen or entry.problem]
    return kept, [entry for entry, folder in pairs if folder not in chosen and not entry.problem]


def warn_of_no_effect(name: str, config: DataConfig) -> None:
    """Say that a dataset without splits is read whole. As in `datasets`, such data is the split `train`."""
    if name == config.dataset_name and config.dataset_split not in TRAIN:
        logger.warning(
            "dataset_split has no effect: %s has no split %r, so all of it is read.", name, config.dataset_split
        )
