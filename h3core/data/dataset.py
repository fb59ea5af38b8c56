"""Cached items as training samples."""

from __future__ import annotations

import json
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from h3core.data.cache.keys import Keys
from h3core.data.cache.store import Cache
from h3core.data.items import Item
from h3core.data.scan.captions import BLANK
from h3core.packing import Condition, Kind, Text
from h3core.sequence import Conditioning, Sample

__all__ = ["LatentDataset", "Sample"]


class Draw(NamedTuple):
    item: int
    seed: int


def read_text(cache: Cache, entry: str) -> Text:
    return Text(**cache.read(entry))


def read_latents(cache: Cache, entry: str) -> torch.Tensor:
    return cache.read(entry)["latents"].float()


def read_conditions(cache: Cache, entries: Iterable[tuple[Kind, str | None, str | None]]) -> tuple[Condition, ...]:
    return tuple(
        Condition(kind, *(read_latents(cache, entry) if entry else None for entry in streams))
        for kind, *streams in entries
    )


def variants_of(item: Item, keys: Keys, with_blank: bool) -> list[dict[str, Any]]:
    return [
        {
            "share": share,
            "conditions": [(source.kind, *keys.condition(source)) for source in sources],
            "texts": keys.texts(item, sources),
            "blank": keys.text(BLANK, sources) if with_blank and share else None,
        }
        for sources, share in item.variants().items()
    ]


class LatentDataset(torch.utils.data.Dataset[Sample]):
    """`table` is a `datasets.Dataset` of captions and cache entries. Tensors are read one sample at a time."""

    def __init__(self, items: Sequence[Item], keys: Keys, caption_dropout: float = 0.0, blank: bool = False) -> None:
        import datasets  # a second of start-up that `plan` and `check` can do without

        self.cache, self.caption_dropout = keys.cache, caption_dropout
        columns = {
            "file": [item.file.encode(errors="replace").decode() for item in items],
            "captions": [item.captions for item in items],
            "variants": [json.dumps(variants_of(item, keys, blank or bool(caption_dropout))) for item in items],
            "video": [keys.video(item) for item in items],
            "audio": [keys.audio(item) for item in items],
            "mask": [keys.mask(item) for item in items],
            "has_audio": [item.has_audio for item in items],
            "has_video": [item.has_video for item in items],
            "group": [item.group for item in items],
            "repeats": [item.repeats for item in items],
            "columns": [json.dumps(item.columns) for item in items],
        }
        self.table = datasets.Dataset(pa.table(columns), fingerprint="latents")

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int | Draw) -> Sample:
        """A plain index gives the first caption and the most conditions. A `Draw` picks them by its seed."""
        item, seed = index if isinstance(index, Draw) else (index, index)
        row, rng, cache = self.table[item], random.Random(seed), self.cache
        variants, choice, dropped = json.loads(row["variants"]), 0, False
        variant = next(variant for variant in variants if variant["share"])
        if isinstance(index, Draw):
            dropped, choice = rng.random() < self.caption_dropout, rng.randrange(len(row["captions"]))
            (variant,) = rng.choices(variants, [variant["share"] for variant in variants])
        blank = read_text(cache, variant["blank"]) if variant["blank"] else None
        unshown = None
        if not variants[0]["share"] and not dropped:  # it is never drawn, and is there for a component
            text = read_text(cache, variants[0]["texts"][choice])
            unshown = Conditioning(text, read_conditions(cache, variants[0]["conditions"]))
        return Sample(
            file=row["file"],
            caption=BLANK if dropped else row["captions"][choice],
            video=read_latents(cache, row["video"]),
            audio=read_latents(cache, row["audio"]),
            text=blank if dropped and blank else read_text(cache, variant["texts"][choice]),
            has_audio=row["has_audio"],
            seed=seed,
            has_video=row["has_video"],
            conditions=read_conditions(cache, variant["conditions"]),
            blank=blank,
            mask=cache.read(row["mask"])["weights"] if row["mask"] else None,
            columns=json.loads(row["columns"]),
            unshown=unshown,
        )
