"""FastVideo's `t2va` Parquet: read as a dataset of ready latents, and written on request."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import MINIMAX_H3_TEXT_TAG

from h3core.data.cache.columns import from_cells, tensor_fields, to_cells
from h3core.data.cache.keys import Keys
from h3core.data.cache.store import Cache
from h3core.data.items import Item
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import walk
from h3core.errors import DataError
from h3core.files import atomic, digest
from h3core.geometry import FPS, Geometry
from h3core.media.clip import Cut
from h3core.media.container import IMAGE_SUFFIXES, VIDEO_SUFFIXES

TENSORS = ("vae_latent", "audio_latent", "text_embedding")
SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        *(field for name in TENSORS for field in tensor_fields(name)),
        *((name, pa.string()) for name in ("file_name", "caption", "media_type")),
        *((name, pa.int64()) for name in ("width", "height", "num_frames")),
        *((name, pa.float64()) for name in ("duration_sec", "fps")),
        ("audio_sample_rate", pa.int64()),
    ]
)
# The columns cannot say that a row's audio is encoded silence, so our files list those rows in their metadata.
SILENT_ROWS = b"h3core.silent_rows"
ROWS_PER_FILE = 16


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with path.open("rb") as file:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except (OSError, ValueError) as error:
        raise DataError(f"{path} cannot be read ({error}). Write it again.") from None


def holds_latents(path: Path) -> bool:
    with open_parquet(path) as file:
        return "vae_latent_bytes" in file.schema_arrow.names


def list_rows(path: Path, geometry: Geometry, cache: Cache) -> Iterator[Item | Entry]:
    """Yield an item for each row, or an entry that says what is wrong with it. No tensor is read."""
    with open_parquet(path) as file:
        needed = [column for name in TENSORS for column, _ in tensor_fields(name)]
        if missing := [column for column in needed if column not in file.schema_arrow.names]:
            raise DataError(f"{path} lacks the column {missing[0]}. It must be FastVideo's t2va Parquet.")
        light = [name for name in file.schema_arrow.names if name in SCHEMA.names and not name.endswith("_bytes")]
        rows = file.read(light).to_pylist()
        silent = json.loads((file.schema_arrow.metadata or {}).get(SILENT_ROWS, b"[]"))
    content = cache.content_digest(path)
    for index, row in enumerate(rows):
        name = row.get("file_name") or row.get("id") or f"{path.name}, row {index + 1}"
        try:
            cut = cut_of(row, geometry)
        except DataError as error:
            yield Entry(name, problem=f"row {index + 1} of {path.name}: {error}")
            continue
        key = digest(content, index)
        audio_id = key if row["audio_latent_shape"] and index not in silent else None
        yield Item(name, str(path), cut, key, audio_id, row=index, text_id=key, captions=(row.get("caption") or "",))


def cut_of(row: dict[str, Any], geometry: Geometry) -> Cut:
    video, audio, text = (row[f"{name}_shape"] or [] for name in TENSORS)
    fix = "preprocess it again with this model"
    if len(video) != 4 or video[0] != geometry.video_channels or min(video) < 1:
        raise DataError(f"its vae_latent is {video}, not [{geometry.video_channels}, T, H, W]; {fix}")
    cut = Cut(0.0, geometry.frames_of(video[1]), video[2] * geometry.spatial_ratio, video[3] * geometry.spatial_ratio)
    has_even_sides = cut.height % geometry.multiple == 0 and cut.width % geometry.multiple == 0
    if geometry.latent_frames(cut.num_frames) != video[1] or not has_even_sides:
        raise DataError(f"its vae_latent {video} needs 5n + 2 frames and even sides; {fix}")
    # One latent too many is the audio VAE rounding up; it is cut off on import.
    latents = geometry.audio_latents(cut.num_frames)
    if audio and audio not in ([2, geometry.audio_channels, latents + extra] for extra in (0, 1)):
        raise DataError(f"its audio_latent is {audio}, not {[2, geometry.audio_channels, latents]}; {fix}")
    if len(text) != 2 or text[0] < 1 or text[1] != geometry.text_dim:
        raise DataError(f"its text_embedding is {text}, not [L, {geometry.text_dim}]; {fix}")
    return cut


def entries_of(item: Item, keys: Keys) -> list[str]:
    """The cache entries that a row fills."""
    return [keys.video(item), f"text/{item.video_id}", *([keys.audio(item)] if item.has_audio else [])]


def import_rows(path: Path, items: Sequence[Item], keys: Keys) -> None:
    """Copy rows into the cache, so that training reads one sample at a time whatever the file's row groups."""
    wanted = {item.row: item for item in items}
    with open_parquet(path) as file:
        for index, batch in enumerate(file.iter_batches(batch_size=1, use_threads=False)):
            if (item := wanted.get(index)) is None:
                continue
            (row,) = batch.to_pylist()
            keys.cache.write(keys.video(item), latents=from_cells("vae_latent", row))
            if item.has_audio:
                length = keys.model.geometry.audio_latents(item.cut.num_frames)
                keys.cache.write(keys.audio(item), latents=from_cells("audio_latent", row)[..., :length])
            embeds = from_cells("text_embedding", row)
            tags = torch.full((len(embeds),), MINIMAX_H3_TEXT_TAG)
            keys.cache.write(f"text/{item.video_id}", embeds=embeds, tags=tags)


def check_export_folder(folder: Path) -> None:
    if folder.is_file() or any(folder.rglob("*.parquet")):
        raise DataError(f"{folder} is a file or already has Parquet files. Choose a new folder.")
    if footage := next(walk(folder, {*VIDEO_SUFFIXES, *IMAGE_SUFFIXES}), None):
        raise DataError(f"{folder} has footage ({footage.name}), which the latents would hide. Choose a new folder.")


def export(folder: Path, items: Sequence[Item], keys: Keys) -> None:
    """Write the items as FastVideo's Parquet, with one row for each item and caption."""
    check_export_folder(folder)
    if other := next(
        (item for item in items if item.conditions or item.guides or item.mask or not item.has_video), None
    ):
        raise DataError(f"{other.file} has conditions, a mask or no picture, which FastVideo's t2va rows cannot store.")
    samples = [(item, *pair) for item in items for pair in zip(item.captions, keys.texts(item), strict=True)]
    for number, start in enumerate(range(0, len(samples), ROWS_PER_FILE)):
        part = samples[start : start + ROWS_PER_FILE]
        silent = [index for index, (item, _, _) in enumerate(part) if not item.has_audio]
        schema = SCHEMA.with_metadata({SILENT_ROWS: json.dumps(silent)})
        target = folder / f"data_{number:05d}.parquet"
        with atomic(target) as partial, partial.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
            for index, sample in enumerate(part, start):
                writer.write_table(pa.Table.from_pylist([export_row(index, *sample, keys)], schema))


def export_row(index: int, item: Item, caption: str, text_entry: str, keys: Keys) -> dict[str, Any]:
    return {
        "id": f"{index:06d}_{Path(item.file).stem}",
        **to_cells("vae_latent", keys.cache.read(keys.video(item))["latents"].float()),
        **to_cells("audio_latent", keys.cache.read(keys.audio(item))["latents"].float()),
        **to_cells("text_embedding", keys.cache.read(text_entry)["embeds"].float()),
        "file_name": item.file,
        "caption": caption,
        "media_type": "video_with_audio",
        "width": item.cut.width,
        "height": item.cut.height,
        "num_frames": item.cut.num_frames,
        "duration_sec": item.cut.num_frames / FPS,
        "fps": float(FPS),
        "audio_sample_rate": keys.model.geometry.sample_rate,
    }
