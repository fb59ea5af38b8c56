"""Find black bars around a picture. A model that is trained on them learns to draw them."""

from __future__ import annotations

import numpy as np

from h3core.media.clip import Box
from h3core.prepare.footage import Footage
from h3core.prepare.pauses import runs

BLACK = 18  # of 255; a wrong colour range lifts black to 16
THINNEST = 0.02  # of the side
LOOKS, LONGEST_SIDE = 4, 1920


def is_black(picture: np.ndarray, thumbnail: np.ndarray) -> bool:
    """Whether a picture is black but for noise. Its `thumbnail` averages that away."""
    return bool(thumbnail.max() <= BLACK and picture.max() <= 3 * BLACK)


def bar_widths(brightest: np.ndarray) -> list[tuple[int, int]]:
    """Measure the bars at the top and bottom, and at the left and right, in the brightest value of each pixel.

    Bars come in pairs, and end in a straight line. The dark background of a subject does neither.
    """
    lit, widths = brightest.max(axis=2) > BLACK + 2, []
    for rows in (lit, lit.T):
        shares, step = rows.sum(axis=1) / max(1, rows.sum(axis=1).max()), max(2, len(rows) // 100)
        # The picture is the longest stretch of lit rows. A logo or a subtitle may lie in a bar.
        first, end = max(runs(shares > 0.5), key=lambda run: run[1] - run[0], default=(0, len(rows)))
        own = first, len(rows) - end
        is_pair = min(own) >= max(step, THINNEST * len(rows)) and end - first > 0.2 * len(rows)
        is_bar = is_pair and max(shares[first - step], shares[end - 1 + step]) < 0.2 and rows.mean(axis=1).max() > 0.3
        widths.append(own if is_bar and max(shares[:first].mean(), shares[end:].mean()) < 0.25 else (0, 0))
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
