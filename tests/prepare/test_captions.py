"""Captions in H3's format, from what the models gave and from the user's own."""

import pytest

from h3core.prepare.alignment import share_out, words_of
from h3core.prepare.answers import checked
from h3core.prepare.captions import Shot, compose
from h3core.prepare.own_captions import OwnCaption
from h3core.prepare.speech import judged


@pytest.mark.parametrize(
    ("answer", "expected", "note"),
    [
        ("The image shows a woman who closes her eyes and dances.", "m4ren who closes her eyes and dances.", None),
        ("M4ren sits while a man walks past. Rain falls on the", "m4ren sits while a man walks past.", None),
        ("Got it, the user wants two.\n</think>\n\nHere is the description: m4ren waves.", "m4ren waves.", None),
        ('m4ren holds a sign that says "I am sorry".', 'm4ren holds a sign that says "I am sorry".', None),
        ("m4ren is in St. Mark's Square", "m4ren is in St. Mark's Square", None),
        ("[THINK]Hm.[/THINK]I can see m4ren by a sign, 'I can do it'.", "m4ren by a sign, 'I can do it'.", None),
        ("Please provide the image.", "", "refused"),
        ("A man hands a woman a cup.", "A man hands a woman a cup.", "did not say who"),
        ("m4ren has long brown hair.", "m4ren has long brown hair.", "the looks of m4ren"),
        ("I’m sorry, but I can’t describe people.", "", "refused"),
        ("This request cannot be fulfilled.", "", "refused"),
        ("Okay, so the user wants a caption. A woman waves.", "", "refused"),
        ("<think>The picture has a woman, so", "", "refused"),
    ],
)
def test_a_doubtful_description_gets_a_note_and_no_edit(answer, expected, note):
    description, notes = checked(answer, "m4ren")
    assert description == expected
    assert [note in own for own in notes] == [True] * bool(note)


@pytest.mark.parametrize("text", [" [Music]", "♪♪", " ...", "Music", "Upbeat music playing.", "音楽", "la " * 60])
def test_whispers_remarks_and_loops_are_no_words(text):
    assert judged(text, "English", 4, -0.2, 0.1, ran_out=False).words == ""


@pytest.mark.parametrize("text", ["Let me in, " * 5 + "let me in.", "I love music.", "Yes."])
def test_real_repeats_and_short_sentences_are_words(text):
    assert judged(text, "English", 4, -0.2, 0.1, ran_out=False).words == text


def test_the_format():
    shots, said = [Shot(0, "A kitchen"), Shot(3.5, "A pan.")], Shot(3.6, "m4ren (S1) says: <d>[English] Ready.</d>")
    assert compose(shots, said, "A pan sizzles.", "N/A", "Live-action", "m4ren") == (
        "integrated_multimodal_description: [Shot 1] Live-action, m4ren, a kitchen. [Shot 2] At 00:03.500, a pan. "
        "m4ren (S1) says: <d>[English] Ready.</d>\n\noverall_soundscape: A pan sizzles.\n\nnon_diegetic_music: N/A"
    )


@pytest.mark.parametrize(
    ("heard", "expected"),
    [
        (
            ["I am Marin and I", "and I make bread.", "", "That Walker must be warm."],
            ["I am Maren and I", "and I make bread.", "", "The water must be warm."],
        ),
        (["It costs $25.", "1990 was the year."], ["It costs twenty five dollars.", "Nineteen ninety was the year."]),
        (["Call me at", "555", "after six."], ["Call me at", "five five five", "after 6."]),
        (["我是马林。", "今天做面包"], ["我是玛伦。", "今天做面包！"]),
        (["สวัสดีครับ", "วันนี้อากาดดี"], ["สวัสดีครับ", "วันนี้อากาศดี"]),
    ],
)
def test_each_clip_gets_the_users_spelling_of_its_words(heard, expected):
    written = words_of(" ".join(expected).replace("and I and I", "and I"))
    shares = share_out(written, list(map(words_of, heard)), [0.0] * len(heard), [False] * len(heard))
    assert ["".join(written[start:end]).strip() for start, end, _ in shares] == expected


def test_words_that_whisper_missed_are_shared_by_time_and_marked_as_a_guess():
    written = words_of("Guten Morgen euch allen. Wie geht es dir?")
    assert share_out(written, [[], [], []], [1.2, 0, 1.0], [False] * 3) == [(0, 4, True), (0, 0, False), (4, 8, True)]


@pytest.mark.parametrize(
    ("text", "heard", "lines", "description"),
    [
        ('A sign that says "Open all night".', "Open all night", [], None),
        ('A shirt says "New York".', "", [], None),
        ('She says "Open all night".', "Good morning", [], None),
        ("A woman talks about the morning.", "Good morning to you all.", [], None),
        ("A calendar on a wall.", "1990.", [], None),
        ('She sits. He says, "Good morning!"', "good morning", ["Good morning!"], "She sits."),
        ("Nineteen ninety, it was.", "1990 it was", ["Nineteen ninety, it was."], ""),
        (
            "A big hall. Good morning to you all.",
            "Good morning to you all",
            ["Good morning to you all."],
            "A big hall.",
        ),
        ("Anna: Who is there?\nBert: Only me.", "Who is there? Only me.", ["Who is there?", "Only me."], ""),
        ("A woman says it is a fine day.", "It is a fine day", ["it is a fine day."], ""),
        ("Ren smiles, (softly) it is [00:01] a fine day.", "It is a fine day", ["it is a fine day."], "Ren smiles."),
        ("Come on, let me in, let me in.", "Common let me in let me in", ["Come on, let me in, let me in."], ""),
        ('The card says "fine day".', "It is a very fine day for a walk", [], None),
        ('A hall. "Guten Tag," she says.', "Guten Tag", ["Guten Tag,"], "A hall."),
        ("Ren answers the phone in an office, <d>Hi.</d>", "", ["Hi."], "Ren answers the phone in an office."),
        (
            "A sign that says OPEN falls as Bob (S2) replies: <d>Hi.</d>",
            "",
            ["Hi."],
            "A sign that says OPEN falls as Bob.",
        ),
        ("m4ren walks in a park and (S1) says softly: <d>Hi.</d>", "", ["Hi."], "m4ren walks in a park."),
    ],
)
def test_only_what_is_marked_or_heard_is_speech(text, heard, lines, description):
    own = OwnCaption.of(text, words_of(heard))
    assert [line.words for line in own.lines] == lines
    assert own.text({}, "English") == (text if description is None else description)


def test_a_caption_in_h3s_format_is_taken_apart():
    text = (
        "integrated_multimodal_description: [Shot 1] Anime, a kitchen. She (S1) says: <d>[German] Hi.</d> "
        '[Shot 2] At 00:03.500, a pan. He says "Bye."\n\noverall_soundscape: Fat sizzles.\n\nnon_diegetic_music: Drums.'
    )
    own = OwnCaption.of(text, ["bye"])
    assert (own.soundscape, own.music, own.has_format) == ("Fat sizzles.", "Drums.", True)
    assert own.shots({1: "Bye."}, "English") == [
        Shot(0, "Anime, a kitchen.", True),
        Shot(3.5, "a pan. He says <d>[English] Bye.</d>", True),
    ]
