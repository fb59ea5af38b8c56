"""Routing processors: which rows pass through a range of blocks."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from h3core.custom_modules.processors.base import Processor
from h3core.errors import ConfigError
from h3core.packing import PackedLayout


class RoutingProcessor(Processor):
    """Chooses the target video's rows that pass through `blocks`: the first and the last, both included.

    The other video rows skip those blocks and rejoin unchanged. A guide that covers the whole clip loses the same
    rows. Text, sound and other conditions always pass. Routing applies in training only, and never to a still.
    A subclass defines `forward`.
    """

    def __init__(self, blocks: Sequence[int] = (2, 46)) -> None:
        super().__init__()
        if len(blocks) != 2 or not 0 <= blocks[0] <= blocks[1]:
            raise ConfigError("blocks", f"expected [first, last], counted from 0 and both included, got {blocks!r}.")
        self.blocks = (blocks[0], blocks[1])

    def forward(
        self, hidden_states: torch.Tensor, layout: PackedLayout, generator: torch.Generator
    ) -> torch.Tensor | None:
        """Return the distinct indices, below `layout.video_rows`, of the video rows that pass; None for all.

        It runs once in each pass, before the first of `blocks`, whose input is `hidden_states`: (batch, rows, hidden).
        `generator` is on the CPU and starts from the same state in all passes of a sample.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `forward`.")


class RandomRouting(RoutingProcessor):
    """A random `share` of the target video's rows skips `blocks`, as in TREAD (arXiv 2501.04765)."""

    splits = True

    def __init__(self, share: float = 0.5, blocks: Sequence[int] = (2, 46)) -> None:
        super().__init__(blocks)
        if not 0 <= share < 1:
            raise ConfigError("share", f"is the share of skipped rows, so must be at least 0 and below 1, got {share}.")
        self.share = share

    def forward(
        self, hidden_states: torch.Tensor, layout: PackedLayout, generator: torch.Generator
    ) -> torch.Tensor | None:
        passing = max(1, layout.video_rows - round(self.share * layout.video_rows))
        return torch.randperm(layout.video_rows, generator=generator, device="cpu")[:passing]
