"""Store footage that the user uploads. Nothing is ever replaced."""

from __future__ import annotations

import filecmp
import re
import shutil
import threading
from pathlib import Path
from typing import IO

from h3core.data.sources.folder import CAPTION_SUFFIXES, MEDIA_SUFFIXES, is_hidden
from h3core.files import finish, partial_path, remove
from h3core.ui.folder import Folder, Refused

MOST_GIB = 20  # for each file
SUFFIXES = sorted({*MEDIA_SUFFIXES, *CAPTION_SUFFIXES, ".srt", ".vtt"})
NOT_A_NAME = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)|[ .]$|^ ', re.IGNORECASE)
NAMING = threading.Lock()


def checked_name(name: str, what: str) -> str:
    """Refuse a name that is not one of a plain file or folder on every system."""
    if not name or is_hidden(name) or NOT_A_NAME.search(name) or len(name.encode(errors="replace")) > 200:
        rule = 'It must not be empty, start with a dot, or have any of < > : " / \\ | ? *'
        raise Refused(f"{name!r} cannot be the name of {what}. {rule}")
    return name


def store(folder: Folder, name: str, stream: IO[bytes], size: int | None) -> None:
    *parents, file = name.split("/")
    parts = [*(checked_name(part, "a folder") for part in parents), checked_name(file, "a file")]
    if Path(file).suffix.lower() not in SUFFIXES:
        raise Refused(f"{file} is no footage, caption or subtitle file.")
    if size is None or size > MOST_GIB * 2**30:
        raise Refused(f"{file} is over the limit of {MOST_GIB} GiB. Copy it into {folder.root} in another way.", 413)
    if size > shutil.disk_usage(folder.root).free:
        raise Refused(f"The disk has no room for {file}. Free some space, and upload it again.", 507)
    partial = partial_path(target := folder.inside(Path(*parts)))
    try:
        with partial.open("wb") as output:
            shutil.copyfileobj(stream, output, 2**20)
        if partial.stat().st_size != size:
            raise Refused(f"The upload of {file} was cut short. Upload it again.")
        with NAMING:
            if not target.exists():
                finish(partial, target)
            elif not filecmp.cmp(partial, target, shallow=False):
                raise Refused(f"Another file is already named {name}, and stays. Rename yours.", 409)
    finally:
        remove(partial)
