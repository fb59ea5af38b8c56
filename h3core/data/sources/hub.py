"""Datasets that `datasets.load_dataset` reads. Media that a table embeds is written out as files."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from datasets.download.streaming_download_manager import xopen

from h3core.data.config import DataConfig
from h3core.data.sources.entries import COLUMNS, EMBEDDED_SUFFIX, Entry, RowReader, plain_name
from h3core.data.sources.folder import PICTURE_SUFFIXES, Finder
from h3core.data.sources.manifest import MAX_MANIFEST_ROWS, locate
from h3core.data.sources.shards import reading_shards
from h3core.errors import DataError, causes_of
from h3core.files import atomic
from h3core.media.container import AUDIO_SUFFIXES


def load(name: str, config: DataConfig) -> datasets.Dataset:
    """Load a dataset with `datasets`, which from version 4 on runs no loading scripts."""
    try:
        if Path(name, "state.json").is_file() or Path(name, "dataset_dict.json").is_file():
            saved = datasets.load_from_disk(name)
            dataset = saved[config.dataset_split] if isinstance(saved, datasets.DatasetDict) else saved
        elif Path(name).is_file():
            dataset = datasets.Dataset.from_parquet(name)
        else:
            with reading_shards():
                dataset = build(name, config)
    except Exception as error:  # each builder raises its own kinds
        causes = "; because of ".join(f"{type(cause).__name__}: {cause}" for cause in causes_of(error))
        fix = "Check the files, and dataset_name, dataset_config_name and dataset_split."
        raise DataError(f"{name} cannot be loaded as a dataset ({causes}). {fix}") from error
    if len(dataset) > MAX_MANIFEST_ROWS:
        raise DataError(f"{name} has over {MAX_MANIFEST_ROWS:,} rows. Set dataset_split to a part, like train[:10000].")
    return dataset


def build(name: str, config: DataConfig) -> datasets.Dataset:
    """Build a split. The sound in WebDataset shards stays bytes, since `datasets` needs torchcodec even to store it."""
    load_split = partial(datasets.load_dataset, name, config.dataset_config_name)
    try:
        return load_split(split=str(config.dataset_split))
    except datasets.exceptions.DatasetGenerationError as error:
        if not isinstance(error.__cause__, ImportError):
            raise
    features = next(iter(load_split(streaming=True).values())).features
    as_bytes = {key: datasets.Value("binary") for key, kind in features.items() if isinstance(kind, datasets.Audio)}
    return load_split(split=str(config.dataset_split), features=datasets.Features(features | as_bytes))


def entries_of(name: str, dataset: datasets.Dataset, config: DataConfig, media_folder: Path) -> list[Entry]:
    finder = Finder()

    def place(cell: Any) -> tuple[str, Path]:
        if isinstance(cell, str):
            return locate(cell, Path(name) if Path(name).is_file() else find_root(name, cell) / "table", finder)
        stored = cell if isinstance(cell, dict) else {"bytes": cell}
        source, data = stored.get("path") or "", stored.get("bytes")
        if data is None and Path(source).is_file():
            return Path(source).name, Path(source)
        if data is None and is_in_dataset(source):
            with xopen(source, "rb") as file:
                data = file.read()
        if not isinstance(data, bytes):
            raise DataError(f"{source or cell!r:.200} is missing or no media file")
        path = media_folder / (hashlib.sha256(data).hexdigest()[:32] + suffix_of(data))
        if not path.exists():
            with atomic(path) as unfinished:
                unfinished.write_bytes(data)
        return Path(source.split("::")[0]).name or path.name, path

    reader = RowReader(name, dataset.column_names, with_columns(config, dataset), place)
    rows = (row for batch in dataset.with_format("arrow").iter(batch_size=8) for row in batch.to_pylist())
    return [reader.entry(row, f"row {index + 1}") for index, row in enumerate(rows)]


def with_columns(config: DataConfig, dataset: datasets.Dataset) -> DataConfig:
    """Choose the columns that have no usual name. WebDataset names each by its files' extension."""
    present = set(map(plain_name, dataset.column_names))
    found = {
        "video": [name for name, kind in dataset.features.items() if isinstance(kind, datasets.Video | datasets.Image)]
        + [suffix[1:] for suffix in sorted(PICTURE_SUFFIXES) if suffix[1:] in present],
        "caption": ["txt"] * ("txt" in present),
        "audio": [suffix[1:] for suffix in AUDIO_SUFFIXES if suffix[1:] in present],
    }
    chosen: dict[str, Any] = {
        f"{role}_column": names[0]
        for role, names in found.items()
        if names and getattr(config, f"{role}_column") is None and not present & set(COLUMNS[role])
    }
    return replace(config, **chosen)


def is_in_dataset(source: str) -> bool:
    """Whether a file is on the hub or in a local archive. A row must not make us fetch from any other address."""
    location = source.split("::")[-1]
    return location.startswith("hf://datasets/") or (source.startswith("zip://") and Path(location).is_file())


def find_root(name: str, file: str) -> Path:
    """The folder that a row's relative path starts from. On the hub, that one file is fetched."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import hf_hub_download

    relative = Path(file.strip().replace("\\", "/"))
    try:
        fetched = Path(hf_hub_download(name, relative.as_posix(), repo_type="dataset"))
    except Exception as error:  # as in `load`
        raise DataError(f"the hub did not serve {file} ({type(error).__name__})") from None
    return fetched.parents[len(relative.parts) - 1]


def suffix_of(data: bytes) -> str:
    """Choose a suffix for embedded media. It only marks a still or not, since the readers go by content."""
    still = data.startswith((b"\x89PNG", b"\xff\xd8\xff", b"BM", b"II*\0", b"MM\0*"))
    still = still or data[8:12] in (b"WEBP", b"avif", b"heic", b"heix", b"mif1")
    return ".png" if still else EMBEDDED_SUFFIX
