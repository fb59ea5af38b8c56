"""Subtitles, as programs and people save them."""

import pytest

from h3core.errors import DataError
from h3core.prepare.dialogue import Subtitled
from h3core.prepare.pauses import Phrase
from h3core.prepare.sounds import Sounding
from h3core.prepare.speech import Heard
from h3core.prepare.subtitles import read_subtitles, split_off_subtitles

FORMS = [
    "1\n00:00:00,200 --> 00:00:02,000\nTom & Ann\nare here.\n\n2\n00:01:02,500 --> 00:01:04,000\n1990\n",
    "00:00:00,2 --> 00:00:02\n{\\an8}<i>Tom & Ann</i> are here.\n2\n0:01:02.50-->0:01:04.00\n\n1990\n\n\n",
    "WEBVTT - a title\nKind: captions\n\nNOTE not said\n\nintro\n00:00.200 --> 00:02.000 line:0\n"
    "Tom &amp; Ann are here.\n\n2\n01:02.500 --> 01:04.000\n1990\n\nNOTE nor this\n",
    "[01:02.500 --> 01:04.000]  1990\n[00:00.200 --> 00:02.000]  Tom & Ann are here.\n",
    "WEBVTT\n\n00:00.200 --> 00:02.000\n \nTom &amp;<00:00:01.000><c> Ann are here.</c>\n\n00:02.000 --> 00:02.010\n"
    "Tom &amp; Ann are here.\n \n\n01:02.500 --> 01:04.000\nTom &amp; Ann are here.\n1990\n",
]


@pytest.mark.parametrize("text", FORMS)
def test_every_form_gives_the_same_words_and_times(text):
    caption, timed = split_off_subtitles(text)
    cues = [(cue.start, cue.end, *(turn.words for turn in cue.turns)) for cue in read_subtitles(timed, "a.txt")]
    assert (caption, cues) == ("", [(0.2, 2.0, "Tom & Ann are here."), (62.5, 64.0, "1990")])


def test_a_description_may_stand_before_the_subtitles_and_may_have_an_arrow():
    assert split_off_subtitles(f"A hall.\n\n{FORMS[0]}")[0] == "A hall."
    assert split_off_subtitles("A clock goes 10:00 --> 11:00 fast.") == ("A clock goes 10:00 --> 11:00 fast.", "")


def test_a_label_names_a_speaker_but_a_colon_alone_does_not():
    lines = ["NAR: Hello.", "Remember: be kind.", "Go on.", "anna: Yes.", "Fine.", "Good."]
    text = "".join(f"[00:0{n}.0 --> 00:0{n}.9] {line}\n" for n, line in enumerate(lines))
    turns = [turn for cue in read_subtitles(text, "a.txt", ["Anna"]) for turn in cue.turns]
    assert turns[:4] == [("NAR", "Hello."), ("NAR", "Remember: be kind."), ("NAR", "Go on."), ("anna", "Yes.")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMS[0].replace("00:01:02,500", "00:01:O2"), "line 7 of a.srt has unreadable times"),
        (FORMS[0].replace("00:01:04", "00:00:04"), "ends before it starts"),
        ("Just words.", "no subtitle with times"),
    ],
)
def test_a_broken_file_is_named(text, message):
    with pytest.raises(DataError, match=message):
        read_subtitles(text, "a.srt")


def test_a_subtitle_that_is_cut_loses_no_word():
    cues = read_subtitles("[00:00.0 --> 00:04.0] This is the optical and science segment here.", "a.txt")
    sounds = [Sounding(Heard(words), is_audible=True) for words in ("This is the optical", "science segment here")]
    said = Subtitled(cues, [Phrase(0, 4)]).said([(0, 2.1), (2.1, 4)], sounds)
    assert [own.turns[0].words for own in said] == ["This is the optical and", "science segment here."]
