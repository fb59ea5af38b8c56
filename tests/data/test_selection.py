"""Groups, held-out sets and further columns."""

import json

import pytest

from h3core import DataError
from tests.data.support import captions, look


@pytest.mark.parametrize("loss", ["damaged", "max_train_samples", "held out"])
def test_a_group_that_loses_a_member_is_left_out_whole(put, loss):
    folder, config = put(*(f"{n}.mp4" for n in range(4))), {"default_caption": "x", "pair_sampler_group_size": 2}
    if loss == "damaged":
        put(**{"3.mp4": "junk"})
    elif loss == "max_train_samples":
        config["max_train_samples"] = 3
    else:
        (folder / "held.csv").write_text("video\n3.mp4\n3.mp4")
        config["holdout_dataset_name"] = str(folder / "held.csv")
    found = look(folder, **config)
    assert [item.file for item in found.train] == ["0.mp4", "1.mp4"]
    assert "left out whole" in dict(found.skipped)["2.mp4"]


def test_further_columns_are_kept_and_named_unless_the_trainer_reads_them(put, caplog):
    rows = [{"video": "a.mp4", "caption": "x", "score": 0.5, "tags": ["b"]}, {"video": "a.mp4", "caption": "y"}]
    folder = put("a.mp4", **{"metadata.json": json.dumps(rows)})
    expected = [{"score": 0.5, "tags": ["b"]}, {"score": None, "tags": None}]
    assert [item.columns for item in look(folder, ("score",)).train] == expected
    assert "not used: tags." in caplog.text
    (folder / "a.mp4").unlink()
    assert [item.columns for item in look(folder, ("score",)).train] == expected


def test_a_copy_of_a_held_out_clip_is_not_trained_on(put):
    folder = put(*(f"set/{n}.mp4" for n in range(3)))
    put(**dict.fromkeys(["set/copy.mp4", "held.mp4"], (folder / "set/0.mp4").read_bytes()))
    assert list(captions(folder / "set", default_caption="x", holdout_dataset_name=str(folder / "held.mp4"))) == [
        "1.mp4",
        "2.mp4",
    ]
    for seed in range(6):
        trained = captions(folder / "set", default_caption="x", holdout_fraction=0.3, seed=seed)
        assert ("0.mp4" in trained) == ("copy.mp4" in trained)


def test_a_holdout_that_takes_far_more_than_was_asked_is_named(put, caplog):
    look(put("a.mp4", "b.mp4"), default_caption="x", holdout_fraction=0.1)
    assert "holdout_fraction is 0.1, but 1 of the 2 items (50%)" in caplog.text


def test_an_epoch_has_a_limit(put):
    folder = put("a.mp4", **{"m.csv": "video,text,repeats\n" + "a.mp4,x,999999\n" * 11})
    with pytest.raises(DataError, match="the limit is 10,000,000"):
        look(folder / "m.csv", review=True)
