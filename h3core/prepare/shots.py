"""Find where a video cuts from one shot to the next."""

from __future__ import annotations

from av.video.reformatter import VideoReformatter
from scenedetect import AdaptiveDetector, FrameTimecode

from h3core.geometry import FPS
from h3core.media.colour import to_rgb
from h3core.media.container import best_video, open_media
from h3core.media.video import lead_of, timed_frames
from h3core.prepare.footage import Footage

SIZE = (160, 96)  # the detector compares mean colours, so the shape does not matter
SHORTEST_SHOT = 4  # frames of the source


def shot_changes(footage: Footage) -> list[float]:
    """For each change, the first time in seconds at which `train` would read the new shot."""
    if footage.picture is None or footage.path.is_dir():
        return []
    # It weighs each change against its neighbours', so a shaking or panning phone makes no cuts.
    detector, reformatter = AdaptiveDetector(min_scene_len=SHORTEST_SHOT), VideoReformatter()
    times, changes = [], []
    with open_media(footage.path) as container:
        stream = best_video(container)
        stream.thread_type = "AUTO"
        for number, (time, frame) in enumerate(timed_frames(container, stream)):
            times.append(time)
            bgr = to_rgb(frame, *SIZE, reformatter)[..., ::-1].copy()
            changes += detector.process_frame(FrameTimecode(number, float(FPS)), bgr)
    return [times[change.frame_num] - footage.picture.origin - lead_of(footage.picture) for change in changes]
