"""`h3core prepare`, with stand-ins for its models and with small real ones."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from h3core.cli import main
from h3core.data.items import decode
from h3core.geometry import Geometry
from h3core.prepare import describing, pauses, speech
from h3core.weights import side_models
from h3core.weights.remote import cached_snapshot
from tests.data.support import look
from tests.footage import write_sound
from tests.prepare.speaking import RATE, music, write_speaking

pytest.importorskip("scenedetect", reason="needs the prepare extra")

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
