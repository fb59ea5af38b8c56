"""Recognise local weights as files that are published on the hub, so that another machine can download them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from h3core.weights.commits import HubPath, at_commit
from h3core.weights.hub import OutOfReach
from h3core.weights.remote import list_files

COMFYUI_REPO = "Comfy-Org/MiniMax-H3"


def published_as(files: Sequence[Path], repo: str, digest_of: Callable[[Path], str]) -> list[str] | None:
    """Find the path of each file in `repo`, by its SHA-256. Return None if one is not there, or without the hub."""
    try:
        listed = list_files(repo, at_commit(HubPath(repo)).revision)
    except OutOfReach:
        return None
    paths = []
    for file in files:
        alike = {own.digest: path for path, own in listed.items() if own.size == file.stat().st_size}
        if not alike or (sha256 := digest_of(file)) not in alike:  # hashing takes minutes, so the size comes first
            return None
        paths.append(alike[sha256])
    return paths or None
