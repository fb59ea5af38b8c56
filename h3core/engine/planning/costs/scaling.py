"""Work out the costs of a pass from those of one that was traced at another size. It is quick, and approximate."""

from __future__ import annotations

from collections.abc import Sequence

from h3core.engine.planning.costs.tracing import Cost, StepCosts


def scaled(cost: Cost, factor: float) -> Cost:
    """Scale a cost to `factor` times the rows. Attention grows with their square, and all else in proportion."""
    attention = round(cost.attention_flops * factor**2)
    flops = round((cost.flops - cost.attention_flops) * factor) + attention
    return Cost(round(cost.kept * factor), round(cost.peak * factor), flops, attention, round(cost.int8_flops * factor))


def scaled_step(traced: StepCosts, factor: float, block_factors: Sequence[float]) -> StepCosts:
    """Scale each block by its own factor, and what comes before and after them by `factor`."""
    pairs = zip(traced.blocks, block_factors, strict=True)
    blocks = [{keep: scaled(cost, own) for keep, cost in block.items()} for block, own in pairs]
    return StepCosts(scaled(traced.before, factor), scaled(traced.after, factor), blocks, traced.first_trained)
