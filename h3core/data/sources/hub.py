"""Datasets that `datasets.load_dataset` reads. Media that a table embeds is written out as files."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from datasets.download.streaming_download_manager import xopen

from h3core.data.config import DataConfig
from h3core.data.sources.entries import EMBEDDED_SUFFIX, Entry, RowReader
from h3core.data.sources.folder import Finder
from h3core.data.sources.manifest import MAX_MANIFEST_ROWS, locate
from h3core.errors import DataError
from h3core.files import atomic


def load(name: str, config: DataConfig) -> datasets.Dataset:
    """Load a dataset with `datasets`, which from version 4 on runs no loading scripts."""
    try:
        if Path(name, "state.json").is_file() or Path(name, "dataset_dict.json").is_file():
            saved = datasets.load_from_disk(name)
            dataset = saved[config.dataset_split] if isinstance(saved, datasets.DatasetDict) else saved
        elif Path(name).is_file():
            dataset = datasets.Dataset.from_parquet(name)
        else:
            dataset = datasets.load_dataset(name, config.dataset_config_name, split=config.dataset_split)
    except Exception as error:  # each builder raises its own kinds
        fix = "Check dataset_name, dataset_config_name and dataset_split."
        raise DataError(f"{name} cannot be loaded as a dataset ({type(error).__name__}: {error}). {fix}") from error
    if len(dataset) > MAX_MANIFEST_ROWS:
        raise DataError(f"{name} has over {MAX_MANIFEST_ROWS:,} rows. Set dataset_split to a part, like train[:10000].")
    return dataset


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
            with atomic(path) as partial:
                partial.write_bytes(data)
        return Path(source.split("::")[0]).name or path.name, path

    usual = RowReader(name, [*dataset.column_names, "video"], config, place).columns
    if config.video_column is None and not set(usual["video"]) & set(dataset.column_names):
        # WebDataset names its columns by extension.
        config = with_columns(config, dataset)
    reader = RowReader(name, dataset.column_names, config, place)
    rows = (row for batch in dataset.with_format("arrow").iter(batch_size=8) for row in batch.to_pylist())
    return [reader.entry(row, f"row {index + 1}") for index, row in enumerate(rows)]


def with_columns(config: DataConfig, dataset: datasets.Dataset) -> DataConfig:
    pictures = [name for name, kind in dataset.features.items() if isinstance(kind, datasets.Video | datasets.Image)]
    caption = config.caption_column or ("txt" if "txt" in dataset.column_names else None)
    return replace(config, video_column=next(iter(pictures), None), caption_column=caption)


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
