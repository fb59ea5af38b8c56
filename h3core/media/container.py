"""Open media files safely, and choose their streams."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition

from h3core.errors import DataError

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mts", ".m2ts", ".ts", ".mpg", ".flv"}
VIDEO_SUFFIXES |= {".mpeg", ".vob", ".3gp", ".3g2", ".wmv", ".asf", ".mxf", ".ogv", ".qt", ".f4v"}
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif", ".jxl"}
AUDIO_SUFFIXES = (".wav", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".aac")  # the first one found is used
MAX_SIDE = 16_384
MAX_PIXELS = 80_000_000
# Only containers that carry their own data. Playlists (hls, concat, dash) would open other files and addresses.
OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif,mpegts,mpeg,flv,asf,mxf,wav,w64,flac,mp3,ogg,aac,aiff",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_sound(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


@contextmanager
def open_media(path: Path, what: str = "it") -> Iterator[InputContainer]:
    """Open a media file. Failures, also while reading, become a DataError about `what`."""
    try:
        # A file object, so that FFmpeg never reads the name as an address.
        with path.open("rb") as file:
            try:
                container = av.open(file, mode="r", options=OPTIONS, metadata_errors="ignore")
            except (av.FFmpegError, OSError):
                raise DataError(f"{what} is damaged, a playlist, or not a media file; export it again") from None
            with container:
                yield container
    except (av.FFmpegError, OSError) as error:
        raise DataError(f"{what} cannot be read ({error.strerror}); export it again") from None


def check_frame_size(width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        limit = f"{MAX_SIDE} pixels a side and {MAX_PIXELS // 10**6} megapixels"
        raise DataError(f"its {width}x{height} pixels are over the limit of {limit}; scale it down")


def best_video(container: InputContainer) -> av.VideoStream:
    """Choose the largest video stream that is not a cover picture."""
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise DataError("it has no video stream; remove it from the dataset")
    if not (streams := [stream for stream in streams if stream.codec_context is not None]):
        raise DataError("its video codec is unknown; export it as H.264")
    stream = max(streams, key=lambda stream: stream.width * stream.height)
    check_frame_size(stream.width, stream.height)
    return stream


def best_audio(container: InputContainer, track: int | None = None) -> av.AudioStream | None:
    """Choose a sound track: among several, the one with the number `track`, counted from 1.

    Without that, choose the default one, and then by sample rate, channels and bit rate.
    """
    streams = list(container.streams.audio)
    if not streams:
        return None
    if track and len(streams) > 1:
        if track > len(streams):
            raise DataError(f"it has {len(streams)} sound tracks, so there is no track {track}; choose a lower number")
        streams = [streams[track - 1]]
    if not (streams := [stream for stream in streams if stream.codec_context is not None]):
        raise DataError("its sound cannot be decoded (unknown codec); export it with AAC or PCM sound")
    return max(streams, key=lambda s: (bool(s.disposition & Disposition.default), s.rate, s.channels, s.bit_rate or 0))


class Tracks(NamedTuple):
    """A file's sound tracks that can be decoded."""

    names: dict[int, str]  # by number
    usual: int | None  # the one that is used if the user chooses none

    def note(self, chosen: int | None, setting: str) -> str | None:
        """Say what the user should know, if anything. `setting` is the key or flag that chooses a track."""
        if chosen and len(self.names) == 1 and chosen != self.usual:
            return f"there is only one sound track, which is used although {setting} is {chosen}"
        if chosen or len(self.names) < 2:
            return None
        names = ", ".join(f"{number} ({name})" if name else str(number) for number, name in self.names.items())
        return (
            f"there are {len(self.names)} sound tracks: {names}. Track {self.usual} is used; {setting} chooses another"
        )


def sound_tracks(path: Path) -> Tracks:
    if path.is_dir() or is_image(path):
        return Tracks({}, None)
    with open_media(path, f"its sound file {path.name}" if is_sound(path) else "its sound") as container:
        streams = {n: stream for n, stream in enumerate(container.streams.audio, 1) if stream.codec_context is not None}
        best = best_audio(container) if streams else None
        usual = next((number for number, stream in streams.items() if best and stream.index == best.index), None)
        return Tracks({number: track_name(stream) for number, stream in streams.items()}, usual)


def track_name(stream: av.AudioStream) -> str:
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    parts = (tags.get("title") or tags.get("name"), tags.get("language"))
    return ", ".join(" ".join(part.split())[:40] for part in parts if part and part != "und")
