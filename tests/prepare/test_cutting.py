"""Where clips begin and end."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from h3core.prepare.cutting import choose_pieces, lost_speech, phrases_in_trouble, shot_frames
from h3core.prepare.pauses import Phrase, phrases_in

LENGTHS = list(range(22, 125, 17))


def timeline(spans):
    """Phrases from pairs of a pause and a length, and the frames with a last pause."""
    edges = list(itertools.accumulate(seconds for pair in spans for seconds in pair))
    return [Phrase(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)], int((edges[-1] + 1) * 24)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.floats(0.45, 3), st.floats(0.2, 4.2)), min_size=1, max_size=6))
def test_every_sentence_is_whole_in_a_clip_and_none_is_cut(spans):
    phrases, frames = timeline(spans)
    pieces = choose_pieces(frames, LENGTHS, phrases)
    assert all(piece.end - piece.start in LENGTHS and 0 <= piece.start < piece.end <= frames for piece in pieces)
    for start, end in phrases:
        assert any(piece.start / 24 <= start + 1e-9 and end - 1e-9 <= piece.end / 24 for piece in pieces)
        assert not any(start + 1e-9 < frame / 24 < end - 1e-9 for piece in pieces for frame in piece)
    assert phrases_in_trouble(phrases, pieces, []) == lost_speech(phrases, pieces, frames) == []


def test_no_clip_crosses_a_shot_change_unless_a_word_does():
    pieces = choose_pieces(300, LENGTHS, [], [100, 110])
    assert not any(piece.start < shot < piece.end for piece in pieces for shot in (100, 110))
    assert len({frame for piece in pieces for frame in range(*piece)}) >= 270
    word = Phrase(4.0, 4.4)
    (crossing,) = (piece for piece in choose_pieces(300, LENGTHS, [word], [100]) if piece.start < 100 < piece.end)
    assert crossing.start <= 96
    assert crossing.end >= 106
    assert shot_frames([1.01, 2.0]) == [25, 48, 49]


def test_a_phrase_longer_than_a_clip_is_cut_only_between_words():
    phrase, gaps = Phrase(0.5, 12.0), list(range(19, 285, 7))
    pieces = choose_pieces(300, LENGTHS, [phrase])
    assert phrases_in_trouble([phrase], pieces, []) == lost_speech([phrase], pieces, 300) == [phrase]
    pieces = choose_pieces(300, LENGTHS, [phrase], word_gaps=gaps)
    assert lost_speech([phrase], pieces, 300) == []
    assert all(frame in gaps or not 12 < frame < 288 for piece in pieces for frame in piece)


def test_pauses_come_from_the_sound_and_stops_within_a_word_are_none():
    level, probability = np.full(400, -80.0), np.zeros(400)
    level[50:100] = level[108:150] = level[175:220] = level[300:380] = -20  # the last is music
    probability[55:225] = 0.9
    np.testing.assert_allclose(phrases_in(level, probability), [(0.5, 1.5), (1.75, 2.2)])
