"""A flash and a beep at one instant stay together."""

import av
import numpy as np
import pytest

from h3core import Clip, DataError
from h3core.media.audio import read_sound
from h3core.media.video import probe_video
from h3core.media.write import write_mp4
from tests.footage import beep, numbered_frames, onset, read, write_sound, write_video
from tests.support import SHARED, needs_shared

FLASH = 3.0  # seconds


def flash(fps=24, seconds=5):
    frames = np.zeros((fps * seconds, 32, 32, 3), np.uint8)
    frames[round(FLASH * fps) :] = 255
    return frames


def assert_in_sync(path, audio_path=None, tolerance=0.005):
    for start in (0.0, 2.5):  # with and without seeking
        clip = read(path, audio_path, {"start": start}, resolution=32)
        assert np.argmax(clip.frames[:, 0, 0, 0] > 127) / 24 == FLASH - start
        assert onset(clip.sound) == pytest.approx(FLASH - start, abs=tolerance)
        assert clip.sound.shape == (2, 800 * round(len(clip.frames) / 24 * 40))


@pytest.mark.parametrize(
    ("suffix", "codec", "audio_codec", "rate", "fps"),
    [
        ("mp4", "libx264", "aac", 48000, 30),
        ("mp4", "libx264", "aac", 8000, 25),
        ("mov", "libx264", "pcm_s16le", 96000, 60),
        ("mkv", "libx264", "aac", 22050, 24),
        ("mkv", "libx264", "flac", 32000, 24),
        ("webm", "libvpx-vp9", "libopus", 48000, 30),
        ("avi", "mpeg4", "pcm_s16le", 44100, 25),
        ("ts", "libx264", "aac", 48000, 25),
    ],
)
def test_containers_and_rates(tmp_path, suffix, codec, audio_codec, rate, fps):
    sound = {"sound": beep(FLASH, 5, rate), "audio_codec": audio_codec, "rate": rate}
    assert_in_sync(write_video(tmp_path / f"a.{suffix}", flash(fps), fps, codec, **sound))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("video_start", "sound_start", "seconds", "gap"),
    [
        (0, 0.7, 5, None),
        (0, 2.8, 2, None),
        (1.5, 0, 7, None),
        (9, 9, 5, None),
        (0, 0, 3.3, None),
        (0, 0, 5, (1, 1.2)),
        (0, 0, 5, (2.7, 2.75)),
    ],
    ids=["late", "very late", "early", "both shifted", "ends early", "gap", "small gap"],
)
def test_tracks_that_do_not_line_up(tmp_path, suffix, video_start, sound_start, seconds, gap):
    sound = beep(video_start + FLASH - sound_start, seconds)
    options = {"start": video_start, "sound": sound, "sound_start": sound_start, "gap": gap}
    path = write_video(tmp_path / f"a.{suffix}", flash(), **options)
    for start in (0.0, 2.5):
        sound = read_sound(path, probe_video(path).origin + start, 4 * 32000, 32000)
        assert onset(sound) == pytest.approx(FLASH - start, abs=0.005)
    is_whole = sound_start <= video_start and seconds >= 5
    assert (read(path, resolution=32).sound is not None) == is_whole  # what is missing is not trained as silence


@pytest.mark.parametrize(
    ("suffix", "codec"), [("wav", "pcm_s24le"), ("mp3", "libmp3lame"), ("flac", "flac"), ("m4a", "aac")]
)
def test_a_sound_file_beside_the_clip_replaces_its_track(tmp_path, suffix, codec):
    write_sound(tmp_path / f"a.{suffix}", beep(FLASH, 5, 44100), codec)
    assert_in_sync(write_video(tmp_path / "a.mp4", flash(), start=4, sound=beep(1, 9)), tmp_path / f"a.{suffix}")


@pytest.mark.parametrize(
    ("channels", "channel", "gains"),
    [
        (1, 0, (1, 1)),
        (2, 0, (1, 0)),
        (2, 1, (0, 1)),
        (6, 2, (0.707, 0.707)),
        (6, 5, (0, 0.707)),
        (8, 2, (0.707, 0.707)),
    ],
)
@pytest.mark.parametrize("audio_codec", ["flac", "pcm_s16le"])
def test_channels(tmp_path, channels, channel, gains, audio_codec):
    sound = beep(0.2, 1, channels=channels, channel=channel)
    clip = read(write_video(tmp_path / "a.mkv", numbered_frames(22), sound=sound, audio_codec=audio_codec))
    np.testing.assert_allclose(np.abs(clip.sound).max(axis=1) / 0.5, gains, atol=0.03)
    assert np.abs(np.fft.rfft(clip.sound.sum(axis=0), 32000)).argmax() == 1000


def test_an_empty_track_and_a_stride_give_no_sound(tmp_path):
    assert read(write_video(tmp_path / "a.mp4", numbered_frames(22), sound=beep(9, 1))).sound is None
    assert read(write_video(tmp_path / "b.mp4", numbered_frames(44), sound=beep(0.1, 2)), frame_stride=2).sound is None


def test_a_track_that_cannot_be_decoded_is_a_fault(tmp_path):
    path = write_video(tmp_path / "a.mkv", numbered_frames(22), sound=beep(0, 1))
    content = path.read_bytes()
    with av.open(str(path)) as container:
        packets = [bytes(packet) for packet in container.demux(audio=0) if packet.size > 40]
    (tmp_path / "unknown.mkv").write_bytes(content.replace(b"A_AAC", b"A_XYZ"))
    for packet in packets:
        content = content.replace(packet, b"\xa5" * len(packet))
    (tmp_path / "garbled.mkv").write_bytes(content)
    (tmp_path / "a.wav").write_text("no sound file")
    for arguments in ([tmp_path / "unknown.mkv"], [tmp_path / "garbled.mkv"], [path, tmp_path / "a.wav"]):
        with pytest.raises(DataError, match="its sound"):
            read(*arguments)


@pytest.mark.parametrize("lossless", [False, True])
def test_what_we_write_stays_in_sync(tmp_path, lossless):
    write_mp4(tmp_path / "a.mp4", Clip(flash(), beep(FLASH, 5, 32000)), lossless=lossless)
    assert_in_sync(tmp_path / "a.mp4")


@needs_shared
def test_the_better_of_two_tracks_is_taken():
    sound = read(SHARED / "footage" / "nasa_13013.mp4").sound
    power = np.abs(np.fft.rfft(sound[0])) ** 2
    above = power[np.fft.rfftfreq(sound.shape[1], 1 / 32000) > 4500].sum() / power.sum()
    assert above > 1e-5  # the 8 kHz track has nothing there
