"""What the cache remembers of a dataset."""

import pytest

from h3core import DataError
from h3core.data.cache import Cache
from tests.data.support import look
from tests.footage import beep, write_sound


def test_the_sound_of_a_deleted_clip_is_no_sample(put):
    folder = put("a.mp4", "b.mp4")
    for name in "ab":
        write_sound(folder / f"{name}.wav", beep(0.3, 2, 44100), "pcm_s16le")
    both = look(folder, default_caption="x").train
    content = (folder / "b.mp4").read_bytes()
    for name in "ab":
        (folder / f"{name}.mp4").unlink()
    assert look(folder, default_caption="x").train == look(folder, default_caption="x").train == both
    assert look(folder, default_caption="other").train == []

    (folder / "b.mp4").write_bytes(content)
    for _ in range(2):
        found = look(folder, default_caption="x")
        assert [item.file for item in found.train] == ["b.mp4"]
        assert "a clip that is gone" in dict(found.skipped)["a.wav"]


def test_a_damaged_listing_is_an_error(put):
    folder = put("a.mp4", "b.mp4")
    look(folder, default_caption="x")
    (listing,) = Cache(None).root.rglob("*.jsonl")
    whole = listing.read_bytes()
    for clip in folder.iterdir():
        clip.unlink()
    for damaged in (b"", whole[:-9], b"".join(whole.splitlines(keepends=True)[:-1]), whole.replace(b'["x"]', b'["y"]')):
        listing.write_bytes(damaged)
        with pytest.raises(DataError, match=r"listing .* is damaged"):
            look(folder, default_caption="x")
