"""Find dissolves and fades, which change too little from frame to frame to count as a cut.

In a dissolve the middle frame is a blend of an earlier and a later picture that have no edges in common. Movement
does not look like that, and a change of light keeps its edges.
"""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Sequence

import numpy as np

RATE = 12  # pictures that are looked at in a second
REACHES = (2, 4, 6, 9, 12, 18, 27, 40)  # pictures before and after the middle one
DIFFERENT = 25.0  # the root mean square difference, of 255, from which two pictures are different ones
BLEND = 0.33  # how far the middle may be from the blend, as a share of that difference; a cut gives 0.5
FLAT = 5.0  # the deviation of a picture of one colour, such as a fade ends in
SAME_EDGES = 0.4  # their correlation
LARGEST_STEP = 0.4  # of the way from one picture to the other
SLOWEST_FADE, LONGEST_FADE = 0.25, 4.0  # the share by which the brightness grows in a second, and seconds
OTHER_COLOURS = 45.0  # the `palette_distance` within two seconds that deserves a note


def rms(difference: np.ndarray) -> float:
    return float(np.sqrt(np.vdot(difference, difference) / difference.size))


def centred(picture: np.ndarray) -> np.ndarray:
    return np.asarray(picture - picture.mean(axis=(0, 1)))


def palette_distance(one: np.ndarray, other: np.ndarray) -> float:
    """Compare two pictures' colours wherever they are, so that movement does not count."""
    sorted_one, sorted_other = (np.sort(picture.reshape(-1, 3), axis=0) for picture in (one, other))
    return float(np.abs(sorted_one - sorted_other).mean())


def has_blended_edges(first: np.ndarray, middle: np.ndarray, last: np.ndarray) -> bool:
    """Whether the outer pictures have different edges, and the middle one has both faintly. Movement does not."""
    one, between, other = (
        np.concatenate([np.diff(own, axis=n).ravel() for n in (0, 1)]) for own in (first, middle, last)
    )
    if max(rms(one), rms(other)) < 1:  # two plain colours
        return True
    if min(rms(one), rms(other)) > 1 and np.vdot(one, other) / one.size > SAME_EDGES * rms(one) * rms(other):
        return False
    blended, sharp = rms((one + other) / 2) ** 2, (rms(one) ** 2 + rms(other) ** 2) / 2
    return rms(between) ** 2 < blended + 0.4 * (sharp - blended)


class TransitionFinder:
    """Takes a video's thumbnails in order, and keeps only the last few seconds of them."""

    def __init__(self) -> None:
        self.recent: deque[tuple[float, np.ndarray]] = deque(maxlen=2 * max(REACHES) + 1)
        self.spans: list[tuple[float, float]] = []  # of the transitions, which may overlap
        self.drifts: list[tuple[float, float]] = []  # where the colours change for whatever reason
        self.count = 0

    def add(self, time: float, picture: np.ndarray) -> None:
        if self.recent and round(time * RATE) <= round(self.recent[-1][0] * RATE):
            return
        self.recent.append((time, picture))
        self.count += 1
        for reach in (reach for reach in REACHES if 2 * reach < len(self.recent)):
            if span := self.blend_within(reach):
                self.spans.append(span)
        if self.count % (RATE // 2) == 0 and len(self.recent) > 2 * RATE:
            then, earlier = self.recent[-1 - 2 * RATE]
            if palette_distance(earlier, picture) > OTHER_COLOURS:
                self.drifts.append((then, time))

    def blend_within(self, reach: int) -> tuple[float, float] | None:
        """Find the time of a transition whose middle lies `reach` pictures back."""
        first, middle, last = (self.recent[-1 - back][1] for back in (2 * reach, reach, 0))
        change = last - first
        size, miss = rms(change), middle - first - change / 2
        if size < DIFFERENT or rms(miss) > BLEND * size or not has_blended_edges(first, middle, last):
            return None
        # A steady change of exposure would make any movement look like a blend.
        is_flat = min(rms(centred(first)), rms(centred(last))) < FLAT
        if not is_flat and rms(centred(miss)) > BLEND * rms(centred(change)):
            return None
        times, pictures = zip(*list(self.recent)[-1 - 2 * reach :], strict=True)
        progress = np.array([np.vdot(picture - first, change) for picture in pictures]) / np.vdot(change, change)
        if np.abs(np.diff(progress)).max() > LARGEST_STEP:
            return None
        # Movement blurs where it starts and ends, so the straight line through its middle is followed outwards.
        early, late = np.interp([0.25, 0.75], np.maximum.accumulate(progress), times)
        return max(times[0], early - (late - early) / 2), min(times[-1], late + (late - early) / 2)


def fades_around(
    black: Sequence[tuple[float, float]], times: Sequence[float], brightness: Sequence[float]
) -> list[tuple[float, float]]:
    """Find the fades to and from black by each frame's `brightness`. Many of them are no even blend."""

    def fade_from(place: int, step: int) -> tuple[float, float]:
        reached = place
        while 0 <= reached + 2 * step < len(times) and abs(times[reached] - times[place]) < LONGEST_FADE:
            seconds = abs(times[reached + 2 * step] - times[reached])
            if brightness[reached + 2 * step] <= brightness[reached] * (1 + SLOWEST_FADE * seconds):
                break
            reached += step
        return min(times[place], times[reached]), max(times[place], times[reached])

    edges = [
        (bisect.bisect_left(times, time), step) for span in black for time, step in zip(span, (-1, 1), strict=True)
    ]
    fades = (fade_from(place, step) for place, step in edges if 0 < place < len(times))
    return [(start, end) for start, end in fades if end - start > 0.15]
