"""Trigger words in captions, and several subjects in one dataset."""

import unicodedata

import pytest

from h3core.data.config import DataConfig
from h3core.data.triggers import Subject, with_class_words, with_trigger, word_of_file
from h3core.errors import ConfigError
from tests.data.support import captions, look, png


@pytest.mark.parametrize(
    ("trigger", "text", "swapped"),
    [
        ("ren", "Ren's coat, REN-style.", "X's coat, X-style."),
        ("ren", unicodedata.normalize("NFD", "Søren, renée, ren_style, ren2 and éren"), None),
        ("renée", unicodedata.normalize("NFD", "RENÉE waves"), "X waves"),
        ("анна", "Анна и Жанна", "X и Жанна"),
        ("straße", "STRASSE", "X"),
        ("राम", "रामायण आराम", None),
        ("m4ren", "我看见m4ren在走路", "我看见X在走路"),
        ("小明", "小明3岁", "X3岁"),
        ("レン", "レンがオレンジを食べる", "Xがオレンジを食べる"),
        ("민수", "민수가 걷는다", "X가 걷는다"),
        ("ohwx man", "an Ohwx\nman", "an X"),
        ("[V]", "a [V] dog, a V", "a X dog, a V"),
    ],
)
def test_a_trigger_word_is_a_whole_word_in_any_script_and_case(trigger, text, swapped):
    assert with_class_words(text, [Subject(word=trigger)], "X") == (swapped or text)
    assert with_trigger(text, trigger) == (text if swapped else f"{trigger}, {text}")


def test_each_subject_has_its_own_class_word_and_the_longer_word_wins():
    subjects = [
        Subject(word="anna", class_word="a girl"),
        Subject(word="anna maria", class_word=r"a \1"),
        Subject(word="bert"),
    ]
    assert with_class_words("Anna Maria, anna and bert", subjects, "a person") == r"a \1, a girl and a person"


@pytest.mark.parametrize(
    ("file", "dataset", "word"),
    [
        ("Anna/day 1/a.mp4", "/data", "anna"),
        ("anna/people/b/a.mp4", "/data", "bert"),
        ("a.mp4", "/data/anna", "anna"),
        ("../raw/10_anna/a.mp4", "/data/set", "anna"),
        ("a.mp4", "/home/anna/clips", None),
        ("/home/anna/raw/a.mp4", "/home/anna/set", None),
        ("bert/a.mp4", "/data", None),
    ],
)
def test_a_file_belongs_to_the_subject_of_its_nearest_folder(file, dataset, word):
    assert word_of_file(file, dataset, [Subject(word="anna"), Subject(word="bert", folder="people\\b\\")]) == word


def test_subjects_by_folder_and_by_caption(tmp_path, caplog):
    texts = {
        "anna/a": "[Trigger] waves",
        "bert/b": "<d>[English] Hi, Anna.</d>",
        "bert/c": "anna sits",
        "d": "Bert runs",
        "e": "a tree",
        "f": "[trigger] runs",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.png").write_bytes(png())
        (tmp_path / f"{name}.txt").write_text(text)
    assert captions(tmp_path, subjects=["anna", "bert", "carl"], review=True) == {
        "anna/a.png": "anna waves",
        "bert/b.png": "bert, <d>[English] Hi, Anna.</d>",
        "bert/c.png": "anna sits",
        "d.png": "Bert runs",
        "e.png": "a tree",
    }
    warnings = "f.png: its caption has [trigger]", "e.png: neither", "c.png: the folder is that of bert", "shows carl"
    assert all(warning in caplog.text for warning in warnings)
    look(tmp_path, review=True)
    assert "but no trigger word is set" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trigger_word": "[anna,bert]"}, "write `subjects"),
        ({"trigger_word": "anna", "subjects": ["bert"]}, "cannot be combined"),
        ({"subjects": ["anna", {"word": "Anna"}]}, "twice"),
    ],
)
def test_what_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        DataConfig(dataset_name="clips", **keys)
