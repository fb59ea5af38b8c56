"""Write items as MP4 files that contain exactly what the encoders will get."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from h3core.data.items import Item, decode
from h3core.errors import DataError
from h3core.files import make_output_folder
from h3core.geometry import Geometry
from h3core.media.container import open_media
from h3core.media.write import SIGNATURE, write_mp4
from h3core.reporting.console import progress


def write_previews(items: Sequence[Item], geometry: Geometry, folder: Path) -> list[Path]:
    """Write each item as MP4. `sub/a.mov` becomes `sub/a.mp4`, and its further items `a-2.mp4` and so on.

    The picture of its guide becomes `a-guide.mp4`.
    """
    items = list(items)
    for file, guide in [(item.file, guide) for item in items for guide in item.guides]:
        if guide.video:
            sound = guide.audio.audio_id if guide.audio else None
            items.append(replace(guide.video, file=f"{file.rpartition('.')[0]}-guide.mp4", audio_id=sound))
    footage = {(item.file, item.video_id, item.audio_id): item for item in items if item.row is None}.values()
    sources = {Path(item.path).resolve() for item in footage}
    targets: dict[str, tuple[Path, Item]] = {}
    for item in footage:
        name = PurePosixPath(item.file)
        inside = not name.is_absolute() and ".." not in name.parts and ":" not in item.file
        parent = folder / name.parent if inside else folder
        names = (parent / f"{name.stem}{f'-{n}' if n > 1 else ''}.mp4" for n in itertools.count(1))
        target = next(path for path in names if str(path).casefold() not in targets)
        if target.resolve() in sources or (target.exists() and not is_ours(target)):
            raise DataError(f"The preview would overwrite {target}. Choose another folder.")
        targets[str(target).casefold()] = (target, item)
    make_output_folder(folder)
    with progress("Writing previews", len(targets)) as bar:
        for target, item in targets.values():
            write_mp4(target, decode(item, geometry), lossless=True)
            bar.update()
    return [target for target, _ in targets.values()]


def is_ours(path: Path) -> bool:
    try:
        with open_media(path) as container:
            return container.metadata.get("comment") == SIGNATURE
    except DataError:
        return False
