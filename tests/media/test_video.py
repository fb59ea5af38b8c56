"""Frames and stills, from files as people have them."""

import socket
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from h3core import DataError
from h3core.media import video
from tests.footage import beep, frame_numbers, numbered_frames, onset, read, read_all, write_video
from tests.support import SHARED, needs_shared

CONTAINERS = [
    ("mp4", "libx264"), ("mov", "libx265"), ("mkv", "libx264"), ("webm", "libvpx-vp9"), ("mkv", "libsvtav1"),
    ("avi", "mpeg4"), ("avi", "libx264"), ("ts", "libx264"), ("wmv", "wmv2"), ("3gp", "libx264"),
]  # fmt: skip


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_every_frame_is_kept_and_seeking_is_exact(tmp_path, suffix, codec):
    for count in (22, 39, 124):
        path = write_video(tmp_path / f"{count}.{suffix}", numbered_frames(count), codec=codec)
        assert frame_numbers(read(path).frames) == list(range(count))
    assert frame_numbers(read(path, num_frames=22, long_clips="middle").frames) == list(range(51, 73))
    windows = read_all(path, num_frames=39, long_clips="windows")
    assert [number for clip in windows for number in frame_numbers(clip.frames)] == list(range(117))


@settings(max_examples=25)
@given(
    st.sampled_from([8, 12, 15, Fraction(24000, 1001), 25, Fraction(30000, 1001), 50, 60, 120]),
    st.sampled_from(["mp4", "mkv"]),
    st.sampled_from([0, 7]),
    st.sampled_from([0, 0.3, 0.77]),
)
def test_any_rate_is_resampled_by_time(tmp_path_factory, fps, suffix, first_stamp, start):
    path = write_video(
        tmp_path_factory.mktemp("rate") / f"a.{suffix}", numbered_frames(round(2 * fps)), fps, start=first_stamp
    )
    shown = np.array(frame_numbers(read(path, entry={"start": start}, num_frames=22).frames)) / float(fps)
    late = start + np.arange(22) / 24 - shown
    assert late.min() >= -1 / 48 - 0.002
    assert late.max() <= max(1 / fps - 1 / 48, 0.5 / fps) + 0.002


def test_a_variable_rate(tmp_path):
    times = [*np.arange(12) / 24, 1.0, *(1.25 + np.arange(48) / 48)]
    frames = read(write_video(tmp_path / "a.mkv", numbered_frames(len(times)), times=times), num_frames=39).frames
    assert frame_numbers(frames) == [*range(12), *[11] * 12, *[12] * 6, *range(13, 31, 2)]


def test_a_stream_without_a_count_or_a_duration(tmp_path):
    path = write_video(tmp_path / "a.webm", numbered_frames(39), codec="libvpx-vp9", options={"live": "1"})
    with av.open(str(path)) as container:
        assert not container.duration
    assert frame_numbers(read(path).frames) == list(range(39))
    assert frame_numbers(read(path, num_frames=5, long_clips="middle").frames) == list(range(17, 22))


def test_a_gif(tmp_path):
    first, *rest = map(Image.fromarray, numbered_frames(4))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=[250, 500, 120, 130])
    assert frame_numbers(read(tmp_path / "a.gif").frames) == [0] * 6 + [1] * 12 + [2] * 3 + [3]
    rest[0].save(tmp_path / "still.gif")
    assert frame_numbers(read(tmp_path / "still.gif").frames) == [1]


@pytest.mark.parametrize(
    ("entry", "config", "expected"),
    [
        ({"start": 1.0, "end": 2.0}, {}, [range(24, 46)]),
        ({"frame_stride": 2}, {}, [range(0, 77, 2)]),
        ({"end": 60.0}, {}, [range(90)]),
        ({}, {"num_frames": 22, "long_clips": "windows", "max_windows": 2}, [range(22), range(78, 100)]),
        ({}, {"num_frames": 1, "long_clips": "middle"}, [[49]]),
    ],
)
def test_shaping(tmp_path, entry, config, expected):
    clips = read_all(write_video(tmp_path / "a.mp4", numbered_frames(100)), entry=entry, **config)
    assert [frame_numbers(clip.frames) for clip in clips] == [list(numbers) for numbers in expected]


def quadrants(height, width):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[: height // 2, : width // 2, 0] = pixels[: height // 2, width // 2 :, 1] = pixels[
        height // 2 :, : width // 2, 2
    ] = 255
    return pixels


def assert_close(pixels, expected, mean_error=8):
    assert pixels.shape == expected.shape
    assert np.abs(pixels.astype(int) - expected).mean() < mean_error


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_tags(tmp_path, degrees, mirror):
    def tag(stream):
        stream.set_display_rotation(degrees, hflip=mirror)  # counter-clockwise, then the flip

    path = write_video(tmp_path / "a.mp4", [quadrants(64, 128)] * 5, prepare=tag)
    expected = np.rot90(quadrants(64, 128), degrees // 90)
    assert_close(read(path, resolution=[64, 128]).frames[0], expected[:, ::-1] if mirror else expected)


def test_wide_pixels_odd_sizes_and_crops(tmp_path):
    wide = write_video(tmp_path / "wide.mp4", [quadrants(64, 64)] * 5, sample_aspect_ratio=Fraction(2))
    assert_close(read(wide, resolution=[64, 128]).frames[0], quadrants(64, 128))
    odd = write_video(tmp_path / "odd.mkv", [quadrants(135, 271)] * 5, codec="libvpx-vp9")
    assert_close(read(odd, resolution=[64, 128]).frames[0], quadrants(64, 128))
    assert_close(read(odd, aspect_buckets=False).frames[0], quadrants(64, 64))
    assert_close(read(odd, entry={"crop": (200, 10, 40, 40)}).frames[0], np.full((64, 64, 3), (0, 255, 0)))
    with pytest.raises(DataError, match="outside the 271x135 picture"):
        read(odd, entry={"crop": (250, 0, 40, 40)})


def flat_yuv(rgb, kr, kb, bits, full):
    """From the standards' formulas. `rgb` is in [0, 1]."""
    luma = kr * rgb[0] + (1 - kr - kb) * rgb[1] + kb * rgb[2]
    chroma, scale = np.array([(rgb[2] - luma) / (2 - 2 * kb), (rgb[0] - luma) / (2 - 2 * kr)]), 2 ** (bits - 8)
    codes = (
        [luma * (2**bits - 1), *(128 * scale + chroma * (2**bits - 1))]
        if full
        else np.array([16 + 219 * luma, *(128 + 224 * chroma)]) * scale
    )
    return np.round(codes).astype(np.uint8 if bits == 8 else np.uint16)


def write_flat(path, codes, size=(64, 64), **tags):
    pix_fmt = "yuv420p" if codes.dtype == np.uint8 else "yuv420p10le"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=24, options={"qp": "1"})
        stream.height, stream.width, stream.pix_fmt = *size, pix_fmt
        frame = av.VideoFrame(size[1], size[0], pix_fmt)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        for plane, code in zip(frame.planes, codes, strict=True):
            plane.update(np.full(plane.buffer_size // codes.itemsize, code, codes.dtype))
        for frame.pts in range(5):
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return read(path).frames[0, 16, 16].astype(int)


BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("matrix", "tag", "size"),
    [(BT601, 6, (720, 1280)), (BT709, 1, (64, 64)), (BT601, 2, (64, 64)), (BT709, 2, (720, 1280))],
)
def test_colour_matrices_and_ranges(tmp_path, matrix, tag, size, full, bits):
    rgb = np.array([220, 40, 90])
    colour = write_flat(
        tmp_path / "a.mp4", flat_yuv(rgb / 255, *matrix, bits, full), size, colorspace=tag, color_range=1 + full
    )
    np.testing.assert_allclose(colour, rgb, atol=2)


@pytest.mark.parametrize(
    ("transfer", "grey", "white", "bright"), [(16, 0.38, 0.58, 0.75), (18, 0.38, 0.75, 1.0)], ids=["PQ", "HLG"]
)
def test_hdr(tmp_path, transfer, grey, white, bright):
    """The levels of an 18% grey card and of white paper are those of ITU-R BT.2408."""

    def shown(*rgb):
        codes = flat_yuv(rgb, *BT2020, 10, False)
        return write_flat(tmp_path / "a.mp4", codes, colorspace=9, color_primaries=9, color_trc=transfer, color_range=1)

    np.testing.assert_allclose(shown(grey, grey, grey), 255 * (26 / 203) ** (1 / 2.4), atol=3)
    assert 225 < shown(white, white, white)[0] < shown(bright, bright, bright)[0] - 10 < 245
    # An SDR colour, carried into BT.2020 and the transfer's signal with the standards' forward formulas.
    to_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * to_2020 @ (np.array([190, 80, 120]) / 255) ** 2.4
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 / (nits @ [0.2627, 0.6780, 0.0593] / 1000) ** (1 / 6)
        signal = np.where(
            scene < 1 / 12, (3 * scene) ** 0.5, 0.17883277 * np.log(abs(12 * scene - 0.28466892)) + 0.55991073
        )
    np.testing.assert_allclose(shown(*signal), [190, 80, 120], atol=3)


def test_the_largest_stream_is_taken_and_cover_art_is_not(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        streams = [container.add_stream(codec, rate=24) for codec in ("libx264", "libx264", "mjpeg")]
        streams[2].disposition = av.stream.Disposition.attached_pic.value
        for stream, side, pix_fmt in zip(streams, (32, 64, 128), ("yuv420p", "yuv420p", "yuvj420p"), strict=True):
            stream.height, stream.width, stream.pix_fmt = side, side, pix_fmt
        for stream, frames in zip(
            streams, (numbered_frames(9)[4:], numbered_frames(5), numbered_frames(1)), strict=True
        ):
            for index, pixels in enumerate(frames):
                frame = av.VideoFrame.from_ndarray(pixels)
                frame.pts = index
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
    assert frame_numbers(read(tmp_path / "a.mp4").frames) == [0, 1, 2, 3, 4]


OPEN_GOP = {"x264-params": "open-gop=1:keyint=12:scenecut=0:b-adapt=0:bframes=3"}
B_FRAMES = {"g": "12", "bf": "2", "sc_threshold": "1000000000"}


@pytest.mark.parametrize(
    ("suffix", "codec", "coding", "audio_codec"),
    [
        ("avi", "mpeg4", B_FRAMES, "pcm_s16le"),
        ("avi", "libx264", OPEN_GOP, "pcm_s16le"),
        ("mp4", "libx264", OPEN_GOP, "aac"),
        ("mkv", "libx264", OPEN_GOP, "ac3"),
        ("ts", "mpeg2video", B_FRAMES, "mp2"),
        ("mpg", "mpeg2video", B_FRAMES, "mp2"),
        ("vob", "mpeg2video", B_FRAMES, "ac3"),
    ],
)
def test_a_cut_from_anywhere_has_its_own_frames_and_sound(tmp_path, suffix, codec, coding, audio_codec):
    """A decoder that starts at such a key frame drops the frames that lean on the one before."""
    sound = {"sound": beep(3, 4), "audio_codec": audio_codec}
    path = write_video(tmp_path / f"a.{suffix}", numbered_frames(96), codec=codec, coding=coding, **sound)
    heard = onset(read(path, num_frames=90).sound)
    for first in range(54, 66):
        clip = read(path, entry={"start": first / 24}, num_frames=22)
        assert frame_numbers(clip.frames) == list(range(first, first + 22))
        assert first / 24 + onset(clip.sound) == pytest.approx(heard, abs=0.005)


def test_only_the_part_used_is_decoded(tmp_path, monkeypatch):
    path, decoded, original = write_video(tmp_path / "a.mp4", numbered_frames(2000)), [], video.timed_frames
    monkeypatch.setattr(video, "timed_frames", lambda *args: (decoded.append(1) or frame for frame in original(*args)))
    assert frame_numbers(read(path, num_frames=22, long_clips="middle").frames) == [n % 256 for n in range(989, 1011)]
    assert len(decoded) < 120  # twice, from the key frame before


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(1, lambda p: p), (6, np.rot90), (3, lambda p: np.rot90(p, 2)), (2, np.fliplr)]
)
def test_stills_and_their_exif_rotation(tmp_path, suffix, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored(quadrants(128, 256))).save(tmp_path / f"a.{suffix}", exif=exif)
    clip = read(tmp_path / f"a.{suffix}", resolution=[64, 128])
    assert_close(clip.frames, quadrants(64, 128)[None])
    assert clip.sound is None


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "rgb"),
    [
        ("RGBA", (255, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 128), "webp", (127, 127, 127)),
        ("LA", (10, 255), "png", (10, 10, 10)),
        ("L", 90, "jpg", (90, 90, 90)),
        ("I;16", 90 * 257, "png", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("1", 1, "png", (255, 255, 255)),
    ],
)
def test_still_modes(tmp_path, mode, value, suffix, rgb):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.new(mode, (70, 70), value).save(
        tmp_path / f"a.{suffix}", **{"icc_profile": profile} if mode == "RGBA" else {}
    )
    np.testing.assert_allclose(read(tmp_path / f"a.{suffix}").frames[0, 9, 9], rgb, atol=2)


def test_unusable_files_say_why(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", numbered_frames(39)).read_bytes()
    for name, content in (("empty.mp4", b""), ("cut.mp4", whole[: len(whole) // 2]), ("text.png", b"hello")):
        (tmp_path / name).write_bytes(content)
    write_video(tmp_path / "short.mp4", numbered_frames(4))
    Image.new("1", (20_000, 40)).save(tmp_path / "huge.png")
    reasons = {
        "empty.mp4": "damaged",
        "cut.mp4": "damaged",
        "text.png": "as an image",
        "short.mp4": "has 4 frames",
        "huge.png": "over the limit",
    }
    for name, reason in reasons.items():
        with pytest.raises(DataError, match=reason):
            read(tmp_path / name)
    with pytest.raises(DataError, match="past its end"):
        read(tmp_path / "whole.mp4", entry={"start": 9.0})


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "real.ts", numbered_frames(22))
    with socket.create_server(("127.0.0.1", 0)) as server:
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        for text in ("ffconcat version 1.0\nfile real.ts\n", hls.format("real.ts"), hls.format(address)):
            for name in ("list.mp4", "list.m3u8"):
                (tmp_path / name).write_text(text)
                with pytest.raises(DataError, match="playlist"):
                    read(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@needs_shared
@pytest.mark.parametrize(
    ("name", "shape", "sounds"),
    [
        ("bigbuckbunny", (124, 96, 160), True),
        ("nasa_13013", (124, 96, 160), True),
        ("nasa_13013_hdr", (124, 96, 160), False),
        ("nasa_13013_rotated", (5, 160, 96), False),
        ("bt709_full_range", (22, 96, 160), False),
        ("test_non_zero_start", (5, 96, 160), False),
    ],
)
def test_real_footage(name, shape, sounds):
    path = SHARED / "footage" / f"{name}.mp4"
    clip = read(path, resolution=[96, 160])
    assert (clip.frames.shape[:3], clip.sound is not None) == (shape, sounds)
    with av.open(str(path)) as container:
        frame = next(container.decode(container.streams.best("video")))
        first = frame.to_image().rotate(frame.rotation, expand=True)
    if "hdr" not in name:  # compared at a quarter of the size, since our crop is to whole pixels and Pillow's is not
        ours, theirs = Image.fromarray(clip.frames[0]), ImageOps.fit(first, shape[:0:-1])
        assert_close(np.array(ours.reduce(4)), np.array(theirs.reduce(4)), mean_error=6)
