"""Fetch files from the Hugging Face Hub, saying first how much that is."""

from __future__ import annotations

import glob
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import huggingface_hub

from h3core.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

SAFE_FILES = ("*.safetensors", "*.json", "*.txt", "*.jinja")  # nothing that would be unpickled or run


def looks_like_hub_id(name: str) -> bool:
    """`owner/name`, where `owner` is no folder here: `data/clps` beside `data/` is a mistyped path."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name)
    return match is not None and not Path(match[1]).exists()


def hub_location(name: str) -> tuple[str, str | None, str] | None:
    """The repository, revision and path in `owner/repo/path`, or in a file's address on the hub."""
    if match := re.fullmatch(
        r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve|tree)/([^/]+)/([^?]+)(\?.*)?", name
    ):
        return match[1], match[2], unquote(match[3])
    *repo, path = [*name.split("/", 2), ""][:3]
    is_hub = looks_like_hub_id("/".join(repo)) and not repo[1].endswith(".safetensors")
    return ("/".join(repo), None, path) if is_hub else None


def fetch(repo: str, patterns: Sequence[str], what: str, revision: str | None = None) -> Path:
    """The repository's local folder, with the files that match."""
    options: dict[str, Any] = {"allow_patterns": list(patterns), "revision": revision}
    with suppress(Exception):  # offline, the files that are here may do
        files = huggingface_hub.snapshot_download(repo, dry_run=True, **options)
        if size := sum(file.file_size for file in files if file.will_download):
            logger.info("Downloading %s from %s: %.2f GB.", what, repo, size / 1e9)
    try:
        return Path(huggingface_hub.snapshot_download(repo, **options))
    except Exception as error:  # the hub's client raises many kinds, and each means the same here
        raise CheckpointError(f"The hub did not serve {what} of {repo}: {advice(error)}") from None


def advice(error: Exception) -> str:
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return f"{reason} Check the name, your connection and `hf auth login`."


def locate(name: str) -> Path:
    """A file or folder of weights, here or on the hub."""
    if os.path.exists(name):
        return Path(name)
    if location := hub_location(name):
        repo, revision, path = location
        inside = [glob.escape(f"{path}/".lstrip("/")) + pattern for pattern in SAFE_FILES[:2]]
        try:
            found = (
                fetch(
                    repo,
                    [glob.escape(path)] if path.endswith(".safetensors") else inside,
                    path or "the files",
                    revision,
                )
                / path
            )
        except CheckpointError as error:
            raise ConfigError("", f"{name} is no file here. {error}") from None
        if found.exists():
            return found
    raise ConfigError("", f"{name} does not exist. Give a .safetensors file, a folder, or owner/repo/path on the hub.")
