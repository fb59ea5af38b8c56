"""What the cache remembers of a dataset, so that it still trains once the footage is gone."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import NamedTuple

from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.items import Item
from h3core.data.sources.entries import Entry
from h3core.errors import DataError
from h3core.files import digest
from h3core.geometry import Geometry

LISTING_VERSION = 2  # 1 has only the digest of the contents in its first line
# These choose among the items or say how to draw them; all other keys decide what the items are.
SELECTION_KEYS = {"caption_dropout", "max_train_samples", "holdout_dataset_name", "holdout_fraction", "strict", "seed"}
SELECTION_KEYS |= {"guide_dropout", "guide_from", "guide_start_frames", "mixed_sizes"}
# These count only when they are set, so that listings which were stored without them stay valid.
LATER_KEYS = {"media", "reference_column", "mask_suffix", "folder_repeats", "reference_sizes"}
LATER_KEYS |= {"inpaint_mask_dir", "guide_dir", "guide_column", "guide_frame", "guide_sound"}
LATER_KEYS |= {"subjects", "audio_track", "pad_sound"}


class Stored(NamedTuple):
    contents: str  # a digest of what the folder or manifest said
    items: list[Item]


def listing_entry(name: str, config: DataConfig, geometry: Geometry, columns: Sequence[str]) -> str:
    settings = {}
    for key in fields(DataConfig):
        value = getattr(config, key.name)
        if key.name not in SELECTION_KEYS and (key.name not in LATER_KEYS or value not in (key.default, [])):
            settings[key.name] = value
    if columns:
        settings["columns"] = list(columns)
    return "listings/" + digest(settings | {"dataset_name": name}, asdict(geometry))


def contents_digest(contents: Sequence[Entry | Item], columns: Sequence[str]) -> str:
    entries = (part for part in contents if isinstance(part, Entry))
    return digest([digest(repr(entry.without_paths()), *map(entry.columns.get, columns)) for entry in entries])


def write_listing(cache: Cache, entry: str, contents: str, items: Sequence[Item]) -> None:
    body = "".join(json.dumps(item.to_plain()) + "\n" for item in items).encode()
    head = {"version": LISTING_VERSION, "contents": contents, "sha256": hashlib.sha256(body).hexdigest()}
    cache.keep_record(cache.path(entry, ".jsonl"), json.dumps(head).encode() + b"\n" + body)


def read_listing(cache: Cache, entry: str) -> Stored | None:
    """Read a stored listing, if there is one. Damage is an error, since a part would look like a smaller dataset."""
    path = cache.path(entry, ".jsonl")
    if not path.exists():
        return None
    first, _, body = path.read_bytes().partition(b"\n")
    try:
        head = json.loads(first)
        if isinstance(head, str):
            head = {"contents": head, "sha256": hashlib.sha256(body).hexdigest()}
        if head["sha256"] != hashlib.sha256(body).hexdigest() or not body.endswith(b"\n"):
            raise ValueError("it is cut short or altered")
        return Stored(head["contents"], [Item.from_plain(json.loads(line)) for line in body.splitlines()])
    except (ValueError, TypeError, KeyError) as error:
        fix = "Restore it, or delete it and put the footage back."
        raise DataError(f"The cache's listing {path} is damaged ({error}). {fix}") from None


def sounds_of_clips(cache: Cache, name: str, items: Sequence[Item]) -> set[str]:
    """Record the sound files beside the clips in `items`, and return all that this dataset's clips ever had."""
    known = set(cache.recall("sidecars", os.path.abspath(name)) or ())
    known |= {os.path.abspath(item.audio_path) for item in items if item.has_video and item.audio_path}
    if known:
        cache.remember("sidecars", os.path.abspath(name), sorted(known))
    return known
