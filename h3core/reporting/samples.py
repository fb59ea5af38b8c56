"""The record beside a validation's clips, which says how each was made."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from h3core.files import read_json, write_json

SAMPLES_FILE = "samples.json"
SAMPLES_VERSION = 1
TITLES_FILE = "titles.json"
USUAL_TITLE = re.compile(r"seed (\d+), guidance (\d+(?:\.\d+)?)(?:, .*?)?: (.*)", re.DOTALL)

Record = dict[str, Any]  # docs/formats.md lists the fields


class SavedSample(NamedTuple):
    video: Path
    record: Record

    @property
    def title(self) -> str:
        return str(self.record.get("title", ""))

    @property
    def poster(self) -> Path | None:
        """Earlier versions wrote none."""
        poster = self.video.with_suffix(".jpg")
        return poster if poster.is_file() else None


def write_samples(folder: Path, records: Sequence[Record]) -> None:
    write_json(folder / SAMPLES_FILE, {"format_version": SAMPLES_VERSION, "samples": list(records)})
    write_json(folder / TITLES_FILE, {record["file"]: record["title"] for record in records})


def read_samples(folder: Path) -> list[SavedSample]:
    """Read one step's samples. A folder of an earlier version has only titles, which name the prompt and the seed."""
    try:
        records = read_json(folder / SAMPLES_FILE)["samples"]
        return [SavedSample(folder / Path(record["file"]).name, record) for record in records]
    except (TypeError, KeyError):
        titles = read_json(folder / TITLES_FILE)
        named = titles.items() if isinstance(titles, dict) else ()
        return [SavedSample(folder / Path(file).name, record_from_title(file, str(title))) for file, title in named]


def record_from_title(file: str, title: str) -> Record:
    record: Record = {"file": file, "title": title}
    if match := USUAL_TITLE.fullmatch(title):
        record |= {"role": "result", "prompt": match[3], "seed": int(match[1]), "guidance_scale": float(match[2])}
    return record


def by_request(samples: Sequence[SavedSample]) -> dict[Hashable, SavedSample]:
    """Give each sample a key that the same prompt, seed and scale have in every step and in every run."""
    keyed: dict[Hashable, SavedSample] = {}
    seen = Counter[Hashable]()
    for sample in samples:
        fields = ("role", "prompt", "seed", "guidance_scale") if "role" in sample.record else ("title",)
        request = tuple(str(sample.record.get(field)) for field in fields)
        seen[request] += 1  # one prompt may come with several keyframes
        keyed[request, seen[request]] = sample
    return keyed


def sampled_steps(validation: Path) -> Mapping[str, Mapping[int, Path]]:
    """Find each trainer's folders of samples, in the steps' order."""
    sampled = {}
    for trainer in sorted(validation.glob("*/")):
        steps = {int(path.name[5:]): path for path in trainer.glob("step-*") if path.name[5:].isdecimal()}
        if steps:
            sampled[trainer.name] = dict(sorted(steps.items()))
    return sampled
