"""Sound and pictures as recorders, phones and editors write them."""

import itertools
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from h3core.media import audio, video
from h3core.media.clip import Cut
from tests.data.support import look
from tests.footage import numbered_frames, read, write_sound, write_video


def tone(seconds, rate=48000):
    return np.tile(0.5 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate), (2, 1)).astype(np.float32)


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def restamped(source, target, offsets):
    """A copy whose sound packets' timestamps are off by these milliseconds, in turn."""
    with av.open(str(source)) as reader, av.open(str(target), "w") as writer:
        streams = {stream: writer.add_stream_from_template(stream) for stream in reader.streams}
        offsets = itertools.cycle(offsets)
        for packet in filter(lambda packet: packet.size, reader.demux()):
            if packet.stream.type == "audio":
                packet.pts = packet.dts = packet.pts + int(Fraction(next(offsets), 1000) / packet.time_base)
            packet.stream = streams[packet.stream]
            writer.mux(packet)
    return target


def test_wobbling_timestamps_leave_the_sound_unbroken(tmp_path):
    clean = write_video(tmp_path / "clean.mkv", numbered_frames(24), sound=tone(1), audio_codec="flac")
    wobbling = restamped(clean, tmp_path / "wobbling.mkv", [0, 10, -10, 3, -10, 10])
    np.testing.assert_allclose(read(wobbling).sound, read(clean).sound, atol=1e-6)


def test_missing_sound_is_named_and_not_trained(tmp_path, caplog):
    write_video(tmp_path / "dropout.mkv", numbered_frames(24), sound=tone(1), gap=(0.2, 0.7))
    write_video(tmp_path / "early.mp4", numbered_frames(24), sound=tone(0.1))
    write_video(tmp_path / "whole.mp4", numbered_frames(24), sound=tone(0.85))
    assert [item.has_audio for item in look(tmp_path, default_caption="x", review=True).train] == [False, False, True]
    assert "dropout.mkv, early.mp4: the sound has a long gap" in caplog.text


def test_an_mp3_with_other_bytes_in_it_is_read_to_its_end(tmp_path):
    write_sound(tmp_path / "a.mp3", tone(1), "libmp3lame", 48000)
    plain = (tmp_path / "a.mp3").read_bytes()
    for name, content, seconds in (("zeros", plain + bytes(2000), 1), ("joined", plain * 2, 2)):
        (tmp_path / f"{name}.mp3").write_bytes(content)
        assert audio.sound_duration(tmp_path / f"{name}.mp3") == pytest.approx(seconds, abs=0.1)


def count_decoded(monkeypatch, module, name):
    decoded, original = [], getattr(module, name)

    def counting(*arguments):
        for timed in original(*arguments):
            decoded.append(timed[0])
            yield timed

    monkeypatch.setattr(module, name, counting)
    return decoded


def test_a_late_window_of_an_mp3_is_exact_and_decodes_only_its_surroundings(tmp_path, monkeypatch):
    write_sound(path := tmp_path / "a.mp3", noise(2, 20 * 32000) / 4, "libmp3lame", 32000)
    with av.open(str(path)) as container:
        whole = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)
    decoded = count_decoded(monkeypatch, audio, "timed_sound")
    window = audio.read_sound(path, 18.25, 32000, 32000, separate=True)
    np.testing.assert_allclose(window, whole[:, 584_000:616_000], atol=1e-6)
    assert min(decoded) > 17


def test_a_late_window_of_an_mpg_is_exact_and_decodes_only_its_surroundings(tmp_path, monkeypatch):
    frames = (noise(200, 64, 64, 3) * 255).astype(np.uint8)
    path = write_video(tmp_path / "a.mpg", frames, codec="mpeg2video", coding={"bf": "2", "g": "12"})
    picture = video.probe_video(path)
    whole = video.read_frames(path, picture, Cut(0.0, 200, 64, 64))
    decoded = count_decoded(monkeypatch, video, "timed_frames")
    for first in (155, 168, 178):
        window = video.read_frames(path, picture, Cut(first / 24, 22, 64, 64))
        np.testing.assert_array_equal(window, whole[first : first + 22])
    assert min(decoded) > 3


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_a_transparent_webm_goes_over_white(tmp_path, codec):
    frames = np.zeros((5, 64, 64, 4), np.uint8)
    frames[..., 1], frames[:, 16:48, 16:48] = 255, (255, 0, 0, 255)
    options = {"pix_fmt": "yuva420p", "source_format": "rgba", "coding": {"auto-alt-ref": "0"}}
    frame = read(write_video(tmp_path / "a.webm", frames, codec=codec, **options)).frames[-1]
    np.testing.assert_allclose([frame[2, 2], frame[32, 32]], [(255, 255, 255), (255, 0, 0)], atol=8)


def test_a_phones_heic_is_read_upright(tmp_path):
    image, exif = Image.new("RGB", (128, 64), "blue"), Image.Exif()
    image.paste("red", (0, 0, 64, 64))
    exif[0x0112] = 6  # to be turned clockwise, which brings the left half to the top
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(tmp_path / "a.HEIC", exif=exif.tobytes())
    (frame,) = read(tmp_path / "a.HEIC", resolution=(128, 64)).frames
    assert frame.shape == (128, 64, 3)
    np.testing.assert_allclose([frame[8, 32], frame[120, 32]], [(255, 0, 0), (0, 0, 255)], atol=12)


def test_rare_colours(tmp_path):
    planes = np.broadcast_to(np.array([100, 148, 98], np.uint8)[:, None, None], (5, 3, 64, 64)).copy()
    options = {"pix_fmt": "yuv444p", "source_format": "yuv444p", "colorspace": 8, "color_range": 2}
    pixel = read(write_video(tmp_path / "ycgco.mp4", planes, **options)).frames[0, 9, 9]
    np.testing.assert_allclose(pixel, (100 - 20 - 30, 100 + 20, 100 - 20 + 30), atol=2)
    Image.new("I;16", (64, 64), 1000).save(tmp_path / "grey.png", transparency=1000)
    assert read(tmp_path / "grey.png").frames.min() == 255
