"""Which blocks' plans a trainer's samples run under."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from h3core.custom_modules.memory.recompute import BlockPlan


class SizedPlan(NamedTuple):
    """The blocks' plans for samples of up to so many rows beside their text."""

    media_rows: int
    blocks: list[BlockPlan]


def plan_for_rows(plans: Sequence[SizedPlan], media_rows: int | None) -> list[BlockPlan]:
    """The plan of the smallest size that holds the sample. One of unknown size gets the largest's."""
    holding = [plan for plan in plans if media_rows is not None and media_rows <= plan.media_rows]
    if holding:
        return min(holding, key=lambda plan: plan.media_rows).blocks
    return max(plans, key=lambda plan: plan.media_rows).blocks
