"""Edits reach the files that `train` reads, and nothing is lost."""

import errno
import json
import os
import re

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

from h3core.prepare.rows import Memory, as_lines, note_key
from h3core.ui.fields import caption_from, fields_of, replaced
from tests.data.support import captions, look, png
from tests.footage import beep, numbered_frames, write_video

SPOKEN = (
    "integrated_multimodal_description: [Shot 1] Anime, a hall. A man (S1) says: <d>[German] Hallo.</d> [Shot 2] At "
    "00:01.000, a door. She (S2) asks: <d>[English] Who?</d>\n\noverall_soundscape: Rain.\n\nnon_diegetic_music: N/A"
)


@pytest.fixture
def clips(home):
    for name in "ab":
        write_video(home / "set" / f"{name}.mp4", numbered_frames(48))
        (home / "set" / f"{name}.txt").write_text(f"clip {name}")
    return home / "set"


@pytest.fixture
def page(app, client):
    class Page:
        def clips(self):
            return app.extensions["h3core"].checks("set").dataset.read()

        def post(self, route, clip=None, **data):
            own = {"id": clip.id, "place": clip.place} if clip else {}
            return client.post(f"/dataset/{route}", data={"name": "set", **own, **data})

        def edit(self, clip, caption=None, start="", end=""):
            fields = fields_of(clip.captions[0] if caption is None else caption)
            return self.post("edit", clip, draft=json.dumps({"captions": [fields], "start": start, "end": end}))

    return Page()


def test_a_caption_has_its_speakers_as_fields():
    fields = fields_of(SPOKEN)
    assert (fields["description"], fields["soundscape"], fields["is_raw"]) == (
        "[Shot 1] Anime, a hall.",
        "Rain.",
        False,
    )
    assert [line["speaker"] for line in fields["lines"]] == ["A man (S1) says:", "She (S2) asks:"]
    fields["lines"].append({"speaker": "Anna", "language": "Thai", "words": "x"})
    assert caption_from(fields) == SPOKEN.replace("Who?</d>", "Who?</d> Anna (S3) says: <d>[Thai] x</d>")


def test_removing_speech_or_replacing_a_word_harms_nothing_else():
    fields = fields_of("A woman sits at a\ntable and says: <d>[English] Hi.</d> She (S1) says: <d>[English] Bye.</d>")
    assert (
        caption_from(fields | {"lines": [line | {"words": ""} for line in fields["lines"]]})
        == "A woman sits at a table."
    )
    assert replaced(SPOKEN, "d", "D") == SPOKEN.replace("door", "Door")


@given(st.lists(st.sampled_from([*SPOKEN.split(" "), "<d>", "</d>", "\n", "。", "[]"])))
def test_the_fields_never_change_a_caption(words):
    assert caption_from(fields_of(caption := " ".join(words))).split() == caption.split()


def test_txt_captions_stay_files_until_the_first_trim_and_all_can_be_undone(page, clips):
    (clips / "a.png").write_bytes(png())  # shares a.txt
    before = {path.name: path.read_bytes() for path in clips.iterdir()}
    assert page.edit(page.clips()[0], "<b>é</b>").status_code == 200
    assert page.post("replace", old="clip", new=r"take \1").status_code == 200
    assert not (clips / "metadata.jsonl").exists()
    assert page.edit(page.clips()[2], start="0,5", end="1.5").status_code == 200
    page.post("leave-out", page.clips()[1])
    assert captions(clips) == {"a.mp4": "<b>é</b>", "b.mp4": r"take \1 b"}
    assert look(clips).train[1].span[:2] == (0.5, 1.5)
    assert [page.post("undo").status_code for _ in range(5)] == [200] * 4 + [400]
    assert {path.name: path.read_bytes() for path in clips.iterdir()} == before


def test_an_emptied_caption_does_not_bring_back_the_file_beside_it_unseen(page, clips):
    (clips / "metadata.jsonl").write_text(
        '{"video": "a.mp4", "caption": "one"}\n{"video": "b.mp4", "caption": "two"}\n'
    )
    (clips / "b.txt").unlink()
    assert "a.txt" in page.edit(page.clips()[0], " ").json["error"]
    assert page.edit(page.clips()[1], " ").status_code == 200
    assert [clip.captions for clip in page.clips()] == [["one"], [""]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "My clips\nfile_name;Text;rating\na.mp4;one;5\nb.mp4;two;4\n"),
        (
            "metadata.json",
            '[{"video": "a.mp4", "prompt": "one", "rating": "5"}, {"video": "b.mp4", "prompt": "two", "rating": "4"}]',
        ),
    ],
)
def test_a_manifest_keeps_its_format_and_its_other_columns(page, clips, name, text):
    (clips / name).write_text(text)
    first, second = page.clips()
    assert page.edit(first, SPOKEN, end="1").status_code == 200
    assert page.edit(second, 'a; "b"').status_code == 200
    items = look(clips, ["rating"]).train
    assert [(item.captions[0], item.columns["rating"], item.span.end) for item in items] == [
        (SPOKEN, "5", 1),
        ('a; "b"', "4", 2),
    ]
    assert (clips / name).read_text("utf-8-sig").startswith(text[:22] if name.endswith("csv") else "[")


def test_a_file_that_comes_after_the_manifest_can_be_brought_in(page, clips, client):
    page.post("leave-out", page.clips()[1])
    (clips / "c.png").write_bytes(png())
    keys = re.findall(r'name="key" value="(\w+)"', client.get("/dataset?name=set&show=out").text)
    assert [page.post("bring-back", key=key).status_code for key in keys] == [200, 200]
    assert list(captions(clips, default_caption="x")) == ["a.mp4", "b.mp4", "c.png"]


def test_a_change_made_elsewhere_is_never_overwritten(page, clips):
    first, second = page.clips()
    (clips / "a.txt").write_text("theirs")
    refused = page.edit(first, "mine")
    assert (refused.status_code, refused.json["theirs"]) == (409, "theirs")
    assert page.edit(second, "mine").status_code == 200
    (clips / "b.txt").write_text("theirs too")
    assert page.post("undo").status_code == 409
    assert captions(clips) == {"a.mp4": "theirs", "b.mp4": "theirs too"}


@pytest.mark.parametrize("failing", ["a.txt", ".json"])
def test_a_full_disk_is_shown_and_changes_nothing(page, clips, monkeypatch, failing):
    replace = os.replace

    def full(old, new):
        if str(new).endswith(failing):
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(old, new)

    monkeypatch.setattr(os, "replace", full)
    assert "the disk is full" in page.edit(page.clips()[0], "mine").json["error"]
    assert (sorted(os.listdir(clips)), (clips / "a.txt").read_text()) == (
        ["a.mp4", "a.txt", "b.mp4", "b.txt"],
        "clip a",
    )
    assert page.post("undo").status_code == 400


def test_an_impossible_trim_is_refused_and_a_warning_stands_on_its_clip(page, clips, client):
    assert "lasts 2.000 s" in page.edit(page.clips()[0], end="9").json["error"]
    assert "has no sound" in page.edit(page.clips()[1], SPOKEN).json["notes"][-1]
    noted = client.get("/dataset?name=set&show=notes").text
    assert ("b.mp4" in noted, "a.mp4" in noted) == (True, False)


def test_footage_that_a_browser_cannot_play_gets_a_preview_with_its_sound(page, clips, client, tmp_path):
    write_video(clips / "c.mp4", numbered_frames(48), codec="libx265", sound=beep(1.2, 2))
    usual, _, hevc = (client.get(f"/clip/play?name=set&id={clip.id}&start=1&end=").json for clip in page.clips())
    assert client.get(usual["url"], headers={"Range": "bytes=0-9"}).data == (clips / "a.mp4").read_bytes()[:10]
    (tmp_path / "preview.mp4").write_bytes(client.get(hevc["url"]).data)
    with av.open(tmp_path / "preview.mp4") as container:
        assert [stream.codec_context.name for stream in container.streams] == ["h264", "aac"]
        assert (hevc["offset"], container.streams.video[0].frames) == (1, 24)


def test_prepares_note_stands_on_its_clip_until_the_row_is_edited(page, clips, client):
    rows = [{"video": f"{name}.mp4", "caption": name} for name in "ab"]
    (clips / "metadata.jsonl").write_text(as_lines(rows))
    Memory(clips).put("notes", {note_key(rows[1]): ["Listen to its end."]})
    cards = client.get("/dataset?name=set").text.split("<article")[1:]
    assert ["Listen to its end." in card for card in cards] == [False, True]
    assert "Listen to its end." not in page.edit(page.clips()[1], "mine").json["notes"]
