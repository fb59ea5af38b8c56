"""Where validation's clips, grids and metrics go: a folder, and the trackers."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from h3core.files import atomic, make_output_folder, write_json
from h3core.media.clip import Clip
from h3core.media.write import write_mp4
from h3core.reporting.metrics import MetricsFile
from h3core.reporting.pictures import Cell, poster, short_strip
from h3core.reporting.trackers import Trackers

logger = logging.getLogger(__name__)


class Gallery:
    """Saves what validation shows. Every process has a gallery, but only that of the first one `writes`."""

    def __init__(self, folder: Path, trackers: Trackers, writes: bool = True) -> None:
        self.folder, self.trackers, self.writes = folder, trackers, writes
        self.metrics = MetricsFile(folder / "metrics.jsonl")
        self.written: list[Path] = []
        self.suffix = ""  # of the steps' folders
        self.cells: list[Cell] | None = None  # within `variant`

    @contextmanager
    def variant(self, suffix: str) -> Iterator[list[Cell]]:
        """A scope whose samples go to `step-N<suffix>`, and are gathered as cells for a comparison."""
        cells: list[Cell] = []
        self.suffix, self.cells = suffix, cells
        try:
            yield cells
        finally:
            self.suffix, self.cells = "", None

    def show(self, trainer: str, step: int, titles: Sequence[str], clips: Sequence[Clip], grid: Image.Image) -> None:
        """Save a validation. Files are numbered, never named after a prompt; `titles.json` says which is which."""
        if not self.writes:
            return
        make_output_folder(self.folder / trainer)
        folder = self.folder / trainer / f"step-{step}{self.suffix}"
        files = [folder / f"sample-{index:02d}.mp4" for index in range(len(clips))]
        for file, title, clip in zip(files, titles, clips, strict=True):
            write_mp4(file, clip)
            with atomic(file.with_suffix(".jpg")) as partial:
                poster(clip).save(partial, "JPEG", quality=85)
            self.trackers.clip(f"{trainer}/{file.stem}", title, clip, file, step)
        write_json(folder / "titles.json", {file.name: title for file, title in zip(files, titles, strict=True)})
        self.picture(f"{trainer}/validation_grid", folder / "grid.png", grid, step)
        if self.cells is not None:
            self.cells += [Cell(trainer, title, short_strip(clip)) for title, clip in zip(titles, clips, strict=True)]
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
            shown = (
                f"{name} {float(v):.3g}" for name, v in metrics.items() if not name.endswith(("_low", "_mid", "_high"))
            )
            logger.info("Step %d, %s: %s", step, trainer, ", ".join(shown))
