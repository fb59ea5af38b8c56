"""Account for every file in a dataset's folder: name those that are not used, by reason."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from h3core.data.sources.folder import CAPTION_SUFFIXES, MEDIA_SUFFIXES, fold, is_hidden
from h3core.data.sources.manifest import MANIFEST_SUFFIXES
from h3core.files import PREPARED, PREPARED_PAGE

Unused = dict[str, list[str]]  # the files' names, by reason

HIDDEN = "hidden and system files; nothing to do"
RUN_MARKER = ".h3core"
KINDS = {
    "captions that belong to no clip, or that another caption replaces; name each like its clip": CAPTION_SUFFIXES,
    "clips, stills and sounds that the manifest does not list; add rows to train on them": MEDIA_SUFFIXES,
    "tables that are not read; if one is the manifest, give it as dataset_name": (*MANIFEST_SUFFIXES, ".parquet"),
    "other tools' caches and weights; nothing to do": (".npz", ".npy", ".pt", ".pkl", ".safetensors", ".arrow", ".db"),
    "subtitles, which are not read; put the words in the caption, or run `h3core prepare`": (".srt", ".vtt"),
    "archives; unpack them to train on their contents": (".zip", ".tar", ".gz", ".7z", ".rar"),
}
OTHER = "file types that h3core does not read; convert any footage among them to MP4, PNG or WAV"


def unused_files(root: Path, files: Sequence[Path], used: Iterable[Path], reasons: Mapping[Path, str]) -> Unused:
    """Group by reason the `files` that are not `used` and that h3core did not write."""
    present = {os.path.abspath(file): file for file in files}
    wanted = set(map(os.path.abspath, used))
    respelt = {fold(name) for name in wanted - present.keys()}  # the file system took it under another spelling
    runs = tuple(name.removesuffix(RUN_MARKER) for name, file in present.items() if file.name == RUN_MARKER)
    if root / PREPARED in files:
        wanted.add(os.path.abspath(root / PREPARED_PAGE))
    unused: Unused = defaultdict(list)
    for name, file in present.items():
        if name in wanted or fold(name) in respelt or name.startswith(runs) or file.name.startswith(RUN_MARKER):
            continue
        unused[reasons.get(file) or reason_by_kind(file)].append(file.relative_to(root).as_posix())
    return dict(unused)


def reason_by_kind(file: Path) -> str:
    if is_hidden(file.name):
        return HIDDEN
    return next((reason for reason, suffixes in KINDS.items() if file.suffix.lower() in suffixes), OTHER)


def describe_unused(where: str, unused: Unused, most_names: int | None) -> str:
    lines = [f"Not used in {where}:"]
    for reason, names in unused.items():
        lines.append(f"  {some_of(names, most_names)}: {reason}")
    return "\n".join(lines)


def some_of(names: Sequence[str], most: int | None = 5) -> str:
    rest = len(names) - len(names[:most])
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest else "")
