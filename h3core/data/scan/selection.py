"""Choose among a dataset's items: whole groups, and those that are held out."""

from __future__ import annotations

import logging
from collections import Counter
from typing import NamedTuple

from h3core.data.items import Item
from h3core.errors import ConfigError
from h3core.files import digest

logger = logging.getLogger(__name__)


class Skipped(NamedTuple):
    file: str
    reason: str


def in_whole_groups(items: list[Item], size: int, skipped: list[Skipped]) -> list[Item]:
    """The items whose group has all its members. The others are added to `skipped`."""
    members = Counter(item.group for item in items)
    kept = []
    for item in items:
        count = members[item.group]
        if count >= size:
            kept.append(item)
            continue
        where = f"from {item.cut.start:.2f} s on, " if item.cut.start else ""
        reason = f"its group has only {count} of {size} members, and is left out whole; mend or add the rest"
        skipped.append(Skipped(item.file, where + reason))
    return kept


def content_of(item: Item) -> str | None:
    """The same for every copy of a file that is cut alike."""
    return item.video_id if item.has_video else item.audio_id or item.captions[0]


def without(items: list[Item], held_out: list[Item]) -> list[Item]:
    """The held-out set may lie inside the dataset's folder, be listed by both manifests, or hold copies."""
    held = set(map(content_of, held_out))
    kept = [item for item in items if content_of(item) not in held]
    if items and not kept:
        raise ConfigError("holdout_dataset_name", "holds all of the dataset. Give other files, or holdout_fraction.")
    if len(kept) < len(items):
        logger.info(
            "%d of the dataset's items are in the held-out set, and are not trained on.", len(items) - len(kept)
        )
    return kept


def split(items: list[Item], fraction: float, seed: int) -> tuple[list[Item], list[Item]]:
    """Whole groups are held out, with all other cuts and all copies of their files, so that nothing leaks."""
    family: dict[int | str, int | str] = {}  # a union-find over groups and files

    def root(node: int | str) -> int | str:
        while (parent := family.setdefault(node, node)) != node:
            family[node] = family[parent]
            node = parent
        return node

    for item in items:
        family[root(item.group)] = root(item.file)
    first_file: dict[str | None, str] = {}
    for item in items:
        family[root(item.file)] = root(first_file.setdefault(content_of(item), item.file))
    families = sorted({root(item.file) for item in items}, key=lambda name: digest(seed, name))
    if len(families) < 2:
        raise ConfigError("holdout_fraction", "the dataset has only one file or group. Set it to 0.")
    held = set(families[: min(max(1, round(fraction * len(families))), len(families) - 1)])
    train = [item for item in items if root(item.file) not in held]
    held_out = [item for item in items if root(item.file) in held]
    if len(held_out) / len(items) > max(2 * fraction, fraction + 0.1):
        logger.warning(
            "holdout_fraction is %g, but %d of the %d items (%.0f%%) are held out, since a file is held out whole. "
            "Set it to 0, or list a few clips in holdout_dataset_name.",
            *(fraction, len(held_out), len(items), 100 * len(held_out) / len(items)),
        )
    return train, held_out
