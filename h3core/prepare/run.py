"""Take a folder through the stages of `prepare`, with one model in memory at a time."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from h3core.data.sources.folder import FOLDER_MANIFESTS
from h3core.data.sources.unused import some_of
from h3core.device import release_memory
from h3core.errors import CheckpointError, ConfigError, DataError
from h3core.files import PREPARED, PREPARED_PAGE
from h3core.prepare import describing, first_version, pauses, speech
from h3core.prepare.draft import Draft
from h3core.prepare.footage import Footage, list_source
from h3core.prepare.options import Options
from h3core.prepare.page import write_page
from h3core.prepare.record import Record
from h3core.prepare.rows import MANIFEST, Memory, Row, cell_for, locking_manifest, note_key, read_rows
from h3core.prepare.writing import Writer
from h3core.reporting.console import progress
from h3core.weights import side_models

logger = logging.getLogger(__name__)

MOST_NOTES = 20  # that are printed


@dataclass(frozen=True)
class Prepared:
    rows: list[Row]
    edited: int  # how many of them are the user's
    page: Path
    noted: int = 0  # how many rows have notes


def prepare(source: Path, destination: Path, options: Options) -> Prepared:
    """Write `destination`/metadata.jsonl and a page that shows it. What an earlier run finished is not done again."""
    check_arguments(source, destination, options)
    read_rows(destination)  # a broken manifest is found before the work
    footage = open_footage(source, options)
    (destination / PREPARED).mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(destination / PREPARED / "lock", blocking=False):
            return prepare_footage(footage, destination, options)
    except Timeout:
        raise ConfigError("", f"Another `h3core prepare` is writing to {destination}. Wait until it ends.") from None
    except torch.OutOfMemoryError:
        raise CheckpointError("The GPU ran out of memory. Give a smaller model. Finished work is kept.") from None


def check_arguments(source: Path, destination: Path, options: Options) -> None:
    if not source.is_dir():
        raise ConfigError("", f"{source} is not a folder. Give the folder of your videos, photos and sound.")
    if destination.resolve().is_relative_to(source.resolve()):
        raise ConfigError("", f"{destination} is inside {source}, which must not change. Choose a folder outside it.")
    if destination.is_file():
        raise ConfigError("", f"{destination} is a file. Give a folder.")
    in_the_way = list(FOLDER_MANIFESTS[: FOLDER_MANIFESTS.index(MANIFEST)])  # `train` would read these instead
    if not (destination / PREPARED).is_dir():
        in_the_way.append(PREPARED_PAGE)
    for name in in_the_way:
        if (destination / name).exists():
            raise ConfigError("", f"{destination / name} already exists. Move it, or choose another folder.")
    options.check()


@contextmanager
def skipping(name: str) -> Iterator[None]:
    """Turn a DataError into a warning that names the file, so that the other files are still prepared."""
    try:
        yield
    except DataError as error:
        logger.warning("Leaving out %s: %s.", name, error)


def open_footage(source: Path, options: Options) -> list[Footage]:
    listed, footage = list_source(source, options.language), []
    with progress("Reading files", len(listed), transient=True) as bar:
        for entry, subtitles, language in listed:
            with skipping(entry.file.encode(errors="replace").decode()):
                if entry.file.encode(errors="ignore").decode() != entry.file:
                    raise DataError("its name is not valid text; rename it")
                footage.append(Footage.of(entry, subtitles, language, source, options))
            bar.update()
    if not footage:
        raise DataError(f"{source} contains no usable video, photo or sound file.")
    return footage


def prepare_footage(footage: Sequence[Footage], destination: Path, options: Options) -> Prepared:
    memory, record, by_cell = Memory(destination), Record(destination), {}
    with progress("Recognising files", len(footage), transient=True) as bar:
        for one in footage:
            by_cell[cell_for(one.path, destination)] = one.identified(memory)
            bar.update()

    def key(one: Footage) -> Any:
        return "rows", one.version, one.captions, one.cues, one.language, one.subject, asdict(options)

    def finished(cell: str, one: Footage) -> Any:
        return memory.get(key(one)) or first_version.finished_rows(destination, cell, one, options)

    drafts = {cell: Draft(one, options, memory) for cell, one in by_cell.items() if not finished(cell, one)}
    if drafts:
        announce(list(drafts.values()), len(footage), options)
        drafts = listen(analyse(drafts), options)
        release_memory()
        for cell, rows in describe(drafts, options):
            memory.put(key(by_cell[cell]), rows)
        release_memory()

    fresh = {cell: [{"video": cell} | row for row in finished(cell, one) or ()] for cell, one in by_cell.items()}
    notes = {note_key(row): row.pop("notes") for rows in fresh.values() for row in rows}
    if not any(fresh.values()):
        raise DataError("No clip could be made from any of the files. The warnings above say why.")
    memory.put("notes", {key: own for key, own in notes.items() if own})
    with locking_manifest(destination):
        rows, edited = record.update(fresh, {cell: one.content for cell, one in by_cell.items()})
    if strangers := [name for name in dict.fromkeys(str(row.get("video")) for row in rows) if name not in by_cell]:
        logger.warning("%s keeps rows for files that are not in the source folder: %s.", MANIFEST, some_of(strangers))
    noted = [(by_cell[row["video"]].name, own) for row in rows if (own := notes.get(note_key(row)))]
    report_notes(noted)
    return Prepared(rows, edited, write_page(destination, rows, by_cell, notes, memory), len(noted))


def report_notes(noted: Sequence[tuple[str, list[str]]]) -> None:
    """Print the notes of the rows, each with the files that have it. The page has all of them."""
    files: dict[str, dict[str, None]] = defaultdict(dict)
    for name, notes in noted:
        for note in notes:
            files[note][name] = None
    usual = sorted(files, key=lambda note: -len(files[note]))
    for note in usual[:MOST_NOTES]:
        logger.warning("%s: %s", some_of(list(files[note])), note)
    if len(usual) > MOST_NOTES:
        logger.warning("%s has %d more notes.", PREPARED_PAGE, len(usual) - MOST_NOTES)


def announce(drafts: Sequence[Draft], total: int, options: Options) -> None:
    seconds, device = sum(draft.footage.seconds for draft in drafts), "GPU" if torch.cuda.is_available() else "CPU"
    lines = [f"{len(drafts)} of {total} files to prepare, with {seconds:,.0f} s of footage, on the {device}."]
    if seconds:
        size = side_models.describe_size(options.speech_model, speech.FLAG)
        lines.append(f"  Speech: {options.speech_model} ({size})")
    if options.describe_model and any(draft.footage.picture for draft in drafts):
        size = side_models.describe_size(options.describe_model, describing.FLAG)
        lines.append(f"  Pictures: {options.describe_model} ({size})")
    logger.info("%s", "\n".join(lines))


def analyse(drafts: dict[str, Draft]) -> dict[str, Draft]:
    detector, done = functools.cache(pauses.load_voice_detector), {}
    with progress("Finding shots and pauses", len(drafts)) as bar:
        for cell, draft in drafts.items():
            with skipping(draft.footage.name):
                draft.analyse(detector)
                done[cell] = draft
            bar.update()
    return done


def listen(drafts: dict[str, Draft], options: Options) -> dict[str, Draft]:
    """Cut and transcribe each file. Whisper loads when it is first needed, and is freed when this returns."""
    listener, done = functools.cache(lambda: speech.Listener(options.speech_model, options.language)), {}
    with progress("Cutting and listening", 0) as bar:
        for cell, draft in drafts.items():
            with skipping(draft.footage.name):
                draft.cut(listener)
                bar.total += len(draft.pieces)
                for piece in draft.pieces:
                    draft.listen(piece, listener)
                    bar.update()
                draft.try_own_words(listener)
                done[cell] = draft
                if spans := draft.shots.unwanted():
                    times = some_of([f"{start:.1f} to {end:.1f} s" for start, end in spans])
                    logger.info("%s is black or in a transition at %s. Clips avoid that.", draft.footage.name, times)
    return done


def describe(drafts: dict[str, Draft], options: Options) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    describer = functools.cache(lambda: describing.Describer(options.describe_model or ""))
    with progress("Writing captions", sum(len(draft.pieces) for draft in drafts.values())) as bar:
        for cell, draft in drafts.items():
            with skipping(draft.footage.name):
                rows = []
                for row in Writer(draft, describer).rows():
                    rows.append(row)
                    bar.update()
                yield cell, rows
