"""List what is in the cache: its own files by kind, and the entries that a dataset's items use."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from h3core.data.cache.keys import Keys
from h3core.data.cache.store import Cache
from h3core.data.conditions import Prompt
from h3core.data.items import Item
from h3core.data.sources import fastvideo

LATENT_KINDS = ("video", "audio", "text", "mask", "generated")
RECORD_KINDS = ("listings", "prompts", "encoders", "sidecars", "items", "digests", "uses")
SHARDED_NAME = re.compile(r"(?P<shard>[0-9a-f]{2})/(?P=shard)[0-9a-f]{30}\.(parquet|jsonl?)")
MEDIA_NAME = re.compile(r"[0-9a-f]{32}\.(png|media|parquet)")


class File(NamedTuple):
    kind: str
    path: Path
    size: int

    @property
    def entry(self) -> str:
        return f"{self.kind}/{self.path.stem}"


def own_files(cache: Cache) -> Iterator[File]:
    """List the files that are named and placed like our cache files. Links are neither followed nor listed."""
    for kind in (*LATENT_KINDS, "media", *RECORD_KINDS):
        folder, pattern = cache.root / kind, MEDIA_NAME if kind == "media" else SHARDED_NAME
        if folder.is_symlink():
            continue
        for root, _, names in os.walk(folder):
            for path in (Path(root, name) for name in names):
                if pattern.fullmatch(path.relative_to(folder).as_posix()) and not path.is_symlink():
                    yield File(kind, path, path.stat().st_size)


def entries_of(item: Item, keys: Keys) -> set[str]:
    """List the entries that training reads for an item, except the blank prompt."""
    entries = {keys.video(item), keys.audio(item), keys.mask(item), keys.inpaint_mask(item)}
    entries.update(entry for guide in item.guides for entry in keys.guide(guide))
    for sources in item.variants():
        entries.update(keys.texts(item, sources))
        entries.update(entry for source in sources for entry in keys.condition(source))
    if item.row is not None:
        entries.update(fastvideo.entries_of(item, keys))
    return {entry for entry in entries if entry}


def entries_of_prompt(prompt: Prompt, keys: Keys) -> set[str]:
    conditions = (entry for source in prompt.conditions for entry in keys.condition(source))
    return {keys.text(*prompt), *filter(None, conditions)}


def record_uses(items: Iterable[Item], keys: Keys) -> None:
    """Record which entries each dataset uses, so that `h3core cache` can list them by dataset."""
    by_dataset: dict[str, set[str]] = defaultdict(set)
    for item in items:
        if item.dataset:
            by_dataset[item.dataset] |= entries_of(item, keys)
    for dataset, entries in by_dataset.items():
        known = keys.cache.recall("uses", dataset) or {"entries": []}
        keys.cache.remember("uses", dataset, {"dataset": dataset, "entries": sorted({*entries, *known["entries"]})})


def entries_by_dataset(files: Iterable[File]) -> dict[str, set[str]]:
    uses = {}
    for file in files:
        if file.kind == "uses":
            try:
                record = json.loads(file.path.read_bytes())
                uses[record["dataset"]] = set(record["entries"])
            except (ValueError, TypeError, KeyError):
                continue  # its entries then show as nobody's
    return uses
