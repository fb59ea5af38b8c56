"""Read sound as stereo, placing every piece by its timestamp so that it stays with the picture."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from h3core.errors import DataError
from h3core.files import once_per_file
from h3core.media.container import best_audio, open_media
from h3core.media.seeking import packets_from

PRE_ROLL = 1.0  # seconds decoded before the start, for codecs that need earlier packets
MAX_DRIFT = 0.008  # a timestamp further from the running count marks a gap
MAX_WOBBLE = 0.035  # the same, where the timestamps come from a coarse timer; still under one frame
ROUNDING = 0.003  # containers round timestamps to 1 ms
BARE_STREAMS = ("mp3", "aac")  # tags and padding lie among their packets, and players pass over them
SIDE = 0.5**0.5
# Each channel's gain in left and right, after ITU-R BS.775. Any other goes to both, as the centre does.
DOWNMIX = {"FL": (1.0, 0.0), "FR": (0.0, 1.0), "LFE": (0.0, 0.0), "LFE2": (0.0, 0.0)}
DOWNMIX |= dict.fromkeys(("BL", "SL", "FLC"), (SIDE, 0.0)) | dict.fromkeys(("BR", "SR", "FRC"), (0.0, SIDE))
USUAL_ORDER = ("FL", "FR", "FC", "LFE", "BL", "BR", "SL", "SR")


class Piece(NamedTuple):
    """One packet's sound."""

    time: float
    rate: int
    samples: np.ndarray  # (2, samples)

    @property
    def seconds(self) -> float:
        return int(self.samples.shape[1]) / self.rate


class Sound(NamedTuple):
    samples: np.ndarray  # float32 (2, samples)
    missing: float  # seconds of it that the track does not cover, and that are zeros
    steadied: bool  # whether pieces were joined against their wobbling timestamps


def read_sound(
    path: Path, start: float, num_samples: int, rate: int, *, separate: bool = False, track: int | None = None
) -> np.ndarray | None:
    """Read sound like `inspect_sound`, and return only the samples."""
    sound = inspect_sound(path, start, num_samples, rate, separate=separate, track=track)
    return None if sound is None else sound.samples


def inspect_sound(
    path: Path, start: float, num_samples: int, rate: int, *, separate: bool = False, track: int | None = None
) -> Sound | None:
    """Read `num_samples` from the timestamp `start`. Return None if the file has no sound track.

    A `separate` audio file has no clock in common with the picture, so `start` counts from its first sample.
    """
    what = f"its sound file {path.name}" if separate else "its sound"
    for pre_roll in (PRE_ROLL, 20.0, math.inf):  # some containers seek past the time asked for
        with open_media(path, what) as container:
            stream = best_audio(container, track)
            if stream is None or stream.time_base is None:
                if separate:
                    raise DataError(f"{what} has no audio stream; replace or remove it")
                return None
            first = float((stream.start_time or 0) * stream.time_base)
            begin = start + first if separate else start
            seeks = begin - pre_roll > first
            packets = packets_from(path, container, stream, begin - pre_roll) if seeks else container.demux(stream)
            frames = timed_sound(container, packets, what)
            pieces, earliest = collect(frames, begin - 0.1, begin + num_samples / rate + 0.1)
        if not seeks or earliest <= begin:
            break
    sound = place(pieces, begin, num_samples, rate)
    if not np.isfinite(sound.samples).all():
        raise DataError(f"{what} has values that are not numbers; export it again")
    return sound._replace(samples=sound.samples / max(1.0, float(np.abs(sound.samples).max())))  # a downmix can clip


@once_per_file()
def sound_duration(path: Path, most: float = math.inf, track: int | None = None) -> float:
    """Seconds of sound, up to `most`; 0 without a track. It is decoded, since headers misstate it."""
    with open_media(path) as container:
        stream, first, seconds = best_audio(container, track), None, 0.0
        if stream is None:
            return 0.0
        for time, frame in timed_sound(container, container.demux(stream), "its sound"):
            first = time if first is None else first
            seconds = time + frame.samples / frame.sample_rate - first
            if seconds >= most:
                return most
    return seconds


def timed_sound(
    container: InputContainer, packets: Iterator[av.Packet], what: str
) -> Iterator[tuple[float, av.AudioFrame]]:
    cursor, count, decoded = 0.0, 0, False
    for packet in packets:
        count += bool(packet.size)
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if container.format.name not in BARE_STREAMS:
                raise
            continue
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            time = cursor if frame.time is None else frame.time
            cursor, decoded = time + frame.samples / frame.sample_rate, True
            yield time, frame
    if count > 2 and not decoded:
        raise DataError(f"{what} cannot be decoded; export it with AAC or PCM sound")


def collect(frames: Iterator[tuple[float, av.AudioFrame]], start: float, end: float) -> tuple[list[Piece], float]:
    """The pieces between two times, and the earliest time that was seen at all."""
    pieces, earliest = [], math.inf
    for time, frame in frames:
        earliest = min(earliest, time)
        if time > end:
            break
        if time + frame.samples / frame.sample_rate >= start:
            pieces.append(Piece(time, frame.sample_rate, to_stereo(frame)))
    return pieces, earliest


def place(pieces: list[Piece], begin: float, num_samples: int, rate: int) -> Sound:
    """Lay each unbroken stretch at its first timestamp."""
    by_timestamps = unbroken_stretches(pieces, MAX_DRIFT)
    stretches = unbroken_stretches(pieces, MAX_WOBBLE) if wobbles(pieces) else by_timestamps
    sound, covered = np.zeros((2, num_samples), np.float32), np.zeros(num_samples, bool)
    for stretch in stretches:
        samples = resample(np.concatenate([piece.samples for piece in stretch], axis=1), stretch[0].rate, rate)
        offset = round((stretch[0].time - begin) * rate)
        samples = samples[:, max(0, -offset) : max(0, num_samples - offset)]
        where = slice(max(0, offset), max(0, offset) + samples.shape[1])
        sound[:, where], covered[where] = samples, True
    return Sound(sound, float((~covered).sum() / rate), steadied=len(stretches) != len(by_timestamps))


def wobbles(pieces: list[Piece]) -> bool:
    """Whether the timestamps run now ahead of the samples and now behind. Gaps and a slow clock go one way only."""
    if not pieces:
        return False
    ahead = np.array([piece.time for piece in pieces]) - np.cumsum([0, *(piece.seconds for piece in pieces[:-1])])
    rise, fall = ahead - np.minimum.accumulate(ahead), np.maximum.accumulate(ahead) - ahead
    return bool(min(rise.max(), fall.max()) > ROUNDING)


def unbroken_stretches(pieces: list[Piece], tolerance: float) -> list[list[Piece]]:
    stretches: list[list[Piece]] = []
    end = 0.0
    for piece in pieces:
        if not stretches or abs(piece.time - end) > tolerance or piece.rate != stretches[-1][0].rate:
            stretches.append([])
            end = piece.time
        stretches[-1].append(piece)
        end += piece.seconds
    return stretches


def to_stereo(frame: av.AudioFrame) -> np.ndarray:
    names = [channel.name for channel in frame.layout.channels]
    if "FL" not in names:  # a count without a layout
        names = [*(USUAL_ORDER if len(names) != 4 else ("FL", "FR", "BL", "BR")), *names][: len(names)]
    if frame.format.name == "fltp" and len(names) <= 2:  # most sound; a resampler takes longer to make than to run
        channels = frame.to_ndarray()
    elif frame.format.name == "s16" and len(names) <= 2:  # most of the rest
        channels = frame.to_ndarray().reshape(-1, len(names)).T.astype(np.float32) / 2**15
    else:  # interleaved, because PyAV miscounts the planes of a frame with eight channels or more
        (packed,) = av.AudioResampler(format="flt").resample(frame)
        channels = packed.to_ndarray().reshape(-1, len(names)).T
    gains = [(1.0, 1.0)] if len(names) == 1 else [DOWNMIX.get(name, (SIDE, SIDE)) for name in names]
    return np.array(gains, dtype=np.float32).T @ channels


def resample(sound: np.ndarray, source_rate: int, rate: int) -> np.ndarray:
    if source_rate == rate:
        return sound
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound), format="fltp", layout="stereo")
    frame.sample_rate = source_rate
    resampler = av.AudioResampler(format="fltp", layout="stereo", rate=rate)
    pieces = [piece.to_ndarray() for piece in (*resampler.resample(frame), *resampler.resample(None))]
    return np.concatenate([sound[:, :0], *pieces], axis=1)
