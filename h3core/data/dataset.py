"""Cached items as training samples."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import torch

from h3core.data.cache import Cache
from h3core.data.captions import BLANK
from h3core.data.items import Item
from h3core.data.keys import Keys
from h3core.packing import Text

__all__ = ["LatentDataset", "Sample"]


@dataclass(frozen=True)
class Sample:
    """One clip or still with one caption, as normalised float32 latents on the host."""

    file: str
    caption: str
    video: torch.Tensor  # (channels, latent frames, height, width)
    audio: torch.Tensor  # (2, channels, latents)
    text: Text
    has_audio: bool  # if not, `audio` is encoded silence and must get no loss
    seed: int  # for this draw's noise


class Draw(NamedTuple):
    item: int
    seed: int


def read_text(cache: Cache, entry: str) -> Text:
    return Text(**cache.read(entry))


class LatentDataset(torch.utils.data.Dataset[Sample]):
    """`table` is a `datasets.Dataset` of captions and cache entries. Tensors are read one sample at a time."""

    def __init__(self, items: Sequence[Item], keys: Keys, caption_dropout: float = 0.0) -> None:
        import datasets  # a second of start-up that `plan` and `check` can do without

        self.cache, self.caption_dropout = keys.cache, caption_dropout
        self.blank = keys.text(BLANK) if caption_dropout else ""
        columns = {
            "file": [item.file.encode(errors="replace").decode() for item in items],
            "captions": [item.captions for item in items],
            "texts": [keys.texts(item) for item in items],
            "video": [keys.video(item) for item in items],
            "audio": [keys.audio(item) for item in items],
            "has_audio": [item.has_audio for item in items],
            "group": [item.group for item in items],
            "repeats": [item.repeats for item in items],
        }
        self.table = datasets.Dataset(pa.table(columns), fingerprint="latents")

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int | Draw) -> Sample:
        """A plain index gives the first caption. A `Draw` picks one by its seed, or drops it."""
        item, seed = index if isinstance(index, Draw) else (index, index)
        row, rng = self.table[item], random.Random(seed)
        choices = list(zip(row["captions"], row["texts"], strict=True))
        caption, text = choices[0]
        if isinstance(index, Draw):
            caption, text = (BLANK, self.blank) if rng.random() < self.caption_dropout else rng.choice(choices)
        video, audio = (self.cache.read(row[kind])["latents"].float() for kind in ("video", "audio"))
        return Sample(row["file"], caption, video, audio, read_text(self.cache, text), row["has_audio"], seed)
