"""Lay out a line chart, which the report's template draws as SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

Curve = list[tuple[int, float]]  # (step, value)

COLOURS = ("#2b7bba", "#d9822b", "#3a9b52", "#b04fc4", "#d94f6a", "#1fa6a6", "#a08a1f", "#85858f")  # on light and dark
MOST_POINTS = 200
TICKS = 4  # about so many intervals on an axis


class Box(NamedTuple):
    left: int
    right: int
    top: int
    bottom: int


BOX = Box(52, 340, 10, 158)


class Tick(NamedTuple):
    place: float
    label: str


class Line(NamedTuple):
    name: str
    colour: str
    parts: list[list[tuple[float, float]]]  # of points, which are not joined to each other


@dataclass(frozen=True)
class Chart:
    """A chart that is ready to draw. All places are in the picture's own units."""

    title: str
    meaning: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    limits: list[float]  # heights past which a metric is warned of
    best: float | None  # the best step's place


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto places from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def place(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * (value - self.low) / (self.high - self.low), 1)

    def ticks(self, least_interval: float = 0.0) -> list[Tick]:
        """Place ticks at the multiples of 1, 2 or 5 times a power of ten."""
        rough = (self.high - self.low) / TICKS
        power = 10.0 ** math.floor(math.log10(rough))
        interval = min((factor * power for factor in (1, 2, 5, 10)), key=lambda size: abs(math.log(size / rough)))
        interval = max(interval, least_interval)
        first, last = math.ceil(self.low / interval - 1e-9), math.floor(self.high / interval + 1e-9)
        return [Tick(self.place(n * interval), f"{n * interval:,.7g}") for n in range(first, last + 1)]


def chart(
    title: str,
    meaning: str,
    curves: Mapping[str, Sequence[Curve]],
    limits: Sequence[float] = (),
    best: int | None = None,
) -> Chart:
    """Lay out a line for each name in `curves`, which has the parts of its curve."""
    thin = {name: list(map(thinned, parts)) for name, parts in curves.items()}
    steps = [step for parts in curves.values() for part in parts for step, _ in part]
    values = [*(value for parts in thin.values() for part in parts for _, value in part), *limits]
    low, high = min(values), max(values)
    margin = max(0.05 * (high - low), 0.005 * abs(high)) or 1.0  # a flat curve needs a range too
    x = Axis(min(steps), max(max(steps), min(steps) + 1), BOX.left, BOX.right)
    y = Axis(low - margin, high + margin, BOX.bottom, BOX.top)
    lines = [
        Line(name, colour_of(index), [[(x.place(step), y.place(value)) for step, value in part] for part in parts])
        for index, (name, parts) in enumerate(thin.items())
    ]
    best_place = x.place(best) if best is not None and x.low <= best <= x.high else None
    return Chart(title, meaning, lines, x.ticks(1), y.ticks(), [y.place(limit) for limit in limits], best_place)


def colour_of(index: int) -> str:
    """Choose a line's colour. After our own, each turns further round the colour wheel."""
    return COLOURS[index] if index < len(COLOURS) else f"hsl({index * 137 % 360} 55% {40 + index % 3 * 12}%)"


def thinned(curve: Curve) -> list[tuple[float, float]]:
    """Shorten a curve to at most MOST_POINTS, each the mean of an equal stretch."""
    size = -(-len(curve) // MOST_POINTS)
    stretches = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(step for step, _ in part), fmean(value for _, value in part)) for part in stretches]
