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
from h3core.data.items import GuideItem, Item, forms_by_clip, repeats_in_order
from h3core.data.scan.captions import BLANK
from h3core.files import derive_seed
from h3core.packing import AnyCondition, Condition, Guide, Kind, Text, in_row_order
from h3core.sequence import Conditioning, Sample

__all__ = ["LatentDataset", "Sample"]


class Draw(NamedTuple):
    item: int
    seed: int
    form: float = 0.0  # from 0 up to 1; it picks one of the clip's forms by their shares
    is_late: bool = False


def read_text(cache: Cache, entry: str) -> Text:
    return Text(**cache.read(entry))


def read_latents(cache: Cache, entry: str) -> torch.Tensor:
    return cache.read(entry)["latents"].float()


def read_conditions(cache: Cache, entries: Iterable[tuple[Kind, str | None, str | None]]) -> tuple[Condition, ...]:
    return tuple(
        Condition(kind, *(read_latents(cache, entry) if entry else None for entry in streams))
        for kind, *streams in entries
    )


def read_guide(cache: Cache, frame: int, video: str | None, audio: str | None, audio_latents: int) -> Guide:
    sound = read_latents(cache, audio)[..., :audio_latents] if audio else None
    return Guide(read_latents(cache, video) if video else None, sound, frame)


def guides_of(item: Item, keys: Keys) -> dict[str, Any]:
    """Describe the guides that a plain index gives, and those of each draw, as arguments of `read_guide`."""

    def described(guides: Iterable[GuideItem]) -> list[Any]:
        return [(guide.frame, *keys.guide(guide), guide.audio_latents) for guide in guides]

    draws = [(share, described(item.guides[place] for place in places)) for share, places in item.guide_draws]
    return {"largest": described(item.largest_guides(keys.model.geometry)), "draws": draws}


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
            "inpaint_mask": [keys.inpaint_mask(item) for item in items],
            "guides": [json.dumps(guides_of(item, keys)) if item.guides else None for item in items],
            "has_audio": [item.has_audio for item in items],
            "has_video": [item.has_video for item in items],
            "group": [item.group for item in items],
            "repeats": repeats_in_order(items),
            "columns": [json.dumps(item.columns) for item in items],
        }
        self.table = datasets.Dataset(pa.table(columns), fingerprint="latents")
        self.forms = {  # under each clip's first form: the place and the shares of each
            first: [(place, form) for place in places if (form := items[place].form)]
            for first, places in forms_by_clip(items).items()
            if items[first].form
        }
        late = (first for first, own in self.forms.items() if any(form.late_share for _, form in own))
        self.late_clips = {first: items[first].repeats for first in late}

    def __len__(self) -> int:
        return len(self.table)

    def form_of(self, draw: Draw) -> int:
        """Find the place of the form that a draw picks."""
        place, reached = draw.item, 0.0
        if draw.is_late and 0 < len(self.late_clips) < len(self.forms):
            rng = random.Random(derive_seed(draw.seed, "late clip"))
            (place,) = rng.choices(list(self.late_clips), list(self.late_clips.values()))
        for own_place, form in self.forms.get(place, ()):
            if (share := form.late_share if draw.is_late else form.share) and reached <= draw.form:
                place = own_place
            reached += share
        return place

    def __getitem__(self, index: int | Draw) -> Sample:
        """A plain index gives the first caption and the most conditions. A `Draw` picks them by its seed."""
        item, seed = (self.form_of(index), index.seed) if isinstance(index, Draw) else (index, index)
        row, rng, cache = self.table[item], random.Random(seed), self.cache
        variants, choice, dropped = json.loads(row["variants"]), 0, False
        variant = next(variant for variant in variants if variant["share"])
        if isinstance(index, Draw):
            dropped, choice = rng.random() < self.caption_dropout, rng.randrange(len(row["captions"]))
            (variant,) = rng.choices(variants, [variant["share"] for variant in variants])
        guides = json.loads(row["guides"]) if row["guides"] else {"largest": [], "draws": []}
        chosen = guides["largest"]
        if isinstance(index, Draw) and guides["draws"]:
            ((_, chosen),) = rng.choices(guides["draws"], [share for share, _ in guides["draws"]])
        conditions: list[AnyCondition] = [read_guide(cache, *guide) for guide in chosen]
        conditions += read_conditions(cache, variant["conditions"])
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
            conditions=in_row_order(conditions),
            blank=blank,
            mask=cache.read(row["mask"])["weights"] if row["mask"] else None,
            columns=json.loads(row["columns"]),
            unshown=unshown,
            inpaint_mask=cache.read(row["inpaint_mask"])["weights"] if row["inpaint_mask"] else None,
        )
