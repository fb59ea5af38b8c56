"""Tell what kind of dataset a name stands for, and list its contents in a fixed order."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.items import Item
from h3core.data.sources import fastvideo
from h3core.data.sources.entries import COLUMNS, Entry, plain_name
from h3core.data.sources.folder import walk
from h3core.data.sources.manifest import MANIFEST_SUFFIXES, read_manifest
from h3core.errors import DataError
from h3core.files import atomic, digest
from h3core.geometry import Geometry
from h3core.media.container import AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_image, is_sound
from h3core.weights.hub import looks_like_hub_id

logger = logging.getLogger(__name__)

FOLDER_MANIFESTS = ("videos2caption.json", "metadata.csv", "metadata.jsonl", "metadata.json")
MEDIA_SUFFIXES = {*VIDEO_SUFFIXES, *IMAGE_SUFFIXES, *AUDIO_SUFFIXES}
ARCHIVE_SUFFIXES = (".parquet", ".arrow", ".tar", ".zip")


def is_hub_dataset(name: str) -> bool:
    return looks_like_hub_id(name) and Path(name).suffix.lower() not in (
        *MANIFEST_SUFFIXES,
        *MEDIA_SUFFIXES,
        ".parquet",
    )


def list_contents(name: str, config: DataConfig, geometry: Geometry, cache: Cache) -> Sequence[Entry | Item]:
    """Entries for files, and finished items for rows of latents. Empty if nothing is there."""
    path, suffix = Path(name), Path(name).suffix.lower()
    if not path.exists():
        return from_datasets(name, config, geometry, cache) if is_hub_dataset(name) else []
    if path.is_file() and suffix in MEDIA_SUFFIXES:
        return [Entry(path.name, path)]
    if path.is_file() and suffix in MANIFEST_SUFFIXES:
        return read_manifest(path, config)
    if path.is_file() and suffix != ".parquet":
        raise DataError(f"{name} is no clip, Parquet file or manifest ({', '.join(MANIFEST_SUFFIXES)}).")

    suffixes = {*MEDIA_SUFFIXES, *MANIFEST_SUFFIXES, *ARCHIVE_SUFFIXES}
    files = [path] if path.is_file() else list(walk(path, suffixes, [cache.root, *config.companion_dirs()]))
    media, manifests, archives = (
        [file for file in files if file.suffix.lower() in kind]
        for kind in (MEDIA_SUFFIXES, MANIFEST_SUFFIXES, ARCHIVE_SUFFIXES)
    )
    latents = [file for file in archives if file.suffix.lower() == ".parquet" and fastvideo.holds_latents(file)]
    # Footage wins over latents that were exported into a subfolder of it.
    if latents and (not media or any(path in (file, file.parent) for file in latents)):
        if media:
            logger.warning("%s holds Parquet latents, so its footage and captions are not read.", name)
        return [row for file in latents for row in fastvideo.list_rows(file, geometry, cache)]
    if (manifest := manifest_in(path)) and (media or not archives):
        return read_manifest(manifest, config)
    if (archives and not media) or any(lists_media(file, config) for file in archives if file not in latents):
        return from_datasets(name, config, geometry, cache)
    if manifest := manifest_in(path / config.dataset_split):
        return read_manifest(manifest, config)
    if unread := next((file for file in manifests if may_be_manifest(file, path)), None):
        logger.warning("%s is not read. If it is the manifest, give it as dataset_name.", unread)
    clips = (file for file in media if not (is_sound(file) or is_image(file)))
    names = {name for file in clips for name in (file, file.with_suffix(""))}
    samples = (file for file in media if not (is_sound(file) and file.with_suffix("") in names))
    return [Entry(file.relative_to(path).as_posix(), file) for file in samples]


def is_still(part: Entry | Item) -> bool:
    if isinstance(part, Item):
        return part.cut.num_frames == 1
    return is_image(part.path or Path(part.file))


def manifest_in(folder: Path) -> Path | None:
    return next((folder / name for name in FOLDER_MANIFESTS if (folder / name).is_file()), None)


def may_be_manifest(file: Path, root: Path) -> bool:
    """JSON beside clips is mostly something else, and `metrics.jsonl` is ours."""
    is_table = file.parent == root and file.suffix.lower() != ".json" and file.name != "metrics.jsonl"
    return is_table or file.name in FOLDER_MANIFESTS


def lists_media(file: Path, config: DataConfig) -> bool:
    """Of a table beside footage, which may as well hold scores or notes."""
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
