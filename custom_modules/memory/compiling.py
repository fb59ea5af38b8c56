"""Run functions through `torch.compile`, and without it where it fails."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from h3core import stock

logger = logging.getLogger(__name__)

T = TypeVar("T")

SETTINGS = {
    "recompile_limit": 64,  # torch's 8 are too few for blocks with and without adapters, routes and gradients
    "dynamic_sources": r".*\.(latent_frames|rows_per_frame)$",  # or the second size of clip would compile again
}


class Compiler:
    """Compiles the functions of one feature, which the warning calls `what`. `options` go to `torch.compile`.

    Any call may need a new graph, for another dtype or size, so any call may be the first that fails. From then on
    nothing is compiled. It needs a C++ compiler on the CPU, and on a GPU Triton, which Windows seldom has.
    """

    def __init__(self, what: str, **options: Any) -> None:
        self.what, self.options = what, options
        self.has_failed = False
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def run(self, function: Callable[..., T], *arguments: Any, fallback: Callable[[], T] | None = None) -> T:
        """Call `function` compiled. If that fails, call `fallback`, which by default is the function as it is."""
        uncompiled = fallback or partial(function, *arguments)
        if self.has_failed:
            return uncompiled()
        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, **self.options)
        try:
            settings = torch.compiler.config.patch(SETTINGS)  # type: ignore[attr-defined]
            with settings, stock.compiling_backward_at_once():  # in the backward pass it is too late to fall back
                return self._compiled[function](*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler's errors share no public base
            reason = f"{type(error).__name__}: {str(error).strip():.200}".partition("\n")[0]
        result = uncompiled()  # a fault of the function itself is raised here
        self.has_failed = True
        logger.warning("torch.compile fails here (%s), so %s run uncompiled, which is slower.", reason, self.what)
        return result
