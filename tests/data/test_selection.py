"""Groups, held-out sets and further columns."""

import json

import pytest

from tests.data.support import look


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
