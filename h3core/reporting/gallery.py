"""Where validation's clips, grids and metrics go: a folder, and the trackers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from h3core.files import atomic, make_output_folder
from h3core.media.clip import Clip
from h3core.media.write import write_mp4
from h3core.reporting.metrics import MetricsFile
from h3core.reporting.pictures import Cell, poster, short_strip
from h3core.reporting.samples import Record, SavedSample, write_samples
from h3core.reporting.trackers import Trackers

logger = logging.getLogger(__name__)


class Variant(NamedTuple):
    """A saved result at one strength, as `sample` plays it."""

    saved: Path | None = None  # the result's folder; None while training, and for the base
    scale: float = 1.0

    @property
    def suffix(self) -> str:
        """How the name of its samples' folder ends."""
        return "" if self.scale == 1 else f"-scale-{self.scale:.15g}"


class Shown(NamedTuple):
    """What the validations of one variant gave."""

    cells: list[Cell]
    samples: list[SavedSample]
    metrics: dict[str, dict[str, float]]  # by trainer


# Describes the LoRAs that are active under these adapter names, at a step and in a variant.
DescribeLoras = Callable[[Sequence[str], int, Variant], list[Record]]


class Gallery:
    """Saves what validation shows. Every process has a gallery, but only that of the first one `writes`."""

    def __init__(
        self, folder: Path, trackers: Trackers, writes: bool = True, describe_loras: DescribeLoras = lambda *_: []
    ) -> None:
        self.folder, self.trackers, self.writes, self.describe_loras = folder, trackers, writes, describe_loras
        self.metrics = MetricsFile(folder / "metrics.jsonl")
        self.written: list[Path] = []
        self.playing = Variant()
        self.shown: Shown | None = None  # within `variant`

    @contextmanager
    def variant(self, variant: Variant) -> Iterator[Shown]:
        """Open a scope whose samples go to the variant's own folders. What they show is gathered too."""
        self.playing, self.shown = variant, Shown([], [], {})
        try:
            yield self.shown
        finally:
            self.playing, self.shown = Variant(), None

    def loras(self, adapters: Sequence[str], step: int) -> list[Record]:
        return self.describe_loras(adapters, step, self.playing)

    def show(
        self,
        trainer: str,
        step: int,
        titles: Sequence[str],
        clips: Sequence[Clip],
        grid: Image.Image,
        fields: Sequence[Record] = (),
    ) -> None:
        """Save a validation. Files are numbered, never named after a prompt; each clip's `fields` are recorded."""
        if not self.writes:
            return
        make_output_folder(self.folder / trainer)
        folder = self.folder / trainer / f"step-{step}{self.playing.suffix}"
        files = [folder / f"sample-{index:02d}.mp4" for index in range(len(clips))]
        records = []
        for file, title, clip, own in zip(files, titles, clips, fields or [{}] * len(files), strict=True):
            write_mp4(file, clip)
            with atomic(file.with_suffix(".jpg")) as partial:
                poster(clip).save(partial, "JPEG", quality=85)
            self.trackers.clip(f"{trainer}/{file.stem}", title, clip, file, step)
            records.append({"file": file.name, "title": title, "trainer": trainer, "step": step, **own})
            if self.shown:
                self.shown.cells.append(Cell(trainer, title, short_strip(clip)))
                self.shown.samples.append(SavedSample(file, records[-1]))
        write_samples(folder, records)
        self.picture(f"{trainer}/validation_grid", folder / "grid.png", grid, step)
        self.written += [*files, folder / "grid.png"]

    def picture(self, tag: str, path: Path, image: Image.Image, step: int) -> None:
        if not self.writes:
            return
        make_output_folder(path.parent)
        with atomic(path) as partial:
            image.save(partial, "PNG")
        self.trackers.picture(tag, path, step)

    def record(self, trainer: str, step: int, metrics: Mapping[str, Any]) -> None:
        if metrics and self.writes:
            values = {f"{trainer}/{name}": float(value) for name, value in metrics.items()}
            self.metrics.append({"step": step, **values})
            self.trackers.log(values, step)
            if self.shown:
                self.shown.metrics[trainer] = {name: float(value) for name, value in metrics.items()}
            shown = (
                f"{name} {float(v):.3g}" for name, v in metrics.items() if not name.endswith(("_low", "_mid", "_high"))
            )
            logger.info("Step %d, %s: %s", step, trainer, ", ".join(shown))
