"""A line chart as inline SVG."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from statistics import fmean

Curve = list[tuple[int, float]]  # (step, value)

COLOURS = ("#1b1b22", "#2b7bba", "#3a9b52", "#d9822b")
LEFT, RIGHT, TOP, BOTTOM = 52, 348, 22, 160
MOST_POINTS = 200


def chart(curves: Mapping[str, Curve], limit: float | None = None) -> str:
    """`limit` is drawn as a dashed line."""
    lines = {name: thinned(curve) for name, curve in curves.items()}
    steps = [step for curve in curves.values() for step, _ in curve]
    values = [value for line in lines.values() for _, value in line] + ([] if limit is None else [limit])
    first, last, low, high = min(steps), max(steps), min(values), max(values)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - first) / (last - first or 1), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low or 1), 1)

    parts = [f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="#bbb"/>']
    parts += [f'<text x="{LEFT - 5}" y="{y(v) + 4}" text-anchor="end">{v:.3g}</text>' for v in {low, high}]
    parts += [f'<text x="{LEFT}" y="{BOTTOM + 15}">step {first}</text>']
    parts += [f'<text x="{RIGHT}" y="{BOTTOM + 15}" text-anchor="end">{last}</text>']
    if limit is not None:
        parts.append(f'<path d="M{LEFT} {y(limit)}H{RIGHT}" stroke="#c0392b" stroke-dasharray="4"/>')
    for index, (colour, (name, line)) in enumerate(zip(COLOURS, lines.items(), strict=False)):
        points = " ".join(f"{x(step)},{y(value)}" for step, value in line)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts += [f'<circle cx="{x(s)}" cy="{y(v)}" r="2.5" fill="{colour}"/>' for s, v in line if len(line) < 30]
        if len(lines) > 1:
            parts.append(f'<text x="{LEFT + 74 * index}" y="12" style="fill:{colour}">{escape(name)}</text>')
    return f'<svg viewBox="0 0 360 180" role="img">{"".join(parts)}</svg>'


def thinned(curve: Curve) -> list[tuple[float, float]]:
    """The means of equal stretches."""
    size = -(-len(curve) // MOST_POINTS)
    stretches = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(step for step, _ in part), fmean(value for _, value in part)) for part in stretches]
