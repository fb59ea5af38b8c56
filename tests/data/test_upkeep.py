"""`h3core cache`, and a cache that cannot be written."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from h3core import DataError, preprocess
from h3core.cli import main
from h3core.data.cache import Cache


def latents():
    return set(Cache(None).root.rglob("*.parquet"))


def test_it_removes_only_when_told_only_what_is_unused_and_only_its_own(make_config, clips, tmp_path, capsys):
    kept = make_config({"dataset_name": str(clips / "red.mp4"), "task": "fl2va", "validation_prompts": ["a prompt"]})
    (tmp_path / "kept.json").write_text(json.dumps(kept))
    preprocess(kept)
    needed = latents()
    preprocess(make_config({"dataset_name": str(clips / "blue.mp4")}))
    root, outside = Cache(None).root, tmp_path / "aa" / f"{'a' * 32}.parquet"
    outside.parent.mkdir()
    outside.touch()
    (root / "video" / "mine.parquet").touch()
    if os.name != "nt":
        (root / "mask").symlink_to(tmp_path)
    everything = latents()

    assert main(["cache", "--delete"]) == 2
    assert main(["cache", "--keep", str(tmp_path / "kept.json")]) == 0
    assert f"in 3 files  {clips / 'blue.mp4'}" in capsys.readouterr().out
    assert latents() == everything
    assert main(["cache", "--keep", str(tmp_path / "kept.json"), "--delete"]) == 0
    assert latents() == needed | {root / "video" / "mine.parquet"}
    assert outside.exists()


def test_a_full_cache_works_read_only(make_config, clips, tmp_path, monkeypatch):
    preprocess(make_config({"dataset_name": clips / "red.mp4"}))
    shutil.copytree(clips, tmp_path / "moved")
    make_folder = Path.mkdir

    def refuse(path, *arguments, **options):  # permissions would not hold the superuser back
        if str(path).startswith(str(Cache(None).root)):
            raise OSError(errno.EROFS, "Read-only file system")
        make_folder(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", refuse)
    before = set(Cache(None).root.rglob("*"))
    preprocess(make_config({"dataset_name": tmp_path / "moved" / "red.mp4"}))
    assert set(Cache(None).root.rglob("*")) == before
    with pytest.raises(DataError, match="is missing 3 entries, and cannot be written"):
        preprocess(make_config({"dataset_name": clips / "blue.mp4"}))
