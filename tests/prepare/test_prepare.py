"""`h3core prepare`, with stand-ins for its models and with small real ones."""

import itertools
import json
import os
import re
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

pytest.importorskip("scenedetect", reason="needs the prepare extra")

from h3core.cli import main
from h3core.data.items import decode
from h3core.files import digest
from h3core.geometry import Geometry
from h3core.media.audio import resample
from h3core.prepare import describing, pauses, speech
from h3core.weights import side_models
from h3core.weights.remote import cached_snapshot
from tests.data.support import look
from tests.footage import add_sound, encode_sound, write_sound, write_video
from tests.prepare.speaking import RATE, music, speak, write_speaking

WORDS = {300: "low", 600: "middle", 1200: "high"}  # the stand-in hears a tone as a word
WHISPER, VLM = "openai/whisper-tiny", "HuggingFaceTB/SmolVLM-256M-Instruct"


def word(pitch, seconds=1.2):
    return 0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * RATE)) / RATE).astype(np.float32)


@pytest.fixture
def calls(monkeypatch):
    """What the stand-ins were asked. A call raises whatever is put under "fail"."""
    calls = {"hear": 0, "describe": 0}

    class Listener:
        def __init__(self, *_):
            pass

        def hear(self, sound, file):
            calls["hear"] += 1
            spectrum = np.abs(np.fft.rfft(sound, 4 * 16000))
            return speech.Heard(" ".join(text for pitch, text in WORDS.items() if spectrum[4 * pitch] > 100), "German")

        def word_gaps(self, sound, language):
            return []

    class Describer(Listener):
        def describe(self, images, trigger):
            calls["describe"] += 1
            if calls["describe"] == calls.get("interrupt at"):
                raise KeyboardInterrupt
            return f"A man on {['red', 'green', 'blue'][np.asarray(images[0])[2, 2].argmax()]}."

    def detect(sound):
        return np.abs(np.pad(sound, (0, -len(sound) % 512))).reshape(-1, 512).max(axis=1) > 0.1

    monkeypatch.setattr(speech, "Listener", Listener)
    monkeypatch.setattr(describing, "Describer", Describer)
    monkeypatch.setattr(pauses, "load_voice_detector", lambda: detect)
    monkeypatch.setattr(side_models, "look_up", lambda name, flag: (2**30, None))
    return calls


@pytest.fixture
def source(tmp_path):
    write_speaking(tmp_path / "raw" / "a #1.mp4", [0.3, word(300), 0.6, word(600), 0.4, "CUT", 0.3, word(1200), 0.6])
    return tmp_path / "raw"


def prepare(source, *flags, code=0):
    assert main(["prepare", str(source), str(source.parent / "set"), "--frames", "39", *flags]) == code
    manifest = source.parent / "set" / "metadata.jsonl"
    return [json.loads(line) for line in manifest.read_text("utf-8").splitlines()] if code == 0 else None


def write_rows(source, *rows):
    (source.parent / "set" / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def said(caption):
    return "".join(re.findall(r"<d>(.*)</d>", caption))


def test_train_reads_the_manifest_as_it_is(source, calls, caplog):
    Image.new("RGB", (64, 64), "green").save(source / "b.png")
    (source / "b.txt").write_text("<script>my own</script> words")
    write_sound(source / "c.wav", np.pad(word(600), 5000)[None], "pcm_s16le", RATE)
    (source / "bad.mp4").write_text("junk")
    before = {file: file.read_bytes() for file in source.iterdir()}
    rows = prepare(source, "--trigger", "m4ren")
    assert {file: file.read_bytes() for file in source.iterdir()} == before
    assert "Leaving out bad.mp4" in caplog.text
    assert [said(row["caption"]) for row in rows] == [f"[German] {text}" for text in WORDS.values()] + [
        "",
        "[German] middle",
    ]
    assert "[Shot 1] Live-action, m4ren on blue. m4ren (S1) says:" in rows[2]["caption"]
    assert "m4ren, <script>my own</script> words." in rows[3]["caption"]
    assert "<script>my" not in (source.parent / "set" / "clips.html").read_text("utf-8")

    caplog.clear()
    items = look(source.parent / "set", review=True).train
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    for item, row, colour in zip(items, rows, (0, 0, 2), strict=False):
        assert item.cut.num_frames == round((row["end"] - row["start"]) * 24)
        assert set(decode(item, Geometry()).frames[:, 2, 2].argmax(axis=1)) == {colour}


def test_it_resumes_adds_files_and_keeps_what_the_user_changed(source, calls):
    calls["interrupt at"] = 2
    prepare(source, code=130)
    first, second, third = prepare(source)
    assert (calls["hear"], calls["describe"]) == (3, 4)

    edited = first | {"caption": "mine", "end": first["end"] + 0.1}
    (source.parent / "set" / "metadata.jsonl").write_text(f"{json.dumps(edited)}\n{json.dumps(third)}\n")
    Image.new("RGB", (64, 64), "green").save(source / "new.png")
    *kept, new = prepare(source)
    assert (kept, new["video"]) == ([edited, third], "../raw/new.png")
    assert (calls["hear"], calls["describe"]) == (3, 5)

    for _ in range(2):
        rows = prepare(source, "--trigger", "sks")
        assert (len(rows), rows[0], rows[1]["start"]) == (3, edited, third["start"])
        assert "sks on blue" in rows[1]["caption"]
    assert second["start"] not in [row.get("start") for row in rows]


def test_rows_follow_a_source_that_is_moved_or_renamed(source, calls):
    Image.new("RGB", (64, 64), "green").save(source / "b.png")
    Image.new("RGB", (64, 64), "blue").save(source / "c.png")
    first, _, third, green, blue = prepare(source)
    write_rows(source, first | {"caption": "mine"}, third, green | {"caption": "green"}, blue)
    asked, moved = dict(calls), source.rename(source.with_name("footage"))
    for old, new in (("a #1.mp4", "take.mp4"), ("b.png", "x.png"), ("c.png", "b.png"), ("x.png", "c.png")):
        (moved / old).rename(moved / new)
    assert prepare(moved) == [
        first | {"caption": "mine", "video": "../footage/take.mp4"},
        third | {"video": "../footage/take.mp4"},
        green | {"caption": "green", "video": "../footage/c.png"},
        blue | {"video": "../footage/b.png"},
    ]
    assert calls == asked

    (moved / "b.png").replace(moved / "c.png")  # the corrected file is gone, and another has its name
    assert prepare(moved)[2:] == [blue | {"video": "../footage/c.png"}]
    assert '"green"' in (moved.parent / "set" / ".h3core-prepare" / "replaced-rows.jsonl").read_text()


@pytest.mark.parametrize("renames", range(1, 5))
def test_no_moment_of_a_kill_loses_track_of_the_rows(tmp_path, calls, monkeypatch, renames):
    (source := tmp_path / "raw").mkdir()
    Image.new("RGB", (64, 64), "green").save(source / "b.png")
    prepare(source, "--trigger", "first")
    replace, seen = os.replace, []

    def dying(old, new):
        replace(old, new)
        seen.extend([new] * (Path(new).name in ("record.json", "metadata.jsonl", "next-rows.jsonl")))
        if len(seen) == renames:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", dying)
        prepare(source, "--trigger", "second", code=130)
    (row,) = prepare(source, "--trigger", "third")
    assert "third on green" in row["caption"]


def test_rows_of_the_first_version_stay_until_the_manifest_is_deleted(tmp_path, calls, caplog):
    (source := tmp_path / "raw").mkdir()
    Image.new("RGB", (64, 64), "green").save(source / "b.png")
    row, stat = {"video": "../raw/b.png", "caption": "approved"}, (source / "b.png").stat()
    models = {"speech_model": "openai/whisper-large-v3", "describe_model": "Qwen/Qwen3-VL-4B-Instruct"}
    options = {"frames": 39, "trigger": None, "language": None, "style": "Live-action"} | models
    key = ("rows", row["video"], digest("b.png", [("b.png", stat.st_size, stat.st_mtime_ns)]), [], options)
    (stored := tmp_path / "set" / ".h3core-prepare" / "v1").mkdir(parents=True)
    (stored / f"{digest(key)}.json").write_text(json.dumps([row | {"notes": []}]))
    (stored / f"{digest('written')}.json").write_text(json.dumps({row["video"]: [row]}))
    write_rows(source, row)
    assert prepare(source) == [row]
    assert "An earlier h3core wrote this row" in caplog.text
    (tmp_path / "set" / "metadata.jsonl").unlink()
    assert "a man on green" in prepare(source)[0]["caption"]


def test_each_subject_gets_its_own_files(tmp_path, calls, caplog):
    for name in ("Anna/a.png", "10_bert/b.png", "c.png", "d.png"):
        (tmp_path / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 64), "green").save(tmp_path / "raw" / name)
    (tmp_path / "raw" / "c.txt").write_text("Anna waves")
    (tmp_path / "raw" / "Anna" / "a.txt").write_text("[trigger] hugs bert")
    rows = prepare(tmp_path / "raw", "--trigger", "anna", "--trigger", "bert")
    assert {Path(row["video"]).stem: re.search("Live-action, (.*)", row["caption"])[1] for row in rows} == {
        "a": "anna hugs bert.",
        "b": "bert on green.",
        "c": "Anna waves.",
        "d": "a man on green.",
    }
    assert "d.png: Neither its folder nor its caption names one of anna, bert" in caplog.text


def test_speakers_languages_and_signs_stay_as_the_user_wrote_them(source, calls):
    text = 'A sign that says "high". A man (S1) says: <d>[French] low</d> A woman (S2) asks: <d>[Thai] middle</d>'
    (source / "a #1.txt").write_text(text)
    assert [re.search("Live-action, (.*)", row["caption"])[1] for row in prepare(source)] == [
        'A sign that says "high". A man (S1) says: <d>[French] low</d>',
        'A sign that says "high". A woman (S2) asks: <d>[Thai] middle</d>',
        'A sign that says "high". The speaker (S1) says: <d>[German] high</d>',
    ]


def test_subtitles_replace_what_whisper_hears(source, calls, caplog):
    cues = "00:00.300 --> 00:01.500\n<v Anna>Eins, zwei.\n\n00:02.100 --> 00:03.300\n- Drei?\n- Vier! [lacht]\n"
    (source / "a #1.fr.vtt").write_text(f"WEBVTT\n\n{cues}")
    assert [re.search(r"on \w+\. (.*)", row["caption"])[1] for row in prepare(source)] == [
        "Anna (S1) says: <d>[French] Eins, zwei.</d>",
        "Anna (S1) says: <d>[French] Drei?</d> Another speaker (S2) says: <d>[French] Vier!</d>",
        "The speaker (S2) says: <d>[French] high</d>",
    ]
    assert all(part in caplog.text for part in ("may be a translation", "remark [lacht]", "these are Whisper's"))


def test_trimmed_and_out_of_phase_sound_keeps_all_its_words(tmp_path, calls):
    (source := tmp_path / "raw").mkdir()
    write_sound(source / "a.wav", np.stack([word(300), -word(300)]) + word(5000) * 1.5, "pcm_s16le", RATE)
    write_sound(source / "b.wav", word(600, 4.1)[None], "pcm_s16le", RATE)  # no gap between words is found
    short, *parts = prepare(source)
    assert (said(short["caption"]), short["end"], short["pad_sound"]) == ("[German] low", 1.2, True)
    assert [parts[0]["start"], parts[-1]["end"]] == pytest.approx([0, 4.1], abs=0.002)
    assert all(after["start"] <= before["end"] for before, after in itertools.pairwise(parts))
    item = look(tmp_path / "set").train[0]
    sound = decode(item, Geometry()).sound
    assert item.cut.num_frames == 39
    assert np.abs(sound[:, 37_500:38_300]).max() > 0.2
    assert not sound[:, 38_500:].any()


def test_sound_without_words_is_never_called_silent(tmp_path, calls, caplog):
    write_speaking(tmp_path / "raw" / "a.mp4", [word(5000, 1.7)])
    write_speaking(tmp_path / "raw" / "b.mp4", [1.7], noise=0)
    assert [re.search("soundscape: (.*)", row["caption"])[1] for row in prepare(tmp_path / "raw")] == [
        "Sound is heard.",
        "N/A",
    ]
    assert "a.mp4: No words were recognised" in caplog.text


def test_a_voice_on_the_second_track_is_named_and_can_be_chosen(tmp_path, calls, caplog):
    (source := tmp_path / "raw").mkdir()
    with av.open(str(source / "a.ogg"), "w") as container:
        streams = [add_sound(container, "flac", RATE, 1) for _ in range(2)]
        for stream, sound in zip(streams, (word(5000), word(600)), strict=True):
            container.mux(encode_sound(stream, sound[None]))
    assert said(prepare(source)[0]["caption"]) == ""
    assert "There are 2 sound tracks" in caplog.text
    (row,) = prepare(source, "--audio-track", "2")
    assert (said(row["caption"]), row["audio_track"]) == ("[German] middle", 2)
    assert look(tmp_path / "set").train[0].audio_track == 2


def test_a_voice_that_is_too_high_for_the_detector_is_found_at_its_own_time():
    def detect(sound):  # hears nothing above 400 Hz
        windows = np.pad(sound, (0, -len(sound) % 512)).reshape(-1, 512)
        return np.abs(np.fft.rfft(windows))[:, :13].max(axis=1) > 40

    time = np.arange(3 * speech.RATE) / speech.RATE
    sound = (0.5 * np.sin(2 * np.pi * 560 * time) * ((time > 1) & (time < 2))).astype(np.float32)
    found = np.flatnonzero(pauses.voice_in(sound, detect)) * 512 / speech.RATE
    assert not detect(sound).any()
    assert [found[0], found[-1]] == pytest.approx([1, 2], abs=0.06)


def test_bars_are_offered_for_cropping_and_a_black_file_is_left_out(tmp_path, calls, caplog):
    frames = np.zeros((24, 64, 96, 3), np.uint8)
    write_video(tmp_path / "raw" / "black.mp4", frames, 24)
    frames[:, 8:56] = 150
    write_video(tmp_path / "raw" / "wide.mp4", frames, 24)
    (row,) = prepare(tmp_path / "raw")
    assert "crop" not in row
    assert "black.mp4: its picture is black" in caplog.text
    assert "wide.mp4: It has black bars" in caplog.text
    assert prepare(tmp_path / "raw", "--crop-bars")[0]["crop"] == [0, 8, 96, 48]
    assert decode(look(tmp_path / "set").train[0], Geometry()).frames.min() > 100


def test_init_keeps_the_prepared_clips_whole(source, calls, monkeypatch):
    prepare(source)
    monkeypatch.chdir(source.parent)
    assert main(["init", "set", "--recipe", "miniature"]) == 0
    assert "num_frames: 39" in (source.parent / "run.yaml").read_text()


def test_what_is_refused(source, calls, capsys):
    assert main(["prepare", str(source), str(source / "inside")]) == 2
    prepare(source, "--frames", "40", code=2)
    prepare(source, "--language", "Elvish", code=2)
    (manifest := source.parent / "set" / "metadata.jsonl").parent.mkdir()
    manifest.write_text('{"video": "a.mp4", "caption": "a "quote""}')
    prepare(source, code=2)
    messages = ("must not change", "Try 39 or 56", "not know the language 'Elvish'", "not valid JSON")
    assert all(message in line for message, line in zip(messages, capsys.readouterr().err.splitlines(), strict=True))


def test_real_models_put_each_sentence_in_its_clip(tmp_path, monkeypatch):
    if not shutil.which("espeak-ng") or not all(cached_snapshot(name, None) for name in (WHISPER, VLM)):
        pytest.skip("needs espeak-ng, and the two small models that .ci/run downloads")
    script = [0.3, "Good morning, everyone.", 0.5, "CUT", 0.3, "Thank you for watching.", 0.6, "CUT", music(2.4)]
    sentences, cuts = write_speaking(tmp_path / "raw" / "a.mp4", script)
    rows = prepare(tmp_path / "raw", "--frames", "56", "--speech-model", WHISPER, "--no-describe")
    plain = [re.sub(r"[^\w \[\]]", "", said(row["caption"])).lower() for row in rows]
    assert plain == ["[english] good morning everyone", "[english] thank you for watching", ""]
    assert all(row["start"] <= one.start and one.end <= row["end"] for row, one in zip(rows, sentences, strict=False))
    assert not any(row["start"] + 0.03 < cut < row["end"] - 0.03 for row in rows for cut in cuts)

    monkeypatch.setattr(describing, "MOST_TOKENS", 12)
    monkeypatch.setattr(describing, "REQUEST", " in one word, its colour.")
    assert "red" in describing.Describer(VLM).describe([Image.new("RGB", (64, 64), "red")], None).lower()


def test_real_whisper_has_room_for_any_script_confirms_a_text_and_finds_gaps_in_japanese():
    if not shutil.which("espeak-ng") or not cached_snapshot(WHISPER, None):
        pytest.skip("needs espeak-ng, and the small model that .ci/run downloads")
    listener, text = speech.Listener(WHISPER, None), "The ferry leaves at dawn from the old pier."

    def spoken(*arguments):
        return resample(np.stack([speak(*arguments)] * 2), RATE, speech.RATE)[0]

    for sentence, voice in (
        ("আজ সকালে আবহাওয়া খুব ভালো ছিল তাই আমরা নদীর ধারে হাঁটতে গেলাম", "bn"),
        ("ఈ రోజు వాతావరణం చాలా బాగుంది", "te"),
    ):
        assert 40 < len(listener.processor.tokenizer.encode(sentence)) < speech.most_tokens(spoken(sentence, voice))
    assert listener.is_said(spoken(text), text, "English")
    assert not listener.is_said(spoken(text), "A woman speaks calmly in a small room.", "English")
    assert (
        len(
            listener.word_gaps(
                spoken("きょうはあさからとてもてんきがよかったのでこうえんへいきました", "ja"), "Japanese"
            )
        )
        > 6
    )
