"""Turn each entry into items, or into the reason why it has none."""

from __future__ import annotations

import logging
import os
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.items import Item
from h3core.data.scan.captions import captions_of
from h3core.data.scan.shaping import SHAPING_VERSION, Shaping, shape
from h3core.data.sources.entries import Entry
from h3core.errors import DataError
from h3core.geometry import Geometry
from h3core.media.clip import DECODING_VERSION
from h3core.media.container import is_image
from h3core.media.picture import media_stamp
from h3core.reporting.console import progress

logger = logging.getLogger(__name__)

BATCH = 64


def inspect_all(
    contents: Sequence[Entry | Item], config: DataConfig, geometry: Geometry, cache: Cache
) -> list[list[Item] | str]:
    """Return each part's items, or the reason why it has none."""
    results: list[list[Item] | str] = [""] * len(contents)

    def work(index: int) -> None:
        try:
            # Each window is shuffled on its own, along with the same window of the group's other files.
            first, items = index // config.pair_sampler_group_size, inspect(contents[index], config, geometry, cache)
            results[index] = [replace(item, group=first + n * len(contents)) for n, item in enumerate(items)]
        except DataError as error:
            results[index] = str(error)

    # Each process takes the files in its own order and finds the others' results in the cache, so they share the work.
    own_random = random.Random()
    turn = {part.file: own_random.random() for part in contents}
    order = sorted(range(len(contents)), key=lambda index: turn[contents[index].file])
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool, progress("Checking files", len(order)) as bar:
        for start in range(0, len(order), BATCH):
            for _ in pool.map(work, order[start : start + BATCH]):
                bar.update()
    return results


def inspect(part: Entry | Item, config: DataConfig, geometry: Geometry, cache: Cache) -> list[Item]:
    if isinstance(part, Item):
        return [inspect_latents(part, config)]
    if part.problem or part.path is None:
        raise DataError(part.problem)
    if config.task == "ref2va" and not part.references:
        raise DataError("it has no reference; list one under `references`, or add one with its name to reference_dirs")
    if part.audio_path and is_image(part.path):
        fix = "To train on the sound, list it in a row of its own."
        logger.warning("%s is a still, so its sound %s is not used. %s", part.file, part.audio_path, fix)
        part = replace(part, audio_path=None)
    for file in part.media_files():
        if not os.path.exists(file):
            raise DataError(f"{file} does not exist; paths are relative to the manifest")
        if not os.path.isfile(file) and not (file == part.path and os.path.isdir(file)):
            raise DataError(f"{file} is not a file")
        if not os.access(file, os.R_OK):
            raise DataError(f"{file} cannot be read; change its permissions")
    captions, shaping = captions_of(part, config), Shaping.of(part, config, geometry)
    roles = [file is None for file in (part.audio_path, part.first_frame, part.last_frame, part.mask)]
    roles += [file is None for file in part.reference_sounds] + [part.sound_alone]
    later = [len(part.guides), part.guide_frame, part.guide_sound] if part.guides or part.inpaint_mask else []
    key = (DECODING_VERSION, SHAPING_VERSION, [*map(media_stamp, part.media_files())], roles, asdict(shaping), *later)
    items = map(Item.from_plain, cache.memoised("items", key, lambda: [i.to_plain() for i in shape(part, shaping)]))
    repeats = part.repeats or config.repeats
    return [replace(item, file=part.file, captions=captions, repeats=repeats, columns=part.columns) for item in items]


def inspect_latents(row: Item, config: DataConfig) -> Item:
    if config.task != "t2va" or config.companion_dirs() or config.mask_suffix or config.guide_from:
        raise DataError("it is a row of latents, but keyframes, references, guides and masks need the original footage")
    if not config.all_subjects() and (row.captions[0].strip() or config.default_caption is None):
        return replace(row, repeats=config.repeats)
    captions = captions_of(Entry(row.file, captions=tuple(filter(str.strip, row.captions))), config)
    text_id = row.text_id if captions == row.captions else None  # a changed caption needs the text encoder
    return replace(row, captions=captions, text_id=text_id, repeats=config.repeats)
