"""Read CSV, JSON and JSONL manifests as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import json
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from h3core.data.config import DataConfig
from h3core.data.sources.entries import COLUMNS, Entry, RowReader, is_blank, plain_name
from h3core.errors import DataError
from h3core.files import read_text

MANIFEST_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
MAX_MANIFEST_BYTES = 512 * 2**20
MAX_MANIFEST_ROWS = 1_000_000
MAX_TITLE_ROWS = 20


class Row(NamedTuple):
    where: str
    cells: dict[str, Any]
    problem: str | None = None


def read_manifest(path: Path, config: DataConfig) -> list[Entry]:
    text = read_text(path, MAX_MANIFEST_BYTES)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    found = table_rows(path.name, text, config) if is_table else json_rows(path.name, text)
    filled = (row for row in found if row.problem or not all(map(is_blank, row.cells.values())))
    rows = list(itertools.islice(filled, MAX_MANIFEST_ROWS + 1))
    if len(rows) > MAX_MANIFEST_ROWS:
        raise DataError(f"{path.name} has over {MAX_MANIFEST_ROWS:,} rows. Split it between several trainers.")
    if not rows:
        raise DataError(f"{path.name} has no rows. List one file in each.")
    names = dict.fromkeys(name for row in rows for name in row.cells)
    reader = RowReader(path.name, names, config, lambda cell: locate(cell, path))
    return [reader.entry(row.cells, row.where, row.problem) for row in rows]


def locate(cell: Any, manifest: Path) -> tuple[str, Path]:
    """Relative to the manifest, or to the `videos/` folder beside it, where FastVideo keeps its files."""
    if not isinstance(cell, str) or "\0" in cell:
        raise DataError(f"{cell!r:.80} is no file name")
    name = cell.strip().replace("\\", "/").removeprefix("./")
    folders = [manifest.parent, manifest.parent / "videos"]
    if manifest.name.lower() == "videos2caption.json":
        folders.reverse()
    # macOS and Windows compose accents differently.
    spellings = (name, cell, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    candidates = [folder / spelling for folder in folders for spelling in spellings]
    return name, next(filter(os.path.isfile, candidates), candidates[0])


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
            mend = 'Put a caption in "quotes", double the quotes inside it, and keep it to the length limit.'
            raise DataError(f"{name}, line {line}, is not valid CSV ({error}). {mend}") from None
        spills = any(cell.strip() for cell in cells[len(header) :])
        problem = f"it has more cells than the header; put a caption that holds {delimiter!r} in quotes"
        values = {column: cell for column, cell in zip(header, cells, strict=False) if column}
        if [cell.strip() for cell in cells] != header:  # joined files repeat their header
            yield Row(f"line {line}", values, problem if spills else None)


def find_header(name: str, lines: io.StringIO, config: DataConfig) -> tuple[list[str], str, int]:
    """The first line that names a column of files. `lines` is left just after it."""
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
        mend = f"Add one with a column named {' or '.join(sorted(wanted))}, or set video_column."
        raise DataError(f"{name} has no header row. {mend}")
    lines.seek(lone[2])
    return lone[0], ",", lone[1]


def json_rows(name: str, text: str) -> Iterator[Row]:
    """A list of objects, one object a line, or an object that wraps such a list."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while True:
        start = position
        while start < len(text) and text[start].isspace():
            start += 1
        if start == len(text):
            return
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{name} is not valid JSON ({error}). In JSON a backslash is written \\\\.") from None
        if isinstance(value, dict):
            lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
            is_wrapper = len(lists) == 1 and not set(map(plain_name, value)) & set(COLUMNS["video"])
            value = lists[0] if is_wrapper and line == 1 and not text[position:].strip() else value
        for index, item in enumerate(value if isinstance(value, list) else [value]):
            where = f"item {index + 1}" if isinstance(value, list) else f"line {line}"
            yield Row(where, item) if isinstance(item, dict) else Row(where, {}, "it must be an {object}")
        line += text.count("\n", start, position)
