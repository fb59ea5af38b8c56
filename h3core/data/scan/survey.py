"""Go through a dataset without any weights: which items it gives, and which files are unusable and why."""

from __future__ import annotations

import itertools
import logging
import os
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields, replace

from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.items import Item
from h3core.data.scan.captions import captions_of
from h3core.data.scan.selection import Skipped, in_whole_groups, split, without
from h3core.data.scan.shaping import Shaping, shape
from h3core.data.sources.companions import with_companions
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import sound_beside
from h3core.data.sources.listing import is_hub_dataset, is_still, list_contents
from h3core.errors import ConfigError, DataError
from h3core.files import digest, file_stamp
from h3core.geometry import Geometry
from h3core.media.clip import DECODING_VERSION
from h3core.media.container import is_image, is_sound
from h3core.reporting.console import progress

__all__ = ["Skipped", "Survey", "survey"]

logger = logging.getLogger(__name__)

# These choose among the items or say how to draw them; all other keys decide what the items are.
SELECTION_KEYS = {"caption_dropout", "max_train_samples", "holdout_dataset_name", "holdout_fraction", "strict", "seed"}
BATCH = 64


@dataclass
class Survey:
    train: list[Item] = field(default_factory=list)
    held_out: list[Item] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def require_usable(self, config: DataConfig) -> None:
        listing = "".join(f"\n  {file}: {reason}" for file, reason in self.skipped)
        if not self.train and config.media != "all":
            mend = "Add some, or remove this trainer or its `media` key."
            raise DataError(f"{config.dataset_name} has no usable {config.media}. {mend}{listing}")
        if not self.train:
            raise DataError(f"{config.dataset_name} has no usable clip or still.{listing}")
        if self.skipped and config.strict:
            raise DataError(f"{config.dataset_name} has unusable files, and strict is on:{listing}")
        if self.skipped:
            logger.warning("Leaving out %d of the files in %s:%s", len(self.skipped), config.dataset_name, listing)


def survey(config: DataConfig, geometry: Geometry, cache: Cache, columns: Sequence[str] = ()) -> Survey:
    """Scan a trainer's datasets. `columns` are the manifest's further columns that the trainer reads."""
    size, skipped, held_out = config.pair_sampler_group_size, list[Skipped](), []
    train = survey_source("dataset_name", config, geometry, cache, skipped, columns)
    train = in_whole_groups(train, size, skipped)
    if config.holdout_dataset_name:
        held_out = survey_source("holdout_dataset_name", config, geometry, cache, skipped, columns)
        train = without(train, held_out)
        held_out = in_whole_groups(held_out, size, skipped)
        if not held_out:
            skipped.append(Skipped(config.holdout_dataset_name, "this held-out set has no usable file"))
    elif config.holdout_fraction and train:
        train, held_out = split(train, config.holdout_fraction, config.seed or 0)
    return Survey(in_whole_groups(train[: config.max_train_samples], size, skipped), held_out, skipped)


def survey_source(
    key: str, config: DataConfig, geometry: Geometry, cache: Cache, skipped: list[Skipped], columns: Sequence[str]
) -> list[Item]:
    name = getattr(config, key)
    settings = {f.name: getattr(config, f.name) for f in fields(DataConfig) if f.name not in SELECTION_KEYS}
    if config.media == "all":
        del settings["media"]  # listings that were stored without this key stay valid
    if columns:
        settings["columns"] = list(columns)
    listing = digest(settings | {"dataset_name": name}, asdict(geometry))
    try:
        contents = list_contents(name, config, geometry, cache)
    except DataError:
        if not is_hub_dataset(name) or not cache.path(f"listings/{listing}", ".jsonl").exists():
            raise
        contents = []
    gone = not any(isinstance(part, Item) or part.path is None or os.path.exists(part.path) for part in contents)
    listed = contents_digest(contents, columns)
    stored = cache.read_lines(f"listings/{listing}") if gone else None
    if stored is not None and (next(stored) == listed or not contents):  # a manifest must still say what it said
        logger.warning("The files of %s are gone or out of reach. Using what the cache holds of them.", name)
        return [Item.from_plain(plain) for plain in stored]
    if not contents and not os.path.exists(name):
        raise ConfigError(key, f"{name} does not exist. Give a folder, a manifest or a hub id.")

    check_columns(name, contents, columns)
    if config.media != "all":
        contents = [part for part in contents if is_still(part) == (config.media == "stills")]
    items, contents = [], with_companions(contents, config)
    for part, result in zip(contents, inspect_all(contents, config, geometry, cache), strict=True):
        if isinstance(result, str):
            skipped.append(Skipped(part.file, result))
        else:
            items += result
    if items:
        cache.write_lines(f"listings/{listing}", itertools.chain([listed], (item.to_plain() for item in items)))
    if config.default_caption is None and (bare := sum(item.captions == (config.trigger_word,) for item in items)):
        logger.warning("%d of the %d items in %s have no caption but the trigger word.", bare, len(items), name)
    return items


def contents_digest(contents: Sequence[Entry | Item], columns: Sequence[str]) -> str:
    entries = (part for part in contents if isinstance(part, Entry))
    return digest([digest(repr(entry.without_paths()), *map(entry.columns.get, columns)) for entry in entries])


def check_columns(name: str, contents: Sequence[Entry | Item], used: Sequence[str]) -> None:
    """Name the further columns that the trainer does not read, and those that it reads in vain."""
    present = dict.fromkeys(column for part in contents for column in part.columns)
    if unused := [column for column in present if column not in used]:
        mend = "docs/data.md has the names that are read; a trainer of your own lists others in `uses_columns`."
        logger.warning("These columns of %s are not used: %s. %s", name, ", ".join(unused), mend)
    if missing := [column for column in used if column not in present]:
        logger.warning("The trainer reads these columns, which %s does not have: %s.", name, ", ".join(missing))


def inspect_all(
    contents: Sequence[Entry | Item], config: DataConfig, geometry: Geometry, cache: Cache
) -> list[list[Item] | str]:
    """Each part's items, or why it has none."""
    results: list[list[Item] | str] = [""] * len(contents)

    def work(index: int) -> None:
        try:
            # Each window is shuffled on its own, along with the same window of the group's other files.
            first, items = index // config.pair_sampler_group_size, inspect(contents[index], config, geometry, cache)
            results[index] = [replace(item, group=first + n * len(contents)) for n, item in enumerate(items)]
        except DataError as error:
            results[index] = str(error)

    # Each process goes in its own order and finds the others' results in the cache, so they share the work.
    order = random.Random().sample(range(len(contents)), len(contents))
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool, progress("Checking files", len(order)) as bar:
        for start in range(0, len(order), BATCH):
            for _ in pool.map(work, order[start : start + BATCH]):
                bar.update()
    return results


def inspect(part: Entry | Item, config: DataConfig, geometry: Geometry, cache: Cache) -> list[Item]:
    if isinstance(part, Item):
        if config.task != "t2va" or config.mask_dir:
            raise DataError("it is a row of latents, and keyframes, references and masks need the footage")
        if not config.trigger_word and (part.captions[0].strip() or config.default_caption is None):
            return [replace(part, repeats=config.repeats)]
        captions = captions_of(Entry(part.file, captions=tuple(filter(str.strip, part.captions))), config)
        text_id = part.text_id if captions == part.captions else None  # a changed caption needs the text encoder
        return [replace(part, captions=captions, text_id=text_id, repeats=config.repeats)]
    if part.problem or part.path is None:
        raise DataError(part.problem)
    path = part.path
    if config.task == "ref2va" and not part.references:
        raise DataError("it has no reference; list one under `references`, or put one of its name in reference_dirs")
    if part.audio_path and is_image(path):
        logger.warning(
            "%s is a still, so its sound %s is not used. Give that a row of its own.", part.file, part.audio_path
        )
    audio_path = path if is_sound(path) else None if is_image(path) else part.audio_path or sound_beside(path)
    part = replace(part, audio_path=audio_path)
    files = [file for file in (path, audio_path, *part.companions()) if file]
    for file in files:
        if not os.path.isfile(file):
            raise DataError(f"{file} does not exist; paths are relative to the manifest")
        if not os.access(file, os.R_OK):
            raise DataError(f"{file} may not be read; change its permissions")
    captions, shaping = captions_of(part, config), Shaping.of(part, config, geometry)
    roles = [file is None for file in (audio_path, part.first_frame, part.last_frame, part.mask)]
    key = (DECODING_VERSION, [file_stamp(file) for file in files], roles, asdict(shaping))
    plains = cache.memoised("items", key, lambda: [item.to_plain() for item in shape(part, shaping)])
    repeats = part.repeats or config.repeats
    items = map(Item.from_plain, plains)
    return [replace(item, file=part.file, captions=captions, repeats=repeats, columns=part.columns) for item in items]
