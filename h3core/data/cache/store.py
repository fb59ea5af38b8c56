"""The latent cache: one Parquet file for each video, sound and caption, named by what it was made from."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from filelock import FileLock
from platformdirs import user_cache_dir

from h3core.data.cache.bundled import BUNDLE_CACHE, Bundle, read_bundle
from h3core.data.cache.columns import from_cells, tensor_fields, to_cells
from h3core.errors import DataError
from h3core.files import atomic, digest, file_digest, file_stamp, read_json
from h3core.reporting.console import progress

CACHE_VERSION = 1
READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


class Cache:
    """An entry is addressed as `<kind>/<key>`. It is written whole or not at all, and never changes."""

    def __init__(self, folder: str | None) -> None:
        self.root = Path(folder or os.environ.get("H3CORE_CACHE") or user_cache_dir("h3core")) / f"v{CACHE_VERSION}"

    @cached_property
    def bundle(self) -> Bundle | None:
        """The record of the bundle that this cache is part of. Such a cache goes before any footage or encoder."""
        return read_bundle(self.bundle_folder) if self.root.parent.name == BUNDLE_CACHE else None

    @property
    def bundle_folder(self) -> Path:
        return self.root.parent.parent

    def path(self, entry: str, suffix: str = ".parquet") -> Path:
        kind, key = entry.split("/")
        return self.root / kind / key[:2] / (key + suffix)

    def __contains__(self, entry: str) -> bool:
        return self.path(entry).exists()

    def write(self, entry: str, **tensors: torch.Tensor) -> None:
        row = {column: cell for name, tensor in tensors.items() for column, cell in to_cells(name, tensor).items()}
        schema = pa.schema([field for name in tensors for field in tensor_fields(name)])
        table = pa.Table.from_pylist([row], schema.with_metadata({"h3core.cache_version": str(CACHE_VERSION)}))
        with atomic(self.path(entry)) as partial, partial.open("wb") as file:
            pq.write_table(
                table, file, compression="none", use_dictionary=False, write_statistics=False, write_page_checksum=True
            )

    def read(self, entry: str) -> dict[str, torch.Tensor]:
        path = self.path(entry)
        try:
            file = pq.ParquetFile(pa.BufferReader(path.read_bytes()), page_checksum_verification=True)
            (row,) = file.read(use_threads=False).to_pylist()
            return {name[:-6]: from_cells(name[:-6], row) for name in row if name.endswith("_bytes")}
        except (OSError, ValueError) as error:
            raise DataError(f"The cache entry {path} cannot be read ({error}). Delete it and run again.") from None

    def require_writable(self, missing: int, mend: str = "") -> None:
        try:
            (self.root / "locks").mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root / "locks").close()
        except OSError as error:
            problem = f"The cache {self.root} is missing {missing} entries, and cannot be written ({error.strerror})."
            mend = mend or "Run `h3core preprocess` where the cache is writable, or set cache_dir to another folder."
            raise DataError(f"{problem} {mend}") from None

    def lock(self, entry: str) -> FileLock:
        """Return a lock by this name, as for encoding an entry. The system frees it if its process dies."""
        path = self.root / "locks" / entry.replace("/", "-")
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path)

    def record_path(self, kind: str, key: Any) -> Path:
        return self.path(f"{kind}/{digest(key)}", ".json")

    def recall(self, kind: str, key: Any) -> Any:
        return read_json(self.record_path(kind, key))

    def remember(self, kind: str, key: Any, value: Any) -> None:
        self.keep_record(self.record_path(kind, key), (json.dumps(value, indent=1) + "\n").encode())

    def keep_record(self, path: Path, content: bytes) -> None:
        """Write a file that the run does not depend on. In a read-only cache, skip it."""
        if path.exists() and path.read_bytes() == content:
            return
        try:
            with atomic(path) as partial:
                partial.write_bytes(content)
        except OSError as error:
            if error.errno not in READ_ONLY:
                raise

    def memoised(self, kind: str, key: Any, compute: Callable[[], Any]) -> Any:
        if (value := self.recall(kind, key)) is None:
            self.remember(kind, key, value := compute())
        return value

    def content_digest(self, path: Path) -> str:
        """A file's SHA-256, computed once for as long as the file stays as it is."""
        compute = weights_digest if path.suffix == ".safetensors" else file_digest
        return str(self.memoised("digests", file_stamp(path), lambda: compute(path)))


def weights_digest(path: Path) -> str:
    """Hash a file like `file_digest`, with a progress bar, since tens of gigabytes take minutes."""
    sha256 = hashlib.sha256()
    bar = progress(f"Hashing {path.name}", path.stat().st_size, transient=True, in_bytes=True)
    with bar, path.open("rb") as file:
        while chunk := file.read(2**20):
            sha256.update(chunk)
            bar.update(len(chunk))
    return sha256.hexdigest()
