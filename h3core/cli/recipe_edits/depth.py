"""Scale a recipe's block ranges, which are written for the released model, to a model of another depth."""

from __future__ import annotations

import math
import os
import re

from h3core.config.recipe import Recipe
from h3core.weights.pretrained import dimensions_of

RELEASED_DEPTH = 50
BLOCKS = re.compile(r"blocks: \[(\d+), (\d+)\]")


def use_depth(recipe: Recipe, base: str) -> list[str]:
    if not BLOCKS.search(str(recipe)):
        return []
    depth = dimensions_of(os.path.expanduser(base)).transformer_config.get("num_layers", RELEASED_DEPTH)
    if depth == RELEASED_DEPTH:
        return []

    def scaled(match: re.Match[str]) -> str:
        first = min(math.ceil(int(match[1]) * depth / RELEASED_DEPTH), depth - 1)
        last = max(first, (int(match[2]) + 1) * depth // RELEASED_DEPTH - 1)
        return f"blocks: [{first}, {last}]"

    for section in (recipe.run, *recipe.trainers):
        section.entries = {key: BLOCKS.sub(scaled, text) for key, text in section.entries.items()}
    return [f"{base} has {depth} blocks, not {RELEASED_DEPTH}, so the recipe's block ranges were scaled to fit."]
