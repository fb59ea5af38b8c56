"""Read CSV, JSON and JSONL manifests as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from h3core.data.config import DataConfig
from h3core.data.sources.cells import is_blank, read_captions
from h3core.data.sources.entries import COLUMNS, Entry, RowReader, plain_name
from h3core.data.sources.folder import MEDIA_SUFFIXES, Finder
from h3core.errors import DataError
from h3core.files import read_text

MANIFEST_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
MAX_MANIFEST_BYTES = 512 * 2**20
MAX_MANIFEST_ROWS = 1_000_000
MAX_TITLE_ROWS = 20
MAX_PATH = 4096
LIST_FILES = ("videos.txt", "video.txt", "images.txt", "image.txt")
PROMPT_FILES = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")


class Row(NamedTuple):
    where: str
    cells: dict[str, Any]
    problem: str | None = None
    keyed: bool = False  # its file was its key in a JSON object


def read_manifest(path: Path, config: DataConfig, finder: Finder | None = None) -> list[Entry]:
    text, finder = read_text(path, MAX_MANIFEST_BYTES), finder or Finder()
    rows = rows_of(path, text, config, finder)
    if not rows:
        raise DataError(f"{path.name} has no rows. Add one row for each file.")
    names = dict.fromkeys(name for row in rows for name in row.cells)
    reader = RowReader(path.name, names, config, lambda cell: locate(cell, path, finder))
    return [reader.entry(row.cells, row.where, row.problem) for row in rows]


def rows_of(path: Path, text: str, config: DataConfig, finder: Finder) -> list[Row]:
    """Read the rows of a manifest's text that are not blank."""
    if path.suffix.lower() in (".csv", ".tsv"):
        found = table_rows(path.name, text, config)
    elif prompts := prompts_for(path, finder):
        found = list_rows(path, text, prompts)
    else:
        found = json_rows(path.name, text)
    filled = (row for row in found if row.problem or not all(map(is_blank, row.cells.values())))
    rows = list(itertools.islice(filled, MAX_MANIFEST_ROWS + 1))
    if len(rows) > MAX_MANIFEST_ROWS:
        raise DataError(f"{path.name} has over {MAX_MANIFEST_ROWS:,} rows. Split it between several trainers.")
    return rows


def locate(cell: Any, manifest: Path, finder: Finder) -> tuple[str, Path]:
    """Find a cell's file, relative to the manifest or to the `videos/` folder beside it, as in FastVideo."""
    if not isinstance(cell, str) or "\0" in cell or len(cell) > MAX_PATH or cell.count("/") + cell.count("\\") > 200:
        raise DataError(f"{cell!r:.80} is no file name")
    name = cell.strip().replace("\\", "/").removeprefix("./")
    folders = [manifest.parent, manifest.parent / "videos"]
    if manifest.name.lower() == "videos2caption.json":
        folders.reverse()
    candidates = [folder / spelling for folder in folders for spelling in (name, cell)]
    found = itertools.chain(filter(os.path.isfile, candidates), filter(None, map(finder.find, candidates)))
    return name, next(found, candidates[0])


def prompts_for(path: Path, finder: Finder) -> Path | None:
    """The file of captions, if `path` is one of finetrainers' lists of files."""
    if path.name.lower() not in LIST_FILES:
        return None
    return next(filter(None, (finder.find(path.with_name(name)) for name in PROMPT_FILES)), None)


def list_rows(path: Path, text: str, prompts: Path) -> Iterator[Row]:
    files = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    captions = [line for line in read_text(prompts, MAX_MANIFEST_BYTES).split("\n") if line.strip()]
    if len(files) != len(captions):
        counts = f"{path.name} lists {len(files)} files, but {prompts.name} has {len(captions)} captions"
        raise DataError(f"{counts}. Give each file one line in both.")
    for (number, file), caption in zip(files, captions, strict=True):
        yield Row(f"line {number}", {"video": file, "caption": caption})


def is_keyed_by_file(value: Any) -> bool:
    """Whether JSON has the form of ai-toolkit and diffusion-pipe: {file: caption, or captions, or {caption}}."""
    return isinstance(value, dict) and any(os.path.splitext(key)[1].lower() in MEDIA_SUFFIXES for key in value)


def read_captions_by_file(path: Path, finder: Finder) -> dict[Path, tuple[str, ...]] | None:
    """Read JSON that maps files to their captions. Return None if it has another form."""
    rows = list(json_rows(path.name, read_text(path, MAX_MANIFEST_BYTES)))
    if not all(row.keyed for row in rows):
        return None
    captions = {}
    for row in rows:
        try:
            captions[locate(row.cells["video"], path, finder)[1]] = read_captions(row.cells.get("caption"))
        except DataError as error:
            raise DataError(f"{path}, {row.where}: {error}.") from None
    return captions


def table_rows(name: str, text: str, config: DataConfig) -> Iterator[Row]:
    lines = io.StringIO(text)
    header, delimiter, header_line = find_header(name, lines, config)
    if len(named := [plain_name(cell) for cell in header if cell]) > len(set(named)):
        raise DataError(f"{name} names a column twice in line {header_line}. Rename one.")
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fix = 'Put a caption in "quotes", double the quotes inside it, and keep it to the length limit.'
            raise DataError(f"{name}, line {line}, is not valid CSV ({error}). {fix}") from None
        spills = any(cell.strip() for cell in cells[len(header) :])
        problem = f"it has more cells than the header; put a caption that holds {delimiter!r} in quotes"
        values = {column: cell for column, cell in zip(header, cells, strict=False) if column}
        if [cell.strip() for cell in cells] != header:  # joined files repeat their header
            yield Row(f"line {line}", values, problem if spills else None)


def find_header(name: str, lines: io.StringIO, config: DataConfig) -> tuple[list[str], str, int]:
    """Find the first line that names a column of files, and leave `lines` just after it."""
    wanted = {plain_name(config.video_column)} if config.video_column else {*COLUMNS["video"], *COLUMNS["audio"]}
    lone = None
    for number in range(1, MAX_TITLE_ROWS + 1):
        line = lines.readline()[:10_000]
        for delimiter in ",;\t|":
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if wanted & set(map(plain_name, cells)):
                if sum(map(bool, cells)) > 1:
                    return cells, delimiter, number
                lone = (cells, number, lines.tell())  # a title such as "Video", unless nothing better follows
    if lone is None:
        fix = f"Add one with a column named {' or '.join(sorted(wanted))}, or set video_column."
        raise DataError(f"{name} has no header row. {fix}")
    lines.seek(lone[2])
    return lone[0], ",", lone[1]


def json_rows(name: str, text: str) -> Iterator[Row]:
    """Read rows from a list of objects, one object a line, an object around such a list, or one keyed by file."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while True:
        start, is_first = position, position == 0
        while start < len(text) and text[start].isspace():
            start += 1
        if start == len(text):
            return
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{name} is not valid JSON ({error}). {json_advice(error)}".strip()) from None
        is_whole_file = is_first and isinstance(value, dict) and not text[position:].strip()
        yield from rows_in(unwrapped(value) if is_whole_file else value, line)
        line += text.count("\n", start, position)


def json_advice(error: Exception) -> str:
    """Say how to fix the mistake at which the parser stopped, if it is a usual one."""
    if not isinstance(error, json.JSONDecodeError):
        return ""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if "escape" in error.msg and rest.startswith("\\'"):
        return "Remove the backslash, since an apostrophe needs none."
    if "escape" in error.msg:
        return "In JSON a backslash is written \\\\."
    if "Unterminated" in error.msg or not rest:
        return "The file ends too early. Close the last quote or bracket, or copy the file again."
    if "control character" in error.msg:
        return "Close the quote on that line. A line break in a text is written \\n, and a tab \\t."
    if "trailing comma" in error.msg or (before.endswith(",") and rest[0] in "]}"):
        return "Remove the comma before the closing bracket."
    if rest[0] in "'\u2018\u2019\u201c\u201d\u201e" or ("property name" in error.msg and rest[0].isalpha()):
        return 'Put names and texts in straight double quotes: "like this".'
    if rest.startswith(("//", "/*", "#")):
        return "Remove the comment, since JSON has none."
    if rest[0] == "," and before.endswith("}"):
        return "Remove the commas between the rows, or put [ and ] around all of them."
    if "',' delimiter" in error.msg:
        return 'A comma or a closing bracket is missing there, or a quote inside a text is not written \\".'
    return "Correct it at that place."


def unwrapped(value: dict[str, Any]) -> Any:
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    names_a_file = set(map(plain_name, value)) & {*COLUMNS["video"], *COLUMNS["audio"]}
    return lists[0] if len(lists) == 1 and not names_a_file else value


def rows_in(value: Any, line: int) -> Iterator[Row]:
    if is_keyed_by_file(value):
        for file, about in value.items():
            cells = about if isinstance(about, dict) else {"caption": about}
            yield Row(f"the entry {file!r}", cells | {"video": file}, keyed=True)
        return
    for index, item in enumerate(value if isinstance(value, list) else [value]):
        where = f"item {index + 1}" if isinstance(value, list) else f"line {line}"
        yield Row(where, item) if isinstance(item, dict) else Row(where, {}, "it must be an {object}")
