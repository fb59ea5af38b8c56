"""Read a video's frames at 24 fps, by their timestamps."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from h3core.errors import DataError
from h3core.files import once_per_file
from h3core.geometry import FPS
from h3core.media.clip import Cut
from h3core.media.colour import to_rgb
from h3core.media.container import best_video, check_frame_size, open_media
from h3core.media.framing import Framing, Orientation
from h3core.media.seeking import packets_from

LOOK_AHEAD = 24  # packets: more than any run of B-frames
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the transparency


@dataclass(frozen=True)
class Picture:
    """A file's picture as a player shows it."""

    width: float
    height: float
    duration: float = 0.0  # 0 for a still
    origin: float = 0.0  # the first frame's timestamp
    interval: float = 0.0  # the mean time between frames


@once_per_file()
def probe_video(path: Path) -> Picture:
    """Find a video's size and times. The times come from the packets, since headers can be wrong or missing."""
    with open_media(path) as container:
        stream = best_video(container)
        first, last, last_duration, count = math.inf, -math.inf, 0, 0
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard and (stamp := packet_stamp(container, packet)) is not None:
                first, count = min(first, stamp), count + 1
                if stamp > last:
                    last, last_duration = stamp, packet.duration or 0
        tick = float(stream.time_base or 0)
    with open_media(path) as container:
        stream = best_video(container)
        origin, frame = next(timed_frames(container, stream), (0.0, None))
        if frame is None or not count:
            raise DataError("it has no frame that can be decoded; export it again")
        width, height = shown_size(frame, stream)
    if count == 1:
        return Picture(width, height, origin=origin)
    interval = (last - first) * tick / (count - 1)
    return Picture(width, height, last * tick + (last_duration * tick or interval) - origin, origin, interval)


def packet_stamp(container: InputContainer, packet: av.Packet) -> int | None:
    # AVI stores only the decoding order's times; the presentation times that FFmpeg offers there are guesses.
    return packet.dts if packet.pts is None or container.format.name == "avi" else packet.pts


def frames_lost_in_seek(container: InputContainer, stream: av.VideoStream, seconds: float) -> int:
    """How many frames an AVI loses there: B-frames that are shown before the key frame, but stored after it."""
    if container.format.name != "avi":  # elsewhere each frame has its own time
        return 0
    container.seek(int(seconds / (stream.time_base or 1)), stream=stream)
    packets = list(itertools.islice((packet for packet in container.demux(stream) if packet.size), LOOK_AHEAD))
    frames = sum(len(stream.decode(packet)) for packet in (*packets, None))
    return max(0, len(packets) - frames)


@once_per_file()
def has_side_alpha(path: Path) -> bool:
    """Whether it is a WebM or MKV whose transparency lies beside the frames."""
    with open_media(path) as container:
        return alpha_decoder(best_video(container)) is not None


def alpha_decoder(stream: av.VideoStream) -> av.VideoCodecContext | None:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") != "1" or stream.codec_context.name not in ALPHA_DECODERS:
        return None
    decoder = av.CodecContext.create(ALPHA_DECODERS[stream.codec_context.name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    for name in ("colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(decoder, name, getattr(stream.codec_context, name))
    return decoder


def timed_frames(
    container: InputContainer, stream: av.VideoStream, packets: Iterator[av.Packet] | None = None, lost: int = 0
) -> Iterator[tuple[float, av.VideoFrame]]:
    """The frames of `packets`, or of the whole stream, with their times in seconds. `lost` times have no frame."""
    tick, in_order = float(stream.time_base or 0), container.format.name == "avi"
    decoder = alpha_decoder(stream) or stream
    pending: list[int] = []
    for packet in packets or container.demux(stream):
        if packet.size and not packet.is_discard and (stamp := packet_stamp(container, packet)) is not None:
            if lost:
                lost -= 1
            else:
                heapq.heappush(pending, stamp)
        for frame in decoder.decode(packet):
            earliest = heapq.heappop(pending) if pending else None
            stamp = earliest if in_order or frame.pts is None else frame.pts
            if stamp is None:
                raise DataError("its frames have no timestamps; export it again as MP4")
            yield stamp * tick, frame


def shown_size(frame: av.VideoFrame, stream: av.VideoStream) -> tuple[float, float]:
    check_frame_size(frame.width, frame.height)
    width = frame.width * float(stream.sample_aspect_ratio or 1)
    return (frame.height, width) if Orientation.of(frame).transposed else (width, frame.height)


def lead_of(picture: Picture) -> float:
    """How far a reader looks ahead. Half a frame picks the nearest frame, and forgives rounded timestamps."""
    return min(picture.interval or 1, 1 / FPS) / 2


def read_frames(path: Path, picture: Picture, cut: Cut) -> np.ndarray:
    """Read a cut as uint8 (frames, height, width, 3)."""
    lead = lead_of(picture)
    times = [picture.origin + cut.start + index * cut.frame_stride / FPS + lead for index in range(cut.num_frames)]
    # Some containers seek to a point after the time asked for; then seek further back, and at last not at all.
    for margin in (0.0, 2.0, 20.0, math.inf):
        with open_media(path) as container:
            stream = best_video(container)
            seeks, packets, lost = cut.start > margin, None, 0
            if seeks:
                lost = frames_lost_in_seek(container, stream, picture.origin + cut.start - margin)
                packets = packets_from(path, container, stream, picture.origin + cut.start - margin)
            frames = pick_frames(timed_frames(container, stream, packets, lost), times, picture, cut, seeks)
        if frames is not None:
            return frames
    raise DataError("it has no frame that can be decoded; export it again")


def pick_frames(
    source: Iterator[tuple[float, av.VideoFrame]], times: list[float], picture: Picture, cut: Cut, sought: bool
) -> np.ndarray | None:
    """Pick the frame that is shown at each time. Return None if a seek went past the first time."""
    shown_at, shown = next(source, (0.0, None))
    if shown is None or (sought and shown_at > times[0]):
        return None
    frames = np.empty((len(times), cut.height, cut.width, 3), dtype=np.uint8)
    orientation, reformatter = Orientation.of(shown), VideoReformatter()
    framing = Framing(picture.width, picture.height, cut)
    size = framing.size[::-1] if orientation.transposed else framing.size
    upcoming, pixels = next(source, None), None
    for index, time in enumerate(times):
        while upcoming is not None and upcoming[0] <= time:
            (shown_at, shown), upcoming, pixels = upcoming, next(source, None), None
        if shown.is_corrupt:
            raise DataError(f"its picture is damaged at {shown_at - picture.origin:.1f} s; export it again")
        if pixels is None:
            pixels = framing.finish(orientation.apply(to_rgb(shown, size[0], size[1], reformatter)))
        frames[index] = pixels
    return frames
