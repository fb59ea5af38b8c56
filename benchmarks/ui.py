"""How long the server of `h3core ui` takes to show and to edit a large dataset: python -m benchmarks.ui"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from h3core.mini import draw_clips
from h3core.ui.app import make_app
from h3core.ui.fields import fields_of


def seconds_of(action: Callable[[], object], times: int = 1) -> float:
    def once() -> float:
        started = time.perf_counter()
        action()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(times))


def measure(home: Path, name: str) -> str:
    app = make_app(home, "token", os.environ)
    client, checks = app.test_client(), app.extensions["h3core"].checks(name)

    def show() -> None:
        assert client.get(f"/dataset?token=token&name={name}&page=100").status_code == 200

    def edit() -> None:
        clip = checks.dataset.clips[-1]
        draft = json.dumps({"captions": [fields_of(f"{clip.captions[0]} more")], "start": "", "end": ""})
        assert client.post("/dataset/edit", data={"name": name, "id": clip.id, "draft": draft}).status_code == 200

    first, checking = seconds_of(show), seconds_of(checks.thread.join)
    times = f"a page {seconds_of(show, 5):.2f} s, an edit {seconds_of(edit, 5):.2f} s"
    return f"{name}: the first page {first:.1f} s, checking all files {checking:.0f} s, then {times}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=5000)
    count = parser.parse_args().clips
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        draw_clips("one", 1)
        for name in ("txt", "manifest"):
            Path(name).mkdir()
        for index in range(count):
            shutil.copyfile("one/00.mp4", f"txt/{index}.mp4")
            Path(f"txt/{index}.txt").write_text(f"clip {index}")
        rows = (json.dumps({"video": f"../txt/{index}.mp4", "caption": f"clip {index}"}) for index in range(count))
        Path("manifest/metadata.jsonl").write_text("\n".join(rows))
        for name in ("txt", "manifest"):
            print(measure(Path(home), name), flush=True)


if __name__ == "__main__":
    main()
