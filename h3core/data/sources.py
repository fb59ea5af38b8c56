"""Tell what kind of dataset a name stands for, and list its contents in a fixed order."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from h3core.data import fastvideo
from h3core.data.cache import Cache
from h3core.data.config import DataConfig
from h3core.data.entries import Entry
from h3core.data.folder import walk
from h3core.data.items import Item
from h3core.data.manifest import MANIFEST_SUFFIXES, read_manifest
from h3core.errors import DataError
from h3core.files import atomic, digest
from h3core.geometry import Geometry
from h3core.media.container import AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_sound
from h3core.weights.hub import looks_like_hub_id

logger = logging.getLogger(__name__)

FOLDER_MANIFESTS = ("videos2caption.json", "metadata.csv", "metadata.jsonl", "metadata.json")
MEDIA_SUFFIXES = {*VIDEO_SUFFIXES, *IMAGE_SUFFIXES, *AUDIO_SUFFIXES}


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

    files = (
        [path]
        if path.is_file()
        else list(
            walk(path, {*MEDIA_SUFFIXES, ".parquet", ".arrow", ".tar", ".zip"}, [cache.root, *config.companion_dirs()])
        )
    )
    latents = [file for file in files if file.suffix.lower() == ".parquet" and fastvideo.holds_latents(file)]
    media = [file for file in files if file.suffix.lower() in MEDIA_SUFFIXES]
    manifest = next((path / file for file in FOLDER_MANIFESTS if (path / file).is_file()), None)
    # Footage wins over latents that were exported into a subfolder of it.
    if latents and (not media or any(path in (file, file.parent) for file in latents)):
        return [row for file in latents for row in fastvideo.list_rows(file, geometry, cache)]
    if manifest and (media or not files):
        return read_manifest(manifest, config)
    if any(file.suffix.lower() in (".parquet", ".arrow") for file in set(files) - set(latents)) or (
        files and not media
    ):
        return from_datasets(name, config, geometry, cache)
    split_manifest = [path / config.dataset_split / file for file in FOLDER_MANIFESTS]
    if manifest := next((file for file in split_manifest if file.is_file()), None):
        return read_manifest(manifest, config)
    if table := next((file for suffix in ("csv", "tsv", "jsonl") for file in path.glob(f"[!.]*.{suffix}")), None):
        logger.warning("%s is not read. If it is the manifest, give it as dataset_name.", table)
    pictures = {name for file in media if not is_sound(file) for name in (file, file.with_suffix(""))}
    samples = (file for file in media if not (is_sound(file) and file.with_suffix("") in pictures))
    return [Entry(file.relative_to(path).as_posix(), file) for file in samples]


def from_datasets(name: str, config: DataConfig, geometry: Geometry, cache: Cache) -> Sequence[Entry | Item]:
    from h3core.data import hub  # imports `datasets`, which takes a second

    dataset = hub.load(name, config)
    if "vae_latent_bytes" not in dataset.column_names:
        return hub.entries_of(name, dataset, config, cache.root / "media")
    table = cache.root / "media" / f"{digest(dataset.cache_files, config.dataset_split)}.parquet"
    if not table.exists():
        with atomic(table) as partial:
            dataset.to_parquet(partial, batch_size=1)
    return list(fastvideo.list_rows(table, geometry, cache))
