"""Find black bars around a picture. A model that is trained on them learns to draw them."""

from __future__ import annotations

import numpy as np

from h3core.media.clip import Box
from h3core.prepare.footage import Footage

BLACK = 12  # of 255, as for PySceneDetect's fades
THINNEST = 0.02  # of the side
MOST_LIT = 0.02  # the share of a bar's row that noise may light
LOOKS, LONGEST_SIDE = 4, 1920


def bar_widths(brightest: np.ndarray) -> list[tuple[int, int]]:
    """Measure the bars at the top and bottom, and at the left and right, in the brightest value of each pixel.

    Bars come in pairs, and end in a straight line. The dark background of a subject does neither.
    """
    lit, widths = brightest.max(axis=2) > BLACK + 8, []
    if not lit.any():
        return [(0, 0), (0, 0)]
    for rows in (lit, lit.T):
        (inside,) = np.nonzero(rows.mean(axis=1) > MOST_LIT)
        first, last = (int(inside[0]), int(inside[-1])) if len(inside) else (0, len(rows) - 1)
        own, across = (first, len(rows) - 1 - last), rows.any(axis=0).sum()
        inset = min(max(1, len(rows) // 100), (last - first) // 2)
        is_straight = min(rows[first + inset].sum(), rows[last - inset].sum()) > 0.6 * across
        is_pair = min(own) >= THINNEST * len(rows) and abs(own[0] - own[1]) <= 0.03 * len(rows) + 1
        widths.append(own if is_pair and is_straight and across > 0.3 * rows.shape[1] else (0, 0))
    return widths


def has_dark_sides(brightest: np.ndarray) -> bool:
    return any(map(any, bar_widths(brightest)))


def brightest_pixels(footage: Footage, times: list[float]) -> np.ndarray:
    images = (footage.images(time, time, 1, LONGEST_SIDE)[0] for time in times)
    brightest = np.array(next(images))
    for image in images:
        np.maximum(brightest, np.asarray(image), out=brightest)
    return brightest


def crop_without_bars(footage: Footage, brightest: np.ndarray) -> Box | None:
    """Find the manifest's `crop` that leaves out the bars, if there are any."""
    assert footage.picture
    (top, bottom), (left, right) = bar_widths(brightest)
    if not (top or left):
        return None
    width, height = int(footage.picture.width), int(footage.picture.height)
    across, down = width / brightest.shape[1], height / brightest.shape[0]
    left, right, top, bottom = (int(np.ceil(n)) for n in (left * across, right * across, top * down, bottom * down))
    return left, top, width - left - right, height - top - bottom
