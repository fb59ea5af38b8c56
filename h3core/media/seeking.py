"""Start reading near a given time, with the timestamps that reading from the start would give."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Stream

from h3core.files import once_per_file
from h3core.media.container import open_media

# In MP3, raw AAC and MPEG program streams FFmpeg's seek only estimates the times after it, or reads from the start.
INDEXED_FORMATS = ("mp3", "aac", "mpeg")
UNKNOWN = np.iinfo(np.int64).min
PACKET = np.dtype([(name, np.int64) for name in ("pos", "size", "pts", "dts", "is_keyframe")])
RUN_UP = 2**16  # bytes in which a parser finds its place again


def packets_from(path: Path, container: InputContainer, stream: Stream, seconds: float) -> Iterator[av.Packet]:
    """The packets from a key frame at about `seconds`. Some containers land later, or give none; callers check."""
    stamp = int(seconds / (stream.time_base or 1))
    if container.format.name in INDEXED_FORMATS:
        return indexed_packets(container, stream, packet_index(path, stream.index), stamp)
    container.seek(stamp, stream=stream)
    return container.demux(stream)


@once_per_file(most=32)
def packet_index(path: Path, stream_index: int) -> np.ndarray:
    """A `PACKET` record for each packet: 5 MB for an hour of MP3."""
    with open_media(path) as container:
        packets = (packet for packet in container.demux(container.streams[stream_index]) if packet.size)
        records = (tuple(or_unknown(getattr(packet, name)) for name in PACKET.names or ()) for packet in packets)
        return np.fromiter(records, PACKET)


def or_unknown(value: int | None) -> int:
    return UNKNOWN if value is None else value


def indexed_packets(container: InputContainer, stream: Stream, index: np.ndarray, stamp: int) -> Iterator[av.Packet]:
    """Jump to a byte, recognise a packet by its place and size, and take the times from there on from the index."""
    keys = np.flatnonzero((index["is_keyframe"] == 1) & (index["pts"] != UNKNOWN) & (index["pts"] <= stamp))
    key = keys[-1] if len(keys) else 0
    landmarks = np.flatnonzero(index["pos"][: key + 1] > RUN_UP)  # packets that share a block have no place
    if not len(landmarks):
        yield from container.demux(stream)
        return
    number = landmarks[-1]
    position, size = int(index["pos"][number]), int(index["size"][number])
    container.seek(position - RUN_UP, stream=stream, unsupported_byte_offset=True)
    for packet in itertools.dropwhile(lambda packet: (packet.pos or 0) < position, container.demux(stream)):
        if packet.size:
            if number == len(index) or (number == landmarks[-1] and (packet.pos, packet.size) != (position, size)):
                return
            pts, dts = (int(index[name][number]) for name in ("pts", "dts"))
            packet.pts, packet.dts = (None if time == UNKNOWN else time for time in (pts, dts))
            number += 1
        if number > key:
            yield packet
