"""Captions in H3's format, from a model's answer and from the user's own."""

import pytest

from h3core.prepare.captions import OwnCaption, Shot, compose, corrected
from h3core.prepare.describing import tidy
from h3core.prepare.speech import spoken_words


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (
            "The image shows a young woman with long, brown hair and blue eyes in a coat. The woman waves at a man.",
            "m4ren in a coat. m4ren waves at a man.",
        ),
        (
            "A close shot of m4ren beside a boy. Her skin is pale. Rain falls on the",
            "A close shot of m4ren beside a boy.",
        ),
        ("It is a m4ren. The m4ren stands.", "It is m4ren. m4ren stands."),
        ("In this image we can see a bearded man named m4ren, who faces a door.", "m4ren, who faces a door."),
    ],
)
def test_the_trigger_word_stands_for_the_subject_and_their_looks_are_left_out(answer, expected):
    assert tidy(answer, "m4ren") == expected


def test_without_a_trigger_word_the_subject_is_described():
    assert tidy("This video shows a woman with red hair. <b>", None) == "a woman with red hair."


@pytest.mark.parametrize("text", [" [Music]", "(upbeat music)", "♪♪", " ...", "la " * 60])
def test_whispers_notes_and_loops_are_no_words(text):
    assert spoken_words(text) == ""


def test_the_format():
    shots, said = [Shot(0, "A kitchen"), Shot(3.5, "A pan.")], Shot(3.6, "<d>[English] Ready.</d>")
    assert compose(shots, said, "A pan sizzles.", "N/A", "Live-action", "m4ren") == (
        "integrated_multimodal_description: [Shot 1] Live-action, m4ren, a kitchen. [Shot 2] At 00:03.500, a pan. "
        "m4ren (S1) says: <d>[English] Ready.</d>\n\noverall_soundscape: A pan sizzles.\n\nnon_diegetic_music: N/A"
    )


def test_a_transcript_is_shared_out_among_the_clips():
    heard = ["I am Marin and I", "and I make bread.", "", "That Walker must be warm."]
    own = OwnCaption.of("I am Maren and I make bread.\nThe water must be warm.", heard)
    assert own.shots == ()
    assert corrected(heard, own.words) == ["I am Maren and I", "and I make bread.", "", "The water must be warm."]
    assert corrected(["我是马林。", "今天做面包"], "我是玛伦。今天做面包！") == ["我是玛伦。", "今天做面包！"]


def test_a_caption_in_h3s_format_is_taken_apart():
    text = (
        "integrated_multimodal_description: [Shot 1] Anime, a kitchen. She (S1) says: <d>[English] Hi.</d> "
        '[Shot 2] At 00:03.500, a pan. He says "Bye."\n\noverall_soundscape: Fat sizzles.\n\nnon_diegetic_music: Drums.'
    )
    shots = (Shot(0, "Anime, a kitchen."), Shot(3.5, "a pan."))
    assert OwnCaption.of(text, []) == OwnCaption(shots, "Hi. Bye.", "Fat sizzles.", "Drums.", has_format=True)
