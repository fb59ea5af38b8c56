"""Read a manifest's rows, and write them again in the manifest's own format."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path

from h3core.data.config import DataConfig
from h3core.data.sources import manifest
from h3core.data.sources.folder import Finder
from h3core.files import atomic, read_text
from h3core.prepare.rows import Row, as_lines
from h3core.ui.folder import Refused


class Table:
    def __init__(self, path: Path, config: DataConfig, rows: Sequence[Row] | None = None) -> None:
        """Read the manifest at `path`. With `rows`, it does not exist yet, and would start with those."""
        self.path, self.config, self.is_new = path, config, rows is not None
        self.text = "" if self.is_new else read_text(path, manifest.MAX_MANIFEST_BYTES)
        self.is_csv, self.is_list = path.suffix.lower() in (".csv", ".tsv"), self.text.lstrip().startswith("[")
        found = [] if self.is_new else list(manifest.rows_of(path, self.text, config, Finder()))
        self.rows = [row.cells for row in found] if rows is None else list(rows)
        # Writing a file again must lose nothing of it.
        self.problem = next((f"{row.where} of {path.name}: {row.problem}." for row in found if row.problem), None)
        is_wrapped = not (self.is_csv or self.is_list) and any(not row.where.startswith("line") for row in found)
        if is_wrapped or path.suffix.lower() == ".txt":
            self.problem = f"{path.name} is neither a CSV table nor a list of JSON rows, so the page cannot rewrite it."

    def write(self, rows: Sequence[Row]) -> None:
        """Replace the file, unless it has changed since it was read."""
        if self.problem:
            raise Refused(f"Nothing was saved. {self.problem} Edit the file in a text editor.")
        with atomic(self.path) as partial:
            if self.is_csv:
                partial.write_text(self.as_csv(rows), encoding="utf-8-sig")  # Excel needs that mark
            else:
                text = json.dumps(rows, ensure_ascii=False, indent=1) + "\n" if self.is_list else as_lines(rows)
                partial.write_text(text, encoding="utf-8")
            now = read_text(self.path, manifest.MAX_MANIFEST_BYTES) if self.path.exists() else None
            if now != (None if self.is_new else self.text):
                raise Refused(f"{self.path.name} has just been changed elsewhere. Try again.", 409)

    def as_csv(self, rows: Sequence[Row]) -> str:
        """Write the rows under the file's own titles and header, and with its delimiter."""
        lines, text = io.StringIO(self.text), io.StringIO()
        header, delimiter, header_line = manifest.find_header(self.path.name, lines, self.config)
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            if any(cell.strip() and not name for name, cell in zip(header, cells, strict=False)):
                raise Refused(f"Nothing was saved, since a column of {self.path.name} has no name. Give it one.")
        text.writelines(f"{title}\n" for title in self.text.split("\n")[: header_line - 1])
        columns = list(dict.fromkeys([*filter(None, header), *(name for row in rows for name in row)]))
        writer = csv.DictWriter(text, columns, delimiter=delimiter, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def cell(self, value: object) -> object:
        """Give a value the form in which it will be read back."""
        if not self.is_csv or isinstance(value, str):
            return value
        return "" if value is None else json.dumps(value, ensure_ascii=False)
