"""Put `check`'s warnings and `prepare`'s notes on their clips. The files are checked in the background."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.scan.inspection import inspect
from h3core.data.scan.review import problems_of
from h3core.data.sources.listing import is_still
from h3core.data.sources.matching_files import with_companions
from h3core.geometry import Geometry
from h3core.prepare.rows import note_key, read_notes
from h3core.ui.datasets import Clip, Dataset

SAME_START = 45  # letters; `check` and `prepare` say some of the same things, each with its own fix


class Checks:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.cache = dataset, Cache(str(dataset.folder.state / "cache"))
        self.found: dict[str, list[str]] = {}  # by clip id
        self.basis: object = None  # the settings and files that they were found with
        self.waiting: list[Clip] = []  # the next one last
        self.thread: threading.Thread | None = None
        self.notes: dict[str, list[str]] = {}

    def refresh(self) -> None:
        """Read `prepare`'s notes, and forget what was found with other settings or files."""
        dataset = self.dataset
        with dataset.lock:
            self.notes = read_notes(dataset.path)
            if self.basis != (basis := (repr(dataset.trainers), dataset.seen)):
                self.found, self.basis = {}, basis

    def start(self, first: Sequence[Clip]) -> None:
        """Check the clips that are new or changed, beginning with those that the user sees."""
        with self.dataset.lock:
            self.waiting = [clip for clip in (*first, *self.dataset.clips) if clip.id not in self.found][::-1]
            if self.waiting and not self.thread:
                self.thread = threading.Thread(target=self.work, daemon=True)
                self.thread.start()

    def work(self) -> None:
        while True:
            with self.dataset.lock:
                if not self.waiting:
                    self.thread = None
                    return
                clip = self.waiting.pop()
            self.check(clip)

    def check(self, clip: Clip) -> None:
        if clip.id in (found := self.found):
            return
        media = "stills" if is_still(clip.entry) else "clips"
        config = next((own for own in self.dataset.trainers if own.media in ("all", media)), None)
        problems = ["It has no caption."] * (not any(clip.captions) and not clip.problem)
        # Without a run there is no trigger word yet, which is no fault of the clip.
        config = config or DataConfig(dataset_name=str(self.dataset.path), trigger_word="subject")
        try:
            (entry,) = (
                with_companions([clip.entry], config) if config.companion_dirs() or config.mask_suffix else [clip.entry]
            )
            for item in inspect(entry, config, Geometry(), self.cache):
                problems += [f"{problem[0].upper()}{problem[1:]}." for problem in problems_of(item, config)]
        except Exception as error:  # whatever is wrong with one file, the others must still be checked
            problems.append(f"It cannot be trained: {error}.")
        found[clip.id] = list(dict.fromkeys(problems))

    def of(self, clip: Clip) -> list[str]:
        notes = [*(self.notes.get(note_key(clip.cells), ()) if self.notes else ()), *self.found.get(clip.id, ())]
        return list({note[:SAME_START]: note for note in notes}.values())

    @property
    def pending(self) -> int:
        return sum(clip.id not in self.found for clip in self.dataset.clips)
