"""What a dataset says about one file, and how a table's row is read as that."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from h3core.data.config import DataConfig
from h3core.data.sources import cells
from h3core.data.sources.cells import is_blank
from h3core.data.sources.folder import Finder
from h3core.errors import DataError, suggest
from h3core.media.clip import Box
from h3core.media.container import is_image, is_sound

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
    "references": ("references", "reference", "reference_video", "reference_image", "reference_path"),
    "mask": ("mask", "mask_path", "video_mask"),
    "guide": ("guide",),
    "guide_frame": ("guide_frame",),
    "inpaint_mask": ("inpaint_mask",),
    "audio_track": ("audio_track",),
    "pad_sound": ("pad_sound",),
}
# A trainer that names one of these in `uses_columns` reads it itself, as it did before h3core gave it a meaning.
LATER_COLUMNS = {"guide": "guides", "guide_frame": "guide_frame", "inpaint_mask": "inpaint_mask"}  # and their fields
LATER_COLUMNS |= {"audio_track": "audio_track", "pad_sound": "pad_sound"}
SHARD_COLUMNS = ("__key__", "__url__")  # that WebDataset adds to every row
EMBEDDED_SUFFIX = ".media"  # of a clip or sound that a table embeds
COLUMN_KEYS = {
    "video": "video_column",
    "caption": "caption_column",
    "audio": "audio_column",
    "references": "reference_column",
    "guide": "guide_column",
}


@dataclass(frozen=True, slots=True)
class Entry:
    file: str  # as the user knows it
    path: Path | None = None
    captions: tuple[str, ...] = ()  # none: those in `caption_file`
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
    # Stored listings contain a digest of the repr, so later fields stay out of it.
    columns: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)
    caption_file: Path | None = field(default=None, repr=False)
    sound_alone: bool = field(default=False, repr=False)  # named as sound, whatever else the file contains
    reference_sounds: tuple[Path | None, ...] = field(default=(), repr=False)  # empty, or one for each reference
    guides: tuple[Path, ...] = field(default=(), repr=False)
    guide_frame: int | None = field(default=None, repr=False)
    guide_sound: bool = field(default=True, repr=False)
    inpaint_mask: Path | None = field(default=None, repr=False)
    audio_track: int | None = field(default=None, repr=False)
    pad_sound: bool | None = field(default=None, repr=False)

    def media_files(self) -> list[Path]:
        later = filter(None, (*self.reference_sounds, *self.guides, self.inpaint_mask))
        return [*filter(None, (self.path, self.audio_path)), *self.companions(), *later]

    def leaving_columns(self, own: Collection[str]) -> Entry:
        """Give each of the `LATER_COLUMNS` either to the trainer, if it is one of its `own`, or else to h3core."""
        taken = {name: key for name in self.columns if (key := LATER_COLUMNS.get(plain_name(name)))}
        cleared: dict[str, Any] = {key: getattr(Entry(""), key) for name, key in taken.items() if name in own}
        columns = {name: value for name, value in self.columns.items() if name in own or name not in taken}
        return replace(self, columns=columns, **cleared)

    def with_side_files(self, finder: Finder) -> Entry:
        """Add the caption file and the sound file that are beside the entry's file, unless it names its own."""
        if self.path is None:
            return self
        caption_file = None if self.captions else finder.caption(self.path)
        if is_sound(self.path) or self.audio_path == self.path:  # DiffSynth-Studio names a clip as its own sound
            return replace(self, caption_file=caption_file, audio_path=None)
        sound = self.audio_path or (None if is_image(self.path) else finder.sound(self.path))
        return replace(self, caption_file=caption_file, audio_path=sound)

    def companions(self) -> list[Path]:
        return [*filter(None, (self.first_frame, self.last_frame, self.mask)), *self.references]

    def without_paths(self) -> Entry:
        """Drop the paths, which depend on what exists, and keep only the names of keyframes, masks and references."""
        names = tuple(Path(path.name) for path in self.companions())
        return replace(self, path=None, audio_path=None, first_frame=None, last_frame=None, mask=None, references=names)


def plain_name(column: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(column).strip().lower())


def value_in(cell: Mapping[str, Any], keys: Sequence[str], where: str, what: str) -> tuple[Any, str]:
    """Find the first of the `keys` that is filled in a JSON object. Return its value and its dotted name."""
    present = {plain_name(name): name for name in cell}
    if not (found := [present[key] for key in keys if key in present]):
        names = ", ".join(f"{where}.{name}" for name in list(cell)[:10])
        raise DataError(f"its {where} has no {what!r}; set caption_column to one of: {names}")
    name = next((name for name in found if not is_blank(cell[name])), found[0])
    return cell[name], f"{where}.{name}"


class RowReader:
    """Reads rows with the given column names. `locate` turns a media cell into a name and a path."""

    def __init__(
        self, source: str, names: Iterable[str], config: DataConfig, locate: Callable[[Any], tuple[str, Path]]
    ) -> None:
        self.source, self.locate, self.misread = source, locate, set[str]()
        present = {plain_name(name): name for name in names}
        self.columns = {role: [present[name] for name in usual if name in present] for role, usual in COLUMNS.items()}
        self.caption_field: list[str] = []  # the keys that lead to the caption, in a cell that is a JSON object
        for role, key in COLUMN_KEYS.items():
            if (chosen := getattr(config, key)) is not None:
                if role == "caption" and plain_name(chosen) not in present:
                    heads = [name for name in present if plain_name(chosen).startswith(f"{name}.")]
                    if head := max(heads, key=len, default=None):
                        chosen, self.caption_field = head, plain_name(chosen)[len(head) + 1 :].split(".")
                if plain_name(chosen) not in present:
                    raise DataError(f"{source} has no {key} {chosen!r}. {suggest(chosen, present.values())}")
                self.columns[role] = [present[plain_name(chosen)]]
        if not self.columns["video"] and not self.columns["audio"]:
            fix = f"Set video_column to one of: {', '.join(present.values())}."
            raise DataError(f"{source} has no column of files. {fix}")

        known = {name for columns in self.columns.values() for name in columns}
        self.further = [name for name in present.values() if name not in known]
        if (others := [name for name in self.further if name not in SHARD_COLUMNS]) and not self.columns["caption"]:
            fix = f"If one of {others} has the captions, set caption_column to it."
            logger.warning("%s has no usual caption column. %s", source, fix)

    def cell(self, row: Mapping[str, Any], role: str) -> Any:
        values = (row.get(column) for column in self.columns[role])
        return next((value for value in values if not is_blank(value)), None)

    def captions(self, row: Mapping[str, Any]) -> tuple[str, ...]:
        """Read a row's captions. In a JSON object they are under the key that the user named, or a usual one."""
        cell, where = self.cell(row, "caption"), "".join(self.columns["caption"][:1])
        for key in self.caption_field:
            if cell is None:
                break
            if not isinstance(cell, dict):
                raise DataError(f"its {where} is no JSON object, so it has no {key!r}; correct caption_column")
            cell, where = value_in(cell, [key], where, key)
        if isinstance(cell, dict):
            cell, where = value_in(cell, COLUMNS["caption"], where, "caption")
        return cells.read_captions(cell)

    def path(self, row: Mapping[str, Any], role: str) -> Path | None:
        return None if (cell := self.cell(row, role)) is None else self.locate(cell)[1]

    def later(self, row: Mapping[str, Any], role: str, read: Callable[[Any, str], Any]) -> Any:
        """Read a cell that earlier releases left alone. One that means something else must not cost its row."""
        try:
            return read(self.cell(row, role), role)
        except DataError as error:
            if role not in self.misread:
                logger.warning("A cell of %s is not used: %s.", self.source, error)
            self.misread.add(role)
            return None

    def further_cells(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The cells of the columns without a role, and those that another column of their role overrules."""
        later = [name for role in LATER_COLUMNS for name in self.columns[role] if plain_name(name) == role]
        further = {name: row.get(name) for name in (*self.further, *later)}
        for names in self.columns.values():
            filled = [name for name in names if not is_blank(row.get(name))]
            further |= {name: row[name] for name in filled[1:] if row[name] != row[filled[0]]}
        return {name: cells.plain_value(value) for name, value in further.items()}

    def references(self, row: Mapping[str, Any]) -> dict[str, Any]:
        files, sounds = [], []
        for reference in cells.read_references(self.cell(row, "references")):
            name, file = self.locate(reference.file)
            sound = None if reference.sound is None else self.locate(reference.sound)[1]
            kind = "image" if is_image(file) else "audio" if is_sound(file) else "video"
            if reference.kind not in (None, kind) and file.suffix != EMBEDDED_SUFFIX:
                raise DataError(f"its reference {name} is listed as {reference.kind}, but is {kind}; give such a file")
            if sound and kind != "video":
                raise DataError(f"its reference {name} is no video, so its sound must be a reference of its own")
            files.append(file)
            sounds.append(None if sound == file else sound)
        return {"references": tuple(files), "reference_sounds": tuple(sounds) if any(sounds) else ()}

    def guides(self, row: Mapping[str, Any]) -> dict[str, Any]:
        listed = cells.read_references(self.cell(row, "guide"))
        files = tuple(self.locate(file)[1] for guide in listed for file in (guide.file, guide.sound) if file)
        return {"guides": files, "guide_frame": cells.read_frame(self.cell(row, "guide_frame"), "guide_frame")}

    def entry(self, row: Mapping[str, Any], where: str, problem: str | None = None) -> Entry:
        file = f"{self.source}, {where}"
        try:
            picture, sound = self.cell(row, "video"), self.cell(row, "audio")
            if picture is None and sound is None:
                raise DataError(f"it names no file; fill in its {(self.columns['video'] or self.columns['audio'])[0]}")
            file, path = self.locate(sound if picture is None else picture)
            entry = Entry(
                file,
                path,
                sound_alone=picture is None,
                captions=self.captions(row),
                audio_path=self.path(row, "audio"),
                first_frame=self.path(row, "first_frame"),
                last_frame=self.path(row, "last_frame"),
                mask=self.path(row, "mask"),
                start=cells.read_seconds(self.cell(row, "start"), "start") or 0.0,
                end=cells.read_seconds(self.cell(row, "end"), "end"),
                frame_stride=cells.read_count(self.cell(row, "frame_stride"), "frame_stride"),
                crop=cells.read_crop(self.cell(row, "crop")),
                repeats=cells.read_count(self.cell(row, "repeats"), "repeats"),
                columns=self.further_cells(row),
                inpaint_mask=self.path(row, "inpaint_mask"),
                audio_track=self.later(row, "audio_track", cells.read_count),
                pad_sound=self.later(row, "pad_sound", cells.read_yes_or_no),
                **self.references(row),
                **self.guides(row),
            )
            if entry.end is not None and entry.end <= entry.start:
                raise DataError(f"its end ({entry.end:g} s) is not after its start ({entry.start:g} s)")
        except DataError as error:
            problem = problem or str(error)
        return Entry(file, problem=f"{where} of {self.source}: {problem}") if problem else entry
