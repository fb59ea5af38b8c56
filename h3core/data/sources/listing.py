"""Tell what kind of dataset a name stands for, and list its contents in a fixed order."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.items import Item
from h3core.data.sources import fastvideo
from h3core.data.sources.entries import COLUMNS, Entry, plain_name
from h3core.data.sources.folder import CAPTION_SUFFIXES, FOLDER_MANIFESTS, MEDIA_SUFFIXES, Finder, walk
from h3core.data.sources.layouts import read_layout
from h3core.data.sources.manifest import LIST_FILES, MANIFEST_SUFFIXES, prompts_for, read_manifest
from h3core.data.sources.splits import folder_names, in_split, warn_of_no_effect
from h3core.data.sources.unused import Unused, unused_files
from h3core.errors import DataError
from h3core.files import atomic, digest
from h3core.geometry import Geometry
from h3core.media.container import is_image
from h3core.media.frames import frame_files
from h3core.weights.hub import looks_like_hub_id

logger = logging.getLogger(__name__)

HIDDEN_BY_LATENTS = "footage and captions beside Parquet latents, which are read instead; put them in separate folders"
ARCHIVE_SUFFIXES = (".parquet", ".arrow", ".tar", ".zip")


@dataclass
class Contents:
    parts: Sequence[Entry | Item] = ()  # entries for files, and finished items for rows of latents
    unused: Unused = field(default_factory=dict)  # the other files in the dataset's folder
    is_plain_folder: bool = False  # no manifest says what its files are


def is_hub_dataset(name: str) -> bool:
    file_suffixes = (*MANIFEST_SUFFIXES, *MEDIA_SUFFIXES, ".parquet", ".txt")
    return looks_like_hub_id(name) and Path(name).suffix.lower() not in file_suffixes


def list_contents(name: str, config: DataConfig, geometry: Geometry, cache: Cache) -> Contents:
    """List the dataset that `name` stands for. The result is empty if nothing is there."""
    path, suffix, finder = Path(name), Path(name).suffix.lower(), Finder()
    parts: Sequence[Entry | Item]
    if path.is_dir():
        return list_folder(name, config, geometry, cache)
    if not path.exists():
        parts = from_datasets(name, config, geometry, cache) if is_hub_dataset(name) else []
    elif suffix in MEDIA_SUFFIXES:
        parts = [Entry(path.name, path)]
    elif suffix in MANIFEST_SUFFIXES or prompts_for(path, finder):
        chosen, others = in_split(name, read_manifest(path, config, finder), config)
        return Contents(
            with_side_files(chosen, finder), {outside(config): [entry.file for entry in others]} if others else {}
        )
    elif suffix == ".parquet" and fastvideo.holds_latents(path):
        parts = list(fastvideo.list_rows(path, geometry, cache))
    elif suffix == ".parquet":
        parts = from_datasets(name, config, geometry, cache)
    else:
        raise DataError(f"{name} is not a clip, a Parquet file or a manifest ({', '.join(MANIFEST_SUFFIXES)}).")
    if path.exists():
        warn_of_no_effect(name, config)
    return Contents(with_side_files(parts, finder))


def list_folder(name: str, config: DataConfig, geometry: Geometry, cache: Cache) -> Contents:
    root, finder, hidden = Path(name), Finder(), list[Path]()
    files = list(walk(root, None, [cache.root, *config.companion_dirs()], hidden))
    has_media = any(file.suffix.lower() in MEDIA_SUFFIXES for file in files)
    archives = [file for file in files if file.suffix.lower() in ARCHIVE_SUFFIXES]
    latents = [file for file in archives if file.suffix.lower() == ".parquet" and fastvideo.holds_latents(file)]

    def account(parts: Sequence[Entry | Item], read: Iterable[Path], reasons: Mapping[Path, str]) -> Contents:
        parts = with_side_files(parts, finder)
        used = [*read, *(file for part in parts if isinstance(part, Entry) for file in files_of(part, config, finder))]
        return Contents(parts, unused_files(root, files + hidden, used, reasons))

    def of_split(entries: Sequence[Entry], read: Iterable[Path], reasons: Mapping[Path, str]) -> Contents:
        chosen, others = in_split(name, entries, config)
        left_out = (file for entry in others for file in files_of(entry.with_side_files(finder), config, finder))
        return account(chosen, read, {**reasons, **dict.fromkeys(left_out, outside(config))})

    def from_manifest(manifest: Path) -> Contents:
        read = filter(None, (manifest, prompts_for(manifest, finder)))
        return of_split(read_manifest(manifest, config, finder), read, {})

    # Footage wins over latents that were exported into a subfolder of it.
    if latents and (not has_media or any(file.parent == root for file in latents)):
        rows = [row for file in latents for row in fastvideo.list_rows(file, geometry, cache)]
        footage = (file for file in files if file.suffix.lower() in (*MEDIA_SUFFIXES, *CAPTION_SUFFIXES))
        return account(rows, latents, dict.fromkeys(footage, HIDDEN_BY_LATENTS))
    if (manifest := manifest_in(root, finder)) and (has_media or not archives):
        return from_manifest(manifest)
    if archives and not has_media:  # `datasets` chooses among the files
        return Contents(with_side_files(from_datasets(name, config, geometry, cache), finder))
    if any(lists_media(file, config) for file in archives if file not in latents):
        return account(from_datasets(name, config, geometry, cache), archives, {})
    manifests = (manifest_in(root / folder, finder) for folder in folder_names(config.dataset_split))
    if found := list(filter(None, manifests)):
        entries = [entry for manifest in found for entry in read_manifest(manifest, config, finder)]
        return account(entries, [*found, *filter(None, (prompts_for(manifest, finder) for manifest in found))], {})
    layout = read_layout(root, files, config, finder)
    for note in layout.notes:
        logger.warning("%s", note)
    return replace(of_split(layout.entries, layout.read, layout.reasons), is_plain_folder=True)


def outside(config: DataConfig) -> str:
    return f"files outside the dataset_split {config.dataset_split!r}; nothing to do"


def with_side_files(parts: Sequence[Entry | Item], finder: Finder) -> list[Entry | Item]:
    return [part.with_side_files(finder) if isinstance(part, Entry) else part for part in parts]


def files_of(entry: Entry, config: DataConfig, finder: Finder) -> list[Path]:
    """List every file that is read for an entry."""
    if entry.path is None:
        return []
    frames = frame_files(entry.path) if os.path.isdir(entry.path) else []
    mask = None if entry.mask else finder.mask(entry.path, config.mask_suffix)
    return [*entry.media_files(), *frames, *filter(None, (entry.caption_file, mask))]


def is_still(part: Entry | Item) -> bool:
    if isinstance(part, Item):
        return part.cut.num_frames == 1
    return is_image(part.path or Path(part.file))


def manifest_in(folder: Path, finder: Finder) -> Path | None:
    tables = (finder.find(folder / name) for name in FOLDER_MANIFESTS)
    lists = (file for name in LIST_FILES if (file := finder.find(folder / name)) and prompts_for(file, finder))
    return next((file for file in itertools.chain(tables, lists) if file and file.is_file()), None)


def lists_media(file: Path, config: DataConfig) -> bool:
    """Whether a table beside footage lists media files. It might contain only scores or notes."""
    if file.suffix.lower() != ".parquet":
        return file.suffix.lower() == ".arrow"
    wanted = {*COLUMNS["video"], *COLUMNS["audio"], plain_name(config.video_column or "video")}
    with fastvideo.open_parquet(file) as table:
        return bool(wanted & set(map(plain_name, table.schema_arrow.names)))


def from_datasets(name: str, config: DataConfig, geometry: Geometry, cache: Cache) -> Sequence[Entry | Item]:
    from h3core.data.sources import hub  # imports `datasets`, which takes a second

    dataset = hub.load(name, config)
    if "vae_latent_bytes" not in dataset.column_names:
        return hub.entries_of(name, dataset, config, cache.root / "media")
    table = cache.root / "media" / f"{digest(dataset.cache_files, config.dataset_split)}.parquet"
    if not table.exists():
        with atomic(table) as partial:
            dataset.to_parquet(partial, batch_size=1)
    return list(fastvideo.list_rows(table, geometry, cache))
