"""What a dataset says about one file, and how a table's row is read as that."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from h3core.data.config import DataConfig
from h3core.errors import DataError, suggest
from h3core.media.clip import Box

logger = logging.getLogger(__name__)

# The first name found wins. A row may use any of the media columns, so clips and stills can share a table.
COLUMNS = {
    "video": ("video", "video_path", "file_name", "image_path", "image", "path", "media_path", "file", "filename"),
    "caption": ("prompt", "caption", "text", "cap", "captions"),
    "audio": ("input_audio", "audio_path", "audio"),
    "start": ("start", "start_time"),
    "end": ("end", "end_time"),
    "frame_stride": ("frame_stride",),
    "crop": ("crop",),
    "repeats": ("repeats", "num_repeats"),
    "first_frame": ("first_frame", "input_image", "start_image"),
    "last_frame": ("last_frame", "end_image", "last_image"),
    "references": ("references", "reference"),
    "mask": ("mask", "mask_path"),
}


@dataclass(frozen=True, slots=True)
class Entry:
    file: str  # as the user knows it
    path: Path | None = None
    captions: tuple[str, ...] = ()  # none: look for a .txt file beside it
    audio_path: Path | None = None
    start: float = 0.0
    end: float | None = None
    frame_stride: int | None = None
    crop: Box | None = None
    repeats: int | None = None
    first_frame: Path | None = None
    last_frame: Path | None = None
    references: tuple[Path, ...] = ()
    mask: Path | None = None
    problem: str | None = None
    # Stored listings hold a digest of the repr, so later fields stay out of it.
    columns: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)

    def companions(self) -> list[Path]:
        return [*filter(None, (self.first_frame, self.last_frame, self.mask)), *self.references]

    def without_paths(self) -> Entry:
        """Paths depend on what exists; their names do not."""
        names = tuple(Path(path.name) for path in self.companions())
        return replace(self, path=None, audio_path=None, first_frame=None, last_frame=None, mask=None, references=names)


def plain_name(column: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(column).strip().lower())


class RowReader:
    """Reads rows with the given column names. `locate` turns a media cell into a name and a path."""

    def __init__(
        self, source: str, names: Iterable[str], config: DataConfig, locate: Callable[[Any], tuple[str, Path]]
    ) -> None:
        self.source, self.locate = source, locate
        present = {plain_name(name): name for name in names}
        self.columns = {role: [present[name] for name in usual if name in present] for role, usual in COLUMNS.items()}
        for role in ("video", "caption", "audio"):
            if (chosen := getattr(config, f"{role}_column")) is not None:
                if plain_name(chosen) not in present:
                    raise DataError(f"{source} has no {role}_column {chosen!r}. {suggest(chosen, present.values())}")
                self.columns[role] = [present[plain_name(chosen)]]
        if not self.columns["video"] and not self.columns["audio"]:
            raise DataError(
                f"{source} has no column of files. Set video_column to one of: {', '.join(present.values())}."
            )

        known = {name for columns in self.columns.values() for name in columns}
        self.further = [name for name in present.values() if name not in known]
        if self.further and not self.columns["caption"]:
            mend = f"If one of {self.further} is it, set caption_column."
            logger.warning("%s has no usual caption column. %s", source, mend)

    def cell(self, row: Mapping[str, Any], role: str) -> Any:
        values = (row.get(column) for column in self.columns[role])
        return next((value for value in values if not is_blank(value)), None)

    def path(self, row: Mapping[str, Any], role: str) -> Path | None:
        return None if (cell := self.cell(row, role)) is None else self.locate(cell)[1]

    def entry(self, row: Mapping[str, Any], where: str, problem: str | None = None) -> Entry:
        file = f"{self.source}, {where}"
        try:
            media = self.cell(row, "video")
            if media is None and (media := self.cell(row, "audio")) is None:  # sound alone is a sample too
                raise DataError(f"it names no file; fill in its {(self.columns['video'] or self.columns['audio'])[0]}")
            file, path = self.locate(media)
            entry = Entry(
                file,
                path,
                captions=read_captions(self.cell(row, "caption")),
                audio_path=self.path(row, "audio"),
                first_frame=self.path(row, "first_frame"),
                last_frame=self.path(row, "last_frame"),
                references=tuple(self.locate(cell)[1] for cell in read_files(self.cell(row, "references"))),
                mask=self.path(row, "mask"),
                start=read_seconds(self.cell(row, "start"), "start") or 0.0,
                end=read_seconds(self.cell(row, "end"), "end"),
                frame_stride=read_count(self.cell(row, "frame_stride"), "frame_stride"),
                crop=read_crop(self.cell(row, "crop")),
                repeats=read_count(self.cell(row, "repeats"), "repeats"),
                columns={name: plain_value(row.get(name)) for name in self.further},
            )
            if entry.end is not None and entry.end <= entry.start:
                raise DataError(f"its end ({entry.end:g} s) is not after its start ({entry.start:g} s)")
        except DataError as error:
            problem = problem or str(error)
        return Entry(file, problem=f"{where} of {self.source}: {problem}") if problem else entry


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def plain_value(cell: Any) -> Any:
    """What JSON can hold of a cell: dates and the like become text, and embedded files and empty cells None."""
    if is_blank(cell):
        return None
    return json.loads(json.dumps(cell, default=lambda value: None if isinstance(value, bytes) else str(value)))


def read_captions(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and re.match(r'\s*\[\s*"', value):  # a JSON list in a CSV cell
        try:
            value = json.loads(value)
        except ValueError:
            return (value.strip(),)
    captions = [caption for caption in (value if isinstance(value, list) else [value]) if not is_blank(caption)]
    if not all(isinstance(caption, str) for caption in captions):
        raise DataError(f"its caption must be text or a list of texts, not {value!r:.80}")
    return tuple(caption.strip() for caption in captions)


def read_files(value: Any) -> list[Any]:
    """From a list, a JSON list in a CSV cell, or names between `|` or on lines of their own."""
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
        try:
            value = json.loads(value)
        except ValueError:
            raise DataError(f"its references {value!r:.80} are no JSON list; write them as a.png|b.mp4") from None
    cells = re.split(r"[|\n]", value) if isinstance(value, str) else value if isinstance(value, list) else [value]
    return [cell for cell in cells if not is_blank(cell)]


def read_seconds(value: Any, name: str) -> float | None:
    """From 1.5, "1,5", "0:01.5" or "00:00:01,500"."""
    if value is None:
        return None
    text = f"{value:f}" if type(value) is float else str(value).strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise DataError(f"its {name} {text!r} is ambiguous; write seconds with a decimal point and no separators")
    if not re.fullmatch(r"(\d+:){0,2}(\d+([.,]\d*)?|\.\d+)", text):
        raise DataError(f"its {name} {text!r} is no time; write seconds (1.5) or minutes and seconds (0:01.5)")
    return sum(float(part) * 60.0**power for power, part in enumerate(reversed(text.replace(",", ".").split(":"))))


def read_count(value: Any, name: str) -> int | None:
    if value is None:
        return None
    # Spreadsheets write 2.0 or 2,00. Three zeros could be a thousand.
    if not (match := re.fullmatch(r"0*([1-9]\d{0,5})([.,]0{0,2})?", str(value).strip())):
        raise DataError(f"its {name} {value!r} must be a whole number from 1 to 999999, without separators")
    return int(match[1])


def read_crop(value: Any) -> Box | None:
    if value is None:
        return None
    parts = re.split(r"[\s,;]+", str(value).strip("[]() "))
    if len(parts) == 4 and all(re.fullmatch(r"\d+(\.0*)?", part) for part in parts):
        left, top, width, height = (int(float(part)) for part in parts)
        if width and height:
            return left, top, width, height
    raise DataError(f"its crop {value!r} must be four whole numbers of pixels: left, top, width, height")
