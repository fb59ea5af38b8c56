"""Read sound as stereo, placing every piece by its timestamp so that it stays with the picture."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from h3core.errors import DataError
from h3core.media.container import best_audio, can_seek, open_media

PRE_ROLL = 1.0  # seconds decoded before the start, for codecs that need earlier packets
MAX_DRIFT = 0.008  # a timestamp further from the running count marks a gap; containers round to 1 ms
SIDE = 0.5**0.5
# Each channel's gain in left and right, after ITU-R BS.775. Any other goes to both, as the centre does.
DOWNMIX = {"FL": (1.0, 0.0), "FR": (0.0, 1.0), "LFE": (0.0, 0.0), "LFE2": (0.0, 0.0)}
DOWNMIX |= dict.fromkeys(("BL", "SL", "FLC"), (SIDE, 0.0)) | dict.fromkeys(("BR", "SR", "FRC"), (0.0, SIDE))
USUAL_ORDER = ("FL", "FR", "FC", "LFE", "BL", "BR", "SL", "SR")


@dataclass
class Stretch:
    """Sound without a gap."""

    start: float
    end: float
    rate: int
    pieces: list[np.ndarray] = field(default_factory=list)


def read_sound(path: Path, start: float, num_samples: int, rate: int, *, separate: bool = False) -> np.ndarray | None:
    """float32 (2, num_samples) from the timestamp `start`, or None without a track.

    A `separate` audio file has no clock in common with the picture, so `start` counts from its first sample.
    """
    what = f"its sound file {path.name}" if separate else "its sound"
    for pre_roll in (PRE_ROLL, 20.0, float("inf")):  # some containers seek past the time asked for
        with open_media(path, what) as container:
            stream = best_audio(container)
            if stream is None or stream.time_base is None:
                if separate:
                    raise DataError(f"{what} has no audio stream; replace or remove it")
                return None
            first = float((stream.start_time or 0) * stream.time_base)
            begin = start + first if separate else start
            seeks = begin - pre_roll > first and can_seek(container)
            if seeks:
                container.seek(int((begin - pre_roll) / stream.time_base), stream=stream)
            stretches = collect(timed_sound(container, stream, what), begin - 0.1, begin + num_samples / rate + 0.1)
        if not seeks or (stretches and stretches[0].start <= begin):
            break
    sound = np.zeros((2, num_samples), dtype=np.float32)
    for stretch in stretches:
        samples = resample(np.concatenate(stretch.pieces, axis=1), stretch.rate, rate)
        at = round((stretch.start - begin) * rate)
        samples = samples[:, max(0, -at) : max(0, num_samples - at)]
        sound[:, max(0, at) : max(0, at) + samples.shape[1]] = samples
    if not np.isfinite(sound).all():
        raise DataError(f"{what} holds values that are not numbers; export it again")
    return sound / max(1.0, float(np.abs(sound).max()))  # a downmix can pass full scale


def sound_duration(path: Path, most: float = float("inf")) -> float:
    """Seconds of sound, up to `most`; 0 without a track. It is decoded, since headers misstate it."""
    with open_media(path) as container:
        stream, first, seconds = best_audio(container), None, 0.0
        for time, frame in timed_sound(container, stream, "its sound") if stream else ():
            first = time if first is None else first
            if (seconds := time + frame.samples / frame.sample_rate - first) >= most:
                return most
    return seconds


def timed_sound(container: InputContainer, stream: av.AudioStream, what: str) -> Iterator[tuple[float, av.AudioFrame]]:
    cursor, packets, frames = 0.0, 0, 0
    for packet in container.demux(stream):
        packets += bool(packet.size)
        for frame in packet.decode():
            time = cursor if frame.time is None else frame.time
            cursor, frames = time + frame.samples / frame.sample_rate, frames + 1
            yield time, frame
    if packets > 2 and not frames:
        raise DataError(f"{what} cannot be decoded; export it with AAC or PCM sound")


def collect(frames: Iterator[tuple[float, av.AudioFrame]], start: float, end: float) -> list[Stretch]:
    stretches: list[Stretch] = []
    for time, frame in frames:
        duration = frame.samples / frame.sample_rate
        if time > end:
            break
        if time + duration < start:
            continue
        if not stretches or abs(time - stretches[-1].end) > MAX_DRIFT or frame.sample_rate != stretches[-1].rate:
            stretches.append(Stretch(time, time, frame.sample_rate))
        stretches[-1].pieces.append(to_stereo(frame))
        stretches[-1].end += duration
    return stretches


def to_stereo(frame: av.AudioFrame) -> np.ndarray:
    names = [channel.name for channel in frame.layout.channels]
    if "FL" not in names:  # a count without a layout
        names = [*(USUAL_ORDER if len(names) != 4 else ("FL", "FR", "BL", "BR")), *names][: len(names)]
    # Interleaved, because PyAV miscounts the planes of a frame with eight channels or more.
    (packed,) = av.AudioResampler(format="flt").resample(frame)
    channels = packed.to_ndarray().reshape(-1, len(names)).T
    gains = [(1.0, 1.0)] if len(names) == 1 else [DOWNMIX.get(name, (SIDE, SIDE)) for name in names]
    stereo: np.ndarray = np.array(gains, dtype=np.float32).T @ channels
    return stereo


def resample(sound: np.ndarray, source_rate: int, rate: int) -> np.ndarray:
    if source_rate == rate:
        return sound
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound), format="fltp", layout="stereo")
    frame.sample_rate = source_rate
    resampler = av.AudioResampler(format="fltp", layout="stereo", rate=rate)
    pieces = [piece.to_ndarray() for piece in (*resampler.resample(frame), *resampler.resample(None))]
    return np.concatenate([sound[:, :0], *pieces], axis=1)
