"""Find a video's shots: where it cuts, and which parts are black or lie in a transition."""

from __future__ import annotations

import bisect
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from scenedetect import AdaptiveDetector, FrameTimecode

from h3core.geometry import FPS
from h3core.media.colour import to_rgb
from h3core.media.container import best_video, open_media
from h3core.media.video import lead_of, timed_frames
from h3core.prepare.bars import has_dark_sides, is_black
from h3core.prepare.footage import Footage
from h3core.prepare.transitions import TransitionFinder, fades_around, palette_distance, rms

SIZE, THUMBNAIL = (160, 96), (40, 24)  # only colours are compared, so the shape does not matter
SHORTEST_SHOT = 4  # frames of the source
SAME_FRAME = 1.5  # the mean difference, of 255, that compression gives to a repeated frame
LONGEST_HOLD = 0.35  # seconds for which animation repeats a drawing
LONGEST_FLASH = 0.5
SAME_COLOURS = 10.0  # the `palette_distance` of the pictures around a flash

Spans = list[tuple[float, float]]


@dataclass
class Shots:
    """Each time is the first, in seconds, at which `train` would read that frame."""

    cuts: list[float] = field(default_factory=list)
    flashes: list[float] = field(default_factory=list)
    black: Spans = field(default_factory=list)
    transitions: Spans = field(default_factory=list)
    drifts: Spans = field(default_factory=list)  # where the colours change although nothing above was found
    may_have_bars: bool = False

    def unwanted(self) -> Spans:
        return merged([*self.black, *self.transitions])

    def changes(self, seconds: float) -> list[float]:
        """List the times at which a new shot begins, in a video that lasts `seconds`."""
        cuts = [time for time in self.cuts if not any(start < time < end for start, end in self.transitions)]
        black = sorted(time for span in self.black for time in span if 0 < time < seconds)
        middles = [(a + b) / 2 for a, b in self.transitions if not is_within(black, a - 0.3, b + 0.3)]
        return sorted({*cuts, *black, *middles})


class CutFinder:
    """PySceneDetect's adaptive detector, with repeated frames kept from it and its cuts checked for flashes.

    It weighs each change against its neighbours', so a shaking or panning phone makes no cuts. But between repeated
    frames, every movement would stand out.
    """

    def __init__(self) -> None:
        self.detector = AdaptiveDetector(min_scene_len=1)
        self.times: list[float] = []
        self.shown: np.ndarray | None = None  # the last frame that the detector got
        self.shown_at = 0.0
        self.held: list[tuple[int, np.ndarray]] = []
        self.is_still = False
        self.recent: deque[tuple[int, np.ndarray]] = deque()
        self.unchecked: list[int] = []
        self.cuts: list[int] = []
        self.flashes: list[int] = []

    def add(self, time: float, frame: np.ndarray, thumbnail: np.ndarray) -> None:
        number = len(self.times)
        self.times.append(time)
        self.recent.append((number, thumbnail))
        is_same = self.shown is not None and cv2.norm(frame, self.shown, cv2.NORM_L1) < SAME_FRAME * frame.size
        self.is_still = is_same and (self.is_still or time - self.shown_at > LONGEST_HOLD)
        self.held = [*(self.held if is_same else ()), (number, frame)]
        if self.is_still or not is_same:
            self.show(self.held)
            self.held, self.shown, self.shown_at = [], frame, time
        while self.unchecked and time - self.times[self.unchecked[0]] > LONGEST_FLASH:
            self.check(self.unchecked.pop(0))
        while len(self.recent) > 8 and time - self.times[self.recent[0][0]] > 2 * LONGEST_FLASH + 3 * LONGEST_HOLD:
            self.recent.popleft()

    def show(self, frames: Sequence[tuple[int, np.ndarray]]) -> None:
        for number, frame in frames:
            cuts = self.detector.process_frame(FrameTimecode(number, float(FPS)), frame[..., ::-1].copy())
            self.unchecked += [cut.frame_num for cut in cuts]

    def finish(self) -> None:
        self.show(self.held)
        for number in self.unchecked:
            self.check(number)

    def check(self, number: int) -> None:
        """Keep a cut, unless a picture from just before it comes back just after."""
        time = self.times[number]
        near = [
            (own, picture)
            for own, picture in self.recent
            if abs(self.times[own] - time) <= LONGEST_FLASH or abs(own - number) < 3
        ]
        before, after = (
            [picture for own, picture in near if (own >= number) == is_after] for is_after in (False, True)
        )
        if before and after:
            pairs = ((rms(one - other), one, other) for one in before[::-1][:30] for other in after[:30])
            distance, one, other = min(pairs, key=lambda pair: pair[0])
            if distance < 0.6 * rms(before[-1] - after[0]) and palette_distance(one, other) < SAME_COLOURS:
                self.flashes.append(number)
                return
        if not self.cuts or number - self.cuts[-1] >= SHORTEST_SHOT:
            self.cuts.append(number)


def find_shots(footage: Footage) -> Shots:
    if footage.picture is None or footage.path.is_dir():
        return Shots()
    cuts, transitions, reformatter = CutFinder(), TransitionFinder(), VideoReformatter()
    brightest, brightness, black = np.zeros((*SIZE[::-1], 3), np.uint8), list[float](), Spans()
    with open_media(footage.path) as container:
        stream = best_video(container)
        stream.thread_type = "AUTO"
        for stamp, decoded in timed_frames(container, stream):
            time = stamp - footage.picture.origin - lead_of(footage.picture)
            frame = to_rgb(decoded, *SIZE, reformatter, rough=True)
            thumbnail = cv2.resize(frame, THUMBNAIL, interpolation=cv2.INTER_AREA).astype(np.float32)
            cuts.add(time, frame, thumbnail)
            transitions.add(stamp - footage.picture.origin, thumbnail)
            np.maximum(brightest, frame, out=brightest)
            brightness.append(float(thumbnail.mean()))
            was_black = bool(black) and black[-1][1] == math.inf
            if was_black != is_black(frame, thumbnail):
                black.append((black.pop()[0], time) if was_black else (time, math.inf))
    cuts.finish()
    black = [(max(0.0, start), min(end, footage.seconds)) for start, end in black]
    flashes = [cuts.times[number] for number in cuts.flashes]
    black = [(start, end) for start, end in black if end - start > LONGEST_FLASH or not is_within(flashes, start, end)]
    fades = merged(transitions.spans + fades_around(black, cuts.times, brightness))
    times = [cuts.times[number] for number in cuts.cuts]
    explained = sorted([*times, *flashes, *(time for span in (*black, *fades) for time in span)])
    drifts = merged([(start, end) for start, end in transitions.drifts if not is_within(explained, start, end)])
    return Shots(times, flashes, black, fades, drifts, has_dark_sides(brightest))


def is_within(times: Sequence[float], start: float, end: float) -> bool:
    """Whether one of the sorted `times` lies in a span, or at its ends."""
    return bisect.bisect_left(times, start - 0.05) < bisect.bisect_right(times, end + 0.05)


def merged(spans: Spans) -> Spans:
    result: Spans = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            start, end = result[-1][0], max(end, result.pop()[1])
        result.append((float(start), float(end)))
    return result
