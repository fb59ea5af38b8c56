"""The models and clips that the cases run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Size:
    model: dict[str, Any]  # where it differs from the stock class's defaults, which are the released model's
    clip: tuple[int, int, int]  # frames, height, width
    rank: int
    steps: int  # the first warms up, and is not counted in the seconds

    @property
    def num_layers(self) -> int:
        return int(self.model.get("num_layers", 50))


RELEASED = Size({}, (124, 480, 832), rank=32, steps=4)
SMALL = Size(
    {"num_layers": 4, "num_refiner_layers": 1, "hidden_size": 64, "ffn_dim": 96, "text_dim": 40}
    | {"num_attention_heads": 2, "attention_head_dim": 48, "rope_freq_dim": 6}
    | {"freq_dim": 32, "time_embed_hidden_dim": 56, "time_embed_dim": 44},
    (22, 64, 64),
    rank=4,
    steps=2,
)
