"""What all kinds of processor have in common."""

from __future__ import annotations

from typing import Any

import torch

from h3core.custom_modules.passes import CURRENT_VISIT, ForwardPass, Visit
from h3core.errors import ProcessorError


class Processor(torch.nn.Module):
    """The base of attention, MLP and routing processors.

    Each block gets its own instance. The keyword arguments of `__init__` are the processor's config keys.
    """

    #: Claims the plain processor's outputs and gradients. The claim is tested before a run loads any weights.
    exact: bool = False
    #: False for a kernel that runs only on the accelerator; it is then tested there, to that precision.
    supports_float64: bool = True
    #: Allows sequence parallelism: `attend` treats all heads alike, the MLP all rows, or routing reads no values.
    #: A subclass must say it again.
    splits: bool = False
    #: True if it needs whole video frames. It is then refused in blocks that rows are routed past.
    needs_frames: bool = False
    #: Its block, counted from 0, from `build` on. A routing processor's is the first of its range.
    block_index: int

    def build(self, config: Any) -> None:
        """Create any learnable modules, given the transformer's config. It runs once, before any pass."""

    @property
    def current_pass(self) -> ForwardPass:
        """The forward pass that is running: its kind, its times and, in sampling, its step."""
        return running_visit(type(self).__name__).forward_pass

    def report(self, name: str, tensor: torch.Tensor) -> None:
        """Hand a tensor, with its gradient, to the open scopes of the transformer's `collect`.

        Call it in every kind of pass alike: what a recomputation reports is left out.
        """
        running_visit(type(self).__name__).report(name, tensor)


@torch.compiler.disable  # a compiled graph would keep one pass's answer for ever
def running_visit(asker: str) -> Visit:
    visit = CURRENT_VISIT.get()
    if visit is None:
        raise ProcessorError(f"{asker} used `current_pass` or `report`, which work only while the transformer runs it.")
    visit.was_asked_for = True
    return visit
