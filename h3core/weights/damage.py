"""Find signs that a file of weights is not whole. What a download has not yet fetched is often zeros."""

from __future__ import annotations

from pathlib import Path

import torch

from h3core.weights.shards import Shards

LARGE = 4096  # elements. A smaller matrix may be zero on purpose
STRETCH = 2**16  # bytes that are read at first; in an undamaged file, that is all
LONGEST_STRETCH = 2**24
MOST_NAMED = 3
# What download programs keep beside a file until it is finished: aria2, Firefox and Chrome.
UNFINISHED = (".aria2", ".part", ".crdownload")


def zero_matrices(shards: Shards) -> list[str]:
    """The names of the large weight matrices that are all zeros, or whose quantisation scales are."""
    large = [name for name, like in shards.meta_tensors.items() if like.ndim >= 2 and like.numel() >= LARGE]
    return [
        name
        for name in large
        if name.endswith(".weight") and any(key in shards and is_zero(shards[key]) for key in (f"{name}_scale", name))
    ]


def is_zero(tensor: torch.Tensor) -> bool:
    data = tensor.reshape(-1).view(torch.uint8).numpy()
    later = (data[start : start + LONGEST_STRETCH] for start in range(STRETCH, len(data), LONGEST_STRETCH))
    return not data[:STRETCH].any() and not any(stretch.max() for stretch in later)


def describe_zeros(shards: Shards) -> str | None:
    """A sentence that names the matrices that are all zeros, if there are any."""
    names = zero_matrices(shards)
    if not names:
        return None
    named = ", ".join(names[:MOST_NAMED]) + (f" and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else "")
    files = {shards.files[name] for name in names}
    place = files.pop() if len(files) == 1 else shards.folder
    return f"{place} has weight matrices that are all zeros, as in an unfinished download: {named}."


def describe_unfinished(path: Path) -> str | None:
    """Return a sentence that says so if a download program has not finished this file, and otherwise None."""
    for marker in (path.with_name(path.name + ending) for ending in UNFINISHED):
        if marker.exists():
            return f"{path} is an unfinished download: {marker.name} is beside it."
    return None
