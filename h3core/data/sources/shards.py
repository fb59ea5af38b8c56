"""Have `datasets` read the files inside WebDataset shards as h3core reads them in a folder."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from datasets.packaged_modules.webdataset.webdataset import WebDataset

from h3core.data.sources.manifest import json_advice
from h3core.errors import DataError
from h3core.files import text_from

QUOTED = 80  # bytes


def described(data: bytes) -> str:
    """Describe a file so that a search finds it. `datasets` does not pass on its name."""
    return f"a shard's file that starts with “{data[:QUOTED].decode(errors='replace')}”"


def read_caption(data: bytes) -> str:
    return text_from(data, described(data))


def read_json(data: bytes) -> Any:
    try:
        return json.loads(read_caption(data))
    except json.JSONDecodeError as error:
        raise DataError(f"{described(data)} is not valid JSON ({error}). {json_advice(error)}".strip()) from None


DECODERS = {
    **WebDataset.DECODERS,
    "pth": bytes,  # `datasets` would unpickle it
    **dict.fromkeys(("txt", "text", "transcript"), read_caption),
    **dict.fromkeys(("json", "jsn"), read_json),
}


@contextmanager
def reading_shards() -> Iterator[None]:
    usual, WebDataset.DECODERS = WebDataset.DECODERS, DECODERS
    try:
        yield
    finally:
        WebDataset.DECODERS = usual
