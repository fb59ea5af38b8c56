"""A setting that all of our compiled functions share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")

MOST_GRAPHS = 64  # torch's 8 are too few for blocks with and without adapters, routes and gradients


def with_many_graphs(compiled: Callable[..., T]) -> Callable[..., T]:
    """Keep a compiled function from falling back to eager execution after its first few variants."""

    def call(*arguments: Any) -> T:
        with torch.compiler.config.patch(recompile_limit=MOST_GRAPHS):  # type: ignore[attr-defined]
            return compiled(*arguments)

    return call
