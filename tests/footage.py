"""Write test media with PyAV alone, so that the readers are checked against nothing of their own."""

from fractions import Fraction

import av
import numpy as np

from h3core.data.config import DataConfig
from h3core.data.items import decode
from h3core.data.scan.shaping import Shaping, shape
from h3core.data.sources.entries import Entry
from h3core.geometry import Geometry


def numbered_frames(count, height=64, width=64):
    """Frame n shows n in binary, as eight stripes, which survives any codec."""
    bits = (np.arange(count)[:, None] >> np.arange(8)) & 1
    stripes = bits[:, np.arange(width) * 8 // width].astype(np.uint8) * 255
    return np.ascontiguousarray(np.broadcast_to(stripes[:, None, :, None], (count, height, width, 3)))


def frame_numbers(frames):
    centres = (np.arange(8) * 2 + 1) * frames.shape[2] // 16
    return ((frames[:, frames.shape[1] // 2, centres, 1] > 127) << np.arange(8)).sum(axis=1).tolist()


def beep(at, seconds, rate=48000, channels=2, channel=slice(None)):
    time = np.arange(round(seconds * rate)) / rate
    sound = np.zeros((channels, len(time)), np.float32)
    sound[channel] = 0.5 * np.sin(2 * np.pi * 1000 * time) * ((time >= at) & (time < at + 0.1))
    return sound


def onset(sound, rate=32000):
    return np.argmax(np.abs(sound).max(axis=0) > 0.15) / rate


def add_sound(container, codec, rate, channels):
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[channels]
    return container.add_stream(codec, rate=rate, layout=layout)


def encode_sound(stream, sound, start=0.0, gap=None):
    """`gap` = (from, to) drops those packets, as a recorder that stalls does."""
    rate, packets = stream.rate, []
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.T).reshape(1, -1), "flt", stream.layout.name)
    frame.sample_rate, frame.pts, frame.time_base = rate, round(start * rate), Fraction(1, rate)
    for packet in (*stream.encode(frame), *stream.encode(None)):
        if not (gap and gap[0] <= packet.pts * packet.time_base < gap[1]):
            packets.append(packet)
    return packets


def write_sound(path, sound, codec, rate=44100):
    with av.open(str(path), "w") as container:
        container.mux(encode_sound(add_sound(container, codec, rate, len(sound)), sound))


def write_video(
    path, frames, fps=24, codec="libx264", *, times=None, start=0.0, pix_fmt="yuv420p", source_format="rgb24",
    sound=None, audio_codec="aac", rate=48000, sound_start=0.0, gap=None, prepare=None, options=None, coding=None,
    **tags,
):  # fmt: skip
    path.parent.mkdir(parents=True, exist_ok=True)
    quiet = {"libx265": {"x265-params": "log-level=none:pools=1"}, "libsvtav1": {"preset": "12"}}.get(
        codec, {"g": "30"}
    )
    with av.open(str(path), "w", options=options or {}) as container:
        video = container.add_stream(codec, rate=Fraction(fps), options=quiet | (coding or {}))
        first = av.VideoFrame.from_ndarray(frames[0], source_format)
        video.height, video.width, video.pix_fmt = first.height, first.width, pix_fmt
        tick = Fraction(1, 1000) if times is not None else 1 / Fraction(fps)
        video.codec_context.time_base = tick
        for name, value in tags.items():
            setattr(video.codec_context, name, value)
        audio = None if sound is None else add_sound(container, audio_codec, rate, len(sound))
        if prepare:
            prepare(video)
        container.start_encoding()
        packets = [] if audio is None else encode_sound(audio, sound, sound_start, gap)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), source_format)
            frame.pts, frame.time_base = round((start + (index / fps if times is None else times[index])) / tick), tick
            packets += video.encode(frame)
        packets += video.encode(None)
        container.mux(sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base))
    return path


def read_all(path, audio_path=None, entry=None, **config):
    """The clips that the encoders would get."""
    config = DataConfig(**{"dataset_name": str(path), "resolution": 64} | config)
    shaping = Shaping.of(Entry(path.name, **entry or {}), config, Geometry())
    return [decode(item, Geometry()) for item in shape(Entry(path.name, path, audio_path=audio_path), shaping)]


def read(path, audio_path=None, entry=None, **config):
    (clip,) = read_all(path, audio_path, entry, **config)
    return clip
