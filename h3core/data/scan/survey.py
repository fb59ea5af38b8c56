"""Go through a dataset without any weights: which items it gives, and which files are unusable and why."""

from __future__ import annotations

import itertools
import logging
import os
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields, replace
from typing import NamedTuple

from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.items import Item
from h3core.data.scan.captions import captions_of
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

logger = logging.getLogger(__name__)

# These choose among the items or say how to draw them; all other keys decide what the items are.
SELECTION_KEYS = {"caption_dropout", "max_train_samples", "holdout_dataset_name", "holdout_fraction", "strict", "seed"}
BATCH = 64


class Skipped(NamedTuple):
    file: str
    reason: str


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


def survey(config: DataConfig, geometry: Geometry, cache: Cache) -> Survey:
    result = Survey()
    result.train = survey_source("dataset_name", config, geometry, cache, result.skipped)
    if config.holdout_dataset_name:
        result.held_out = survey_source("holdout_dataset_name", config, geometry, cache, result.skipped)
        if not result.held_out:
            result.skipped.append(Skipped(config.holdout_dataset_name, "this held-out set has no usable file"))
        result.train = without(result.train, result.held_out)
    elif config.holdout_fraction and result.train:
        result.train, result.held_out = split(result.train, config.holdout_fraction, config.seed or 0)
    result.train = result.train[: config.max_train_samples]
    return result


def without(items: list[Item], held_out: list[Item]) -> list[Item]:
    """The held-out set may lie inside the dataset's folder, or be listed by both manifests."""
    held = {(os.path.realpath(item.path), item.video_id, item.audio_id) for item in held_out}
    kept = [item for item in items if (os.path.realpath(item.path), item.video_id, item.audio_id) not in held]
    if items and not kept:
        raise ConfigError("holdout_dataset_name", "holds all of the dataset. Give other files, or holdout_fraction.")
    if len(kept) < len(items):
        logger.info(
            "%d of the dataset's items are in the held-out set, and are not trained on.", len(items) - len(kept)
        )
    return kept


def split(items: list[Item], fraction: float, seed: int) -> tuple[list[Item], list[Item]]:
    """Whole groups are held out, along with all other cuts of their files, so that nothing leaks."""
    family: dict[int | str, int | str] = {}  # a union-find over groups and files

    def root(node: int | str) -> int | str:
        while (parent := family.setdefault(node, node)) != node:
            family[node] = family[parent]
            node = parent
        return node

    for item in items:
        family[root(item.group)] = root(item.file)
    families = sorted({root(item.file) for item in items}, key=lambda name: digest(seed, name))
    if len(families) < 2:
        raise ConfigError("holdout_fraction", "the dataset has only one file or group. Set it to 0.")
    held = set(families[: min(max(1, round(fraction * len(families))), len(families) - 1)])
    return [i for i in items if root(i.file) not in held], [i for i in items if root(i.file) in held]


def survey_source(key: str, config: DataConfig, geometry: Geometry, cache: Cache, skipped: list[Skipped]) -> list[Item]:
    name = getattr(config, key)
    settings = {f.name: getattr(config, f.name) for f in fields(DataConfig) if f.name not in SELECTION_KEYS}
    if config.media == "all":
        del settings["media"]  # listings that were stored without this key stay valid
    listing = digest(settings | {"dataset_name": name}, asdict(geometry))
    try:
        contents = list_contents(name, config, geometry, cache)
    except DataError:
        if not is_hub_dataset(name) or not cache.path(f"listings/{listing}", ".jsonl").exists():
            raise
        contents = []
    gone = not any(isinstance(part, Item) or part.path is None or os.path.exists(part.path) for part in contents)
    listed = contents_digest(contents)
    stored = cache.read_lines(f"listings/{listing}") if gone else None
    if stored is not None and (next(stored) == listed or not contents):  # a manifest must still say what it said
        logger.warning("The files of %s are gone or out of reach. Using what the cache holds of them.", name)
        return [Item.from_plain(plain) for plain in stored]
    if not contents and not os.path.exists(name):
        raise ConfigError(key, f"{name} does not exist. Give a folder, a manifest or a hub id.")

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


def contents_digest(contents: Sequence[Entry | Item]) -> str:
    entries = (part for part in contents if isinstance(part, Entry))
    return digest([digest(repr(entry.without_paths())) for entry in entries])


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
    return [replace(Item.from_plain(plain), file=part.file, captions=captions, repeats=repeats) for plain in plains]
