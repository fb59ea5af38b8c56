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
from urllib.parse import quote, unquote

import huggingface_hub

from h3core.errors import CheckpointError, ConfigError
from h3core.weights.commits import HubPath, at_commit

logger = logging.getLogger(__name__)

SAFE_FILES = ("*.safetensors", "*.json", "*.txt", "*.jinja")  # nothing that would be unpickled or run


def looks_like_hub_id(name: str) -> bool:
    """Whether `name` is `owner/name` and `owner` is no local folder: `data/clps` beside `data/` is a typo."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name)
    return match is not None and not Path(match[1]).exists()


class OutOfReach(ConfigError):
    """A file is not here, and the hub cannot supply it. Commands that need no weights go on without it."""


def hub_location(name: str) -> HubPath | None:
    """The place that `owner/repo/path`, or a file's address on the hub, stands for."""
    address = re.fullmatch(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve|tree)/([^/]+)/([^?]+)(\?.*)?", name)
    if address:
        return HubPath(address[1], unquote(address[2]), unquote(address[3]))
    owner, _, rest = name.partition("/")
    repo, _, path = rest.partition("/")
    if not looks_like_hub_id(f"{owner}/{repo}") or repo.endswith(".safetensors"):
        return None
    return HubPath(f"{owner}/{repo}", None, path)


def hub_address(location: HubPath) -> str:
    """The inverse of `hub_location`."""
    if location.revision is None:
        return f"{location.repo}/{location.path}"
    return f"https://huggingface.co/{location.repo}/tree/{quote(location.revision, safe='')}/{quote(location.path)}"


def fetch(location: HubPath, patterns: Sequence[str], what: str) -> Path:
    """Download the files that match, at the commit chosen for `location`. Return the repository's folder."""
    repo, revision, _ = at_commit(location)
    options: dict[str, Any] = {"allow_patterns": list(patterns), "revision": revision}
    with suppress(Exception):  # offline, the files that are here may do
        files = huggingface_hub.snapshot_download(repo, dry_run=True, **options)
        if size := sum(file.file_size for file in files if file.will_download):
            logger.info("Downloading %s from %s: %.2f GiB.", what, repo, size / 2**30)
    try:
        return Path(huggingface_hub.snapshot_download(repo, **options))
    except Exception as error:  # the hub's client raises many kinds, and each means the same here
        raise CheckpointError(f"Cannot download {what} of {repo} from the hub: {advice(error)}") from None


def advice(error: BaseException) -> str:
    """What the hub or its client said, and what to do about it."""
    if isinstance(error.__cause__, huggingface_hub.errors.GatedRepoError):
        return advice(error.__cause__)
    lines = str(error).strip().splitlines() or [type(error).__name__]
    # The first line has only the status. The hub's own explanation comes later.
    said = getattr(error, "server_message", None)
    reason = f"{lines[0]} {said}" if said and said not in lines[0] else lines[0]
    if isinstance(error, huggingface_hub.errors.GatedRepoError):
        return f"{reason} The repository is gated: ask for access on its page, and then run `hf auth login`."
    return f"{reason} Check the name, your connection and `hf auth login`."


def locate(name: str) -> Path:
    """Find a file or folder of weights, and download it if it is on the hub."""
    if os.path.exists(name):
        return Path(name)
    if location := hub_location(name):
        path = location.path
        if path.endswith(".safetensors"):
            patterns = [glob.escape(path)]
        else:
            patterns = [glob.escape(f"{path}/".lstrip("/")) + pattern for pattern in ("*.safetensors", "*.json")]
        try:
            found = fetch(location, patterns, path or "the files") / path
        except CheckpointError as error:
            raise OutOfReach("", f"{name} is not a local file. {error}") from None
        if found.exists():
            return found
    raise does_not_exist(name)


def does_not_exist(name: str) -> OutOfReach:
    return OutOfReach("", f"{name} does not exist. Give a .safetensors file, a folder, or owner/repo/path on the hub.")
