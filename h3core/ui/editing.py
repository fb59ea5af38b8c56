"""Change a dataset's captions and rows, and undo that. No change made elsewhere in the meantime is overwritten."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from h3core.data.scan.captions import checked
from h3core.data.sources.cells import is_blank, read_seconds
from h3core.data.sources.folder import CAPTION_SUFFIXES, Finder
from h3core.errors import DataError
from h3core.files import digest, read_json, write_json, write_text
from h3core.media.audio import sound_duration
from h3core.media.container import is_sound
from h3core.media.picture import probe_picture
from h3core.prepare.rows import Row, locking_manifest
from h3core.ui.datasets import Clip, Dataset, caption_text, filled
from h3core.ui.fields import replaced
from h3core.ui.folder import Refused
from h3core.ui.previews import footage_of

MOST_UNDONE = 100


class Change(NamedTuple):
    """What happens to one clip. A row or a text that does not exist is None."""

    row: int
    before: Row | None
    after: Row | None
    file: str | None = None  # its caption file in the folder, if that changes
    old_text: str | None = None
    new_text: str | None = None

    def reversed(self) -> Change:
        return Change(self.row, self.after, self.before, self.file, self.new_text, self.old_text)


class Editor:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.folder = dataset, dataset.folder
        self.path = self.folder.state / "edits" / f"{digest(dataset.name)}.json"
        self.history = read_json(self.path) or {"actions": [], "left_out": []}

    @classmethod
    @contextmanager
    def of(cls, dataset: Dataset) -> Iterator[Editor]:
        """Edit the dataset as it is on the disk now. Other requests, and `prepare`, wait."""
        with dataset.lock, locking_manifest(dataset.path):
            dataset.read()
            yield cls(dataset)
            dataset.read()

    def clip(self, clip_id: str, place: str) -> Clip:
        if clip_id in self.dataset.by_id:
            return self.dataset.by_id[clip_id]
        of_file = [clip for clip in self.dataset.clips if clip.entry.file == place.rsplit(" ", 2)[0]]
        if now := next((clip for clip in of_file if clip.place == place or len(of_file) == 1), None):
            start, end = now.entry.start, now.entry.end
            part = f"From {start:g} s to {f'{end:g} s' if end else 'the end'}:\n" * bool(start or end)
            theirs = {"id": now.id, "theirs": part + "\n".join(now.captions), "start": start or "", "end": end or ""}
            raise Refused("Not saved: this clip was changed elsewhere. It is now:", 409, **theirs)
        fix = "Copy your text, and load the page again."
        raise Refused(f"Not saved: this clip was removed or trimmed elsewhere. {fix}", 409, is_gone=True)

    def column(self, clip: Clip, role: str) -> str:
        """Find the column that has a clip's value for a role, or that would have it."""
        names = self.dataset.reader.columns[role]
        return next((name for name in names if not is_blank(clip.cells.get(name))), next(iter(names), role))

    def changed(self, clip: Clip, captions: Sequence[str], times: Mapping[str, float | None]) -> Change:
        """Plan an edit of a clip's captions and times."""
        table, cells = self.dataset.table, dict(clip.cells)
        if clip.problem:
            raise Refused(f"Not saved: {clip.problem}. Correct that in the file first.")
        for role, time in times.items():
            cells[column := self.column(clip, role)] = table.cell(time)
            if time is None:
                del cells[column]
        if list(captions) == clip.captions:
            return Change(clip.index, clip.cells, cells)
        captions = list(map(checked, captions))
        if len(captions) == 1 and (file := self.caption_file(clip)):
            old_text = clip.text if file == clip.entry.caption_file else None
            return Change(
                clip.index, clip.cells, cells, self.folder.name_of(file.resolve()), old_text, f"{captions[0]}\n"
            )
        if isinstance(clip.cells.get(column := self.column(clip, "caption")), dict):
            raise Refused(f"Not saved: the page cannot edit a caption inside the JSON object {column!r}.")
        beside = None if any(captions) or not clip.entry.path else Finder().caption(clip.entry.path)
        if beside and caption_text(beside).strip():
            raise Refused(f"Not saved: with no caption of its own, this clip gets that of {beside.name}. Type one.")
        cells[column] = table.cell(captions[0] if len(captions) == 1 else captions)
        return Change(clip.index, clip.cells, cells)

    def caption_file(self, clip: Clip) -> Path | None:
        """Choose the file for a clip's caption, or None for its row. A caption that others share must stay theirs."""
        path, file = clip.entry.path, clip.entry.caption_file
        if self.sharing[file] > 1:
            file = None
        if file is None and path and self.dataset.table.is_new:  # a folder of .txt files stays one
            is_alone = path.is_file() and self.sharing[path.with_suffix("")] == 1
            file = path.with_suffix(".txt") if is_alone else path.with_name(f"{path.name}.txt")
        return file if file and self.folder.has(file) and file.resolve().suffix.lower() in CAPTION_SUFFIXES else None

    @cached_property
    def sharing(self) -> Counter[Path | None]:
        """Count the clips that have each caption file, and each path without its suffix."""
        entries = [clip.entry for clip in self.dataset.clips]
        stems = [entry.path.with_suffix("") for entry in entries if entry.path and self.dataset.table.is_new]
        return Counter([*filter(None, (entry.caption_file for entry in entries)), *stems])

    def edit(self, clip: Clip, captions: Sequence[str], start: str, end: str) -> None:
        times = {role: read_seconds(text.strip() or None, role) for role, text in (("start", start), ("end", end))}
        first, last = times["start"] or 0.0, times["end"]
        is_same = {"start": first == clip.entry.start, "end": last == clip.entry.end}
        if times := {role: time for role, time in times.items() if not is_same[role]}:
            path = footage_of(clip.entry)
            seconds = sound_duration(path) if is_sound(path) else probe_picture(path).duration
            if not first < (seconds if last is None else last) <= seconds + 0.05:
                raise Refused(f"Not saved: the start must be before the end, and the file lasts {seconds:.3f} s.")
        self.do("the trim" if times else "the edit", [self.changed(clip, captions, times)])

    def replace(self, old: str, new: str) -> int:
        """Replace a text in all captions, and count the clips that had it."""
        edits = (
            (clip, [replaced(caption, old, new) for caption in clip.captions]) for clip in self.dataset.clips if old
        )
        changes = [self.changed(clip, captions, {}) for clip, captions in edits if captions != clip.captions]
        self.do(f"replacing “{old}”", changes)
        return len(changes)

    def leave_out(self, clip: Clip) -> None:
        self.do(f"leaving out {clip.entry.file}", [Change(clip.index, clip.cells, None)])

    def left_out(self) -> list[Change]:
        """List the rows that the page has left out, and then the folder's files that the manifest does not have."""
        changes, clips = [Change(*own) for own in self.history["left_out"]], self.dataset.clips
        present = {digest(filled(clip.cells)) for clip in clips if changes}
        changes = [change for change in changes if digest(filled(change.before or {})) not in present]
        named = {value for change in changes for value in (change.before or {}).values() if isinstance(value, str)}
        column = self.column(clips[0], "video") if clips else "video"
        return changes + [
            Change(len(clips), {column: file}, None) for file in self.dataset.unlisted() if file not in named
        ]

    def bring_back(self, key: str) -> None:
        self.do("bringing back a clip", [own.reversed() for own in self.left_out() if digest(own.before) == key][:1])

    def do(self, title: str, changes: Sequence[Change]) -> None:
        """Record changes and make them. If that fails halfway, the record can still undo what was done."""
        if not (changes := [own for own in changes if own.before != own.after or own.old_text != own.new_text]):
            return
        table, earlier = self.dataset.table, self.history
        makes_manifest = table.is_new and any(change.before != change.after for change in changes)
        action = {"title": title, "changes": changes, "rows_without_manifest": makes_manifest and digest(table.rows)}
        self.save([*earlier["actions"], action][-MOST_UNDONE:], changes)
        try:
            self.apply(changes)
        except (Refused, OSError) as error:
            if isinstance(error, Refused) or len(changes) == 1:
                with suppress(OSError):
                    write_json(self.path, earlier)
            raise

    def undo(self) -> str:
        if not self.history["actions"]:
            raise Refused("There is nothing to undo.")
        *earlier, action = self.history["actions"]
        changes = [Change(*change).reversed() for change in action["changes"]]
        try:
            rows = self.apply(changes)
        except Refused as error:
            self.save(earlier, [])  # or it would block all earlier ones
            raise Refused(f"Cannot undo {action['title']}: {error}", 409) from None
        if action["rows_without_manifest"] == digest(rows):
            self.dataset.table.path.unlink(missing_ok=True)
        self.save(earlier, changes)
        return str(action["title"])

    def save(self, actions: Sequence[object], changes: Sequence[Change]) -> None:
        """Store what can be undone, and which clips are left out after `changes`."""
        back = [change.after for change in changes if change.before is None]
        left_out = [own for own in self.history["left_out"] if Change(*own).before not in back]
        self.history = {"actions": actions, "left_out": left_out + [own for own in changes if own.after is None]}
        write_json(self.path, self.history)

    def apply(self, changes: Sequence[Change]) -> list[Row]:
        """Make the changes that are not made yet, if all of them still fit the files. Return the rows."""
        table, rows, texts = self.dataset.table, list(self.dataset.table.rows), {}
        for change in changes:
            if change.before != change.after:
                change_row(rows, change)
            if change.file and (text := self.text_of(change.file)) != change.new_text:
                if text != change.old_text:
                    raise Refused(f"{change.file} has been changed elsewhere.", 409)
                texts[change.file] = change
        if rows != table.rows:
            self.folder.inside(table.path)
            table.write(rows)
        for file, change in texts.items():
            if self.text_of(file) != change.old_text:  # thousands of files take a while
                raise DataError(f"{file} has just been changed elsewhere. The files before it are done; try again.")
            if change.new_text is None:
                self.folder.inside(file).unlink()
            else:
                write_text(self.folder.inside(file), change.new_text)
        return rows

    def text_of(self, file: str) -> str | None:
        return caption_text(path) if (path := self.folder.inside(file)).exists() else None


def change_row(rows: list[Row], change: Change) -> None:
    def index_of(wanted: Row) -> int | None:
        """Find a row, which is usually still at its place."""
        places = itertools.chain([change.row] * (change.row < len(rows)), range(len(rows)))
        return next((index for index in places if filled(rows[index]) == filled(wanted)), None)

    after = [] if change.after is None else [change.after]
    if change.before is None:
        rows[change.row : change.row] = after
    elif (index := index_of(change.before)) is not None:
        rows[index : index + 1] = after
    elif after and index_of(after[0]) is None:
        raise Refused("Its row has been changed elsewhere.", 409)
