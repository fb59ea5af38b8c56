"""Write a clip as MP4, GIF or WAV."""

from __future__ import annotations

import io
import wave
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from h3core.files import atomic
from h3core.geometry import FPS
from h3core.media.clip import Clip
from h3core.media.colour import BT709, SCALING

SIGNATURE = "written by h3core"


def write_mp4(path: Path, clip: Clip, *, lossless: bool = False) -> None:
    """Write H.264 and AAC, which play anywhere, or `lossless` RGB H.264 and 24-bit FLAC, which VLC and mpv play."""
    with atomic(path) as partial, av.open(str(partial.absolute()), "w", format="mp4") as container:
        container.metadata["comment"] = SIGNATURE
        lossy = {"crf": "16", "mbtree": "0"}  # with its macroblock tree, x264 encodes equal frames unequally
        codec, options = ("libx264rgb", {"qp": "0"}) if lossless else ("libx264", lossy)
        video = container.add_stream(codec, rate=FPS, options=options | {"preset": "veryfast"})
        assert isinstance(video, av.VideoStream)
        video.height, video.width = clip.frames.shape[1:3]
        video.pix_fmt = "rgb24" if lossless else "yuv420p"
        if not lossless:
            context = video.codec_context
            context.colorspace = context.color_primaries = context.color_trc = BT709
            context.color_range = ColorRange.MPEG
        if clip.sound is not None:
            audio = container.add_stream("flac" if lossless else "aac", rate=clip.sample_rate, layout="stereo")
            assert isinstance(audio, av.AudioStream)
            audio.format = "s32" if lossless else "fltp"
            sound = av.AudioFrame.from_ndarray(np.ascontiguousarray(clip.sound, np.float32), "fltp", "stereo")
            sound.sample_rate, sound.pts = clip.sample_rate, 0
            container.mux([*audio.encode(sound), *audio.encode(None)])
        reformatter = VideoReformatter()  # `frame.reformat` shares one, which hangs after a fork
        for index, pixels in enumerate(clip.frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            if not lossless:
                frame = reformatter.reformat(
                    frame,
                    format="yuv420p",
                    dst_colorspace=Colorspace.ITU709,
                    dst_color_range=ColorRange.MPEG,
                    interpolation=SCALING,
                )
            frame.pts = index
            container.mux(video.encode(frame))
        container.mux(video.encode(None))


def gif_bytes(clip: Clip, max_side: int = 384) -> bytes:
    images = [Image.fromarray(frame) for frame in clip.frames]
    for image in images:
        image.thumbnail((max_side, max_side))
    buffer = io.BytesIO()
    # A GIF counts in hundredths of a second; this mix of 40 and 50 ms keeps 24 fps on average.
    durations = [10 * (round(100 * (i + 1) / FPS) - round(100 * i / FPS)) for i in range(len(images))]
    images[0].save(buffer, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0)
    return buffer.getvalue()


def wav_bytes(sound: np.ndarray, sample_rate: int) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((len(sound), 2, sample_rate, 0, "NONE", ""))
        file.writeframes((sound.T.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    return buffer.getvalue()
