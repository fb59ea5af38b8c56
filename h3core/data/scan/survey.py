"""Go through a dataset without any weights: which items it gives, and which files are unusable and why."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from h3core.data.cache.store import Cache
from h3core.data.config import MAX_EPOCH, DataConfig
from h3core.data.items import Item
from h3core.data.scan import listings, review
from h3core.data.scan.inspection import inspect_all
from h3core.data.scan.prompt_list import prompt_items
from h3core.data.scan.selection import Skipped, in_whole_groups, split, without
from h3core.data.sources.entries import SHARD_COLUMNS, Entry
from h3core.data.sources.listing import Contents, is_hub_dataset, is_still, list_contents
from h3core.data.sources.matching_files import unmatched_companions, with_companions
from h3core.data.sources.unused import HIDDEN, Unused, describe_unused
from h3core.errors import ConfigError, DataError
from h3core.geometry import Geometry
from h3core.media.container import is_sound

__all__ = ["Skipped", "Survey", "survey"]

logger = logging.getLogger(__name__)

ORPHAN = "it is the sound of a clip that is gone; remove it, or rename it to train it as sound alone"


@dataclass
class Survey:
    """The items that a trainer's datasets give, and the files that give none."""

    train: list[Item] = field(default_factory=list)
    held_out: list[Item] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def require_usable(self, config: DataConfig) -> None:
        """Refuse a dataset that cannot be trained. Otherwise, warn about what is left out and what does not fit."""
        listing = "".join(f"\n  {file}: {reason}" for file, reason in self.skipped)
        if not self.train and config.media != "all":
            fix = "Add some, or remove this trainer or its `media` key."
            raise DataError(f"{config.dataset_name} has no usable {config.media}. {fix}{listing}")
        if not self.train:
            raise DataError(f"{config.dataset_name} has no usable clip or still.{listing}")
        if self.skipped and config.strict:
            raise DataError(f"{config.dataset_name} has unusable files, and strict is on. Fix or remove them:{listing}")
        if (epoch := sum(item.repeats for item in self.train)) > MAX_EPOCH:
            fix = "Lower the repeats; only their ratios matter."
            raise DataError(f"{config.dataset_name} has {epoch:,} samples an epoch; the limit is {MAX_EPOCH:,}. {fix}")
        if self.skipped:
            logger.warning("Leaving out %d of the files in %s:%s", len(self.skipped), config.dataset_name, listing)
        review.report_use([*self.train, *self.held_out], config)
        review.report_misfits([*self.train, *self.held_out], config)


def survey(
    config: DataConfig, geometry: Geometry, cache: Cache, columns: Sequence[str] = (), *, most_names: int | None = 8
) -> Survey:
    """Scan a trainer's datasets, and warn of the files and columns that are not used.

    `columns` are the manifest's further columns that the trainer reads. A warning lists `most_names` files of a kind.
    """
    scan = Scan(config, geometry, cache, columns, most_names)
    size, skipped, held_out = config.pair_sampler_group_size, scan.skipped, []
    train = in_whole_groups(scan.items_of("dataset_name"), size, skipped)
    if config.holdout_dataset_name:
        held_out = scan.items_of("holdout_dataset_name")
        train = without(train, held_out)
        held_out = in_whole_groups(held_out, size, skipped)
        if not held_out:
            skipped.append(Skipped(config.holdout_dataset_name, "this held-out set has no usable file"))
    elif config.holdout_fraction and train:
        train, held_out = split(train, config.holdout_fraction, config.seed or 0)
    if scan.entries:
        for folder, unused in unmatched_companions(scan.entries, config).items():
            scan.name_unused(folder, unused)
    return Survey(in_whole_groups(train[: config.max_train_samples], size, skipped), held_out, skipped)


def in_dataset(items: Sequence[Item], name: str) -> list[Item]:
    dataset = name if is_hub_dataset(name) else os.path.abspath(name)
    return [replace(item, dataset=dataset) for item in items]


@dataclass
class Scan:
    """Reads a trainer's datasets one after the other."""

    config: DataConfig
    geometry: Geometry
    cache: Cache
    columns: Sequence[str]
    most_names: int | None
    skipped: list[Skipped] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)

    def items_of(self, key: str) -> list[Item]:
        """The items of the dataset that the config names under `key`."""
        config, cache, name = self.config, self.cache, getattr(self.config, key)
        listing = listings.listing_entry(name, config, self.geometry, self.columns)
        if cache.bundle and (stored := listings.read_listing(cache, listing)):
            return stored.items if config.media == "prompts" else in_dataset(stored.items, name)
        if cache.bundle and not os.path.exists(name) and not is_hub_dataset(name):
            problem = f"the bundle has no data of {name} for these settings, such as this size or trigger word."
            raise ConfigError(key, f"{problem} Change them back, or bundle the run again where the footage is.")
        if config.media == "prompts":
            if items := prompt_items(name, key, config, self.skipped):
                listings.write_listing(cache, listing, "", items)
            return items
        contents = self.list_or_nothing(name, listing)
        parts, orphans = self.without_orphans(contents, name, listing)
        parts = [part.leaving_columns(self.columns) if isinstance(part, Entry) else part for part in parts]
        listed = listings.contents_digest(parts, self.columns)
        gone = not any(isinstance(part, Item) or part.path is None or os.path.exists(part.path) for part in parts)
        stored = listings.read_listing(cache, listing) if gone else None
        if stored and (stored.contents == listed or not parts):  # a manifest must still say what it said
            logger.warning("The files of %s are gone or cannot be reached, so their cached copies are used.", name)
            return in_dataset(stored.items, name)
        if not parts and not os.path.exists(name):
            raise ConfigError(key, f"{name} does not exist. Give a folder, a manifest or a hub id.")

        self.skipped += [Skipped(entry.file, ORPHAN) for entry in orphans]
        self.entries += [part for part in parts if isinstance(part, Entry)]
        self.name_unused(name, contents.unused)
        self.name_columns(name, parts)
        items = self.inspect(parts)
        if items:
            listings.write_listing(cache, listing, listed, items)
        if contents.is_plain_folder:
            listings.sounds_of_clips(cache, name, items)
        words_alone = {(word,) for word in config.trigger_words()}
        if config.default_caption is None and (bare := sum(item.captions in words_alone for item in items)):
            logger.warning("%d of the %d items in %s have only the trigger word as caption.", bare, len(items), name)
        return in_dataset(items, name)

    def list_or_nothing(self, name: str, listing: str) -> Contents:
        try:
            return list_contents(name, self.config, self.geometry, self.cache)
        except DataError:
            if is_hub_dataset(name) and self.cache.path(listing, ".jsonl").exists():
                return Contents()
            raise

    def without_orphans(self, contents: Contents, name: str, listing: str) -> tuple[list[Entry | Item], list[Entry]]:
        """Separate out the sound files whose clips were deleted. In a folder they would look like sound alone."""
        sounds = [part for part in contents.parts if isinstance(part, Entry) and part.path and is_sound(part.path)]
        if not contents.is_plain_folder or not sounds:
            return list(contents.parts), []
        stored = listings.read_listing(self.cache, listing)
        known = listings.sounds_of_clips(self.cache, name, stored.items if stored else [])
        orphans = [entry for entry in sounds if entry.path and os.path.abspath(entry.path) in known]
        names = {entry.file for entry in orphans}
        return [part for part in contents.parts if part.file not in names], orphans

    def inspect(self, parts: Sequence[Entry | Item]) -> list[Item]:
        config, items = self.config, []
        if config.media != "all":
            parts = [part for part in parts if is_still(part) == (config.media == "stills")]
        parts = with_companions(parts, config)
        for part, result in zip(parts, inspect_all(parts, config, self.geometry, self.cache), strict=True):
            if isinstance(result, str):
                self.skipped.append(Skipped(part.file, result))
            else:
                items += result
        return items

    def name_unused(self, where: str, unused: Unused) -> None:
        if unused:
            level = logging.INFO if set(unused) == {HIDDEN} else logging.WARNING
            logger.log(level, "%s", describe_unused(where, unused, self.most_names))

    def name_columns(self, name: str, parts: Sequence[Entry | Item]) -> None:
        """Warn about columns that the trainer does not read, and about those that it reads but the data lacks."""
        present = dict.fromkeys(column for part in parts for column in part.columns)
        if unused := [column for column in present if column not in (*self.columns, *SHARD_COLUMNS)]:
            keys = "video_column, caption_column, audio_column, reference_column or guide_column"
            fix = f"To use one, set {keys}, or rename it as in docs/data.md."
            logger.warning("These columns of %s are not used: %s. %s", name, ", ".join(unused), fix)
        if missing := [column for column in self.columns if column not in present]:
            logger.warning("The trainer reads these columns, which %s does not have: %s.", name, ", ".join(missing))
