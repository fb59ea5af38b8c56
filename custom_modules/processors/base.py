"""What attention and MLP processors have in common."""

from __future__ import annotations

from typing import Any

import torch


class Processor(torch.nn.Module):
    """Each block gets its own instance. The keyword arguments of `__init__` are the processor's config keys."""

    #: Claims the plain processor's outputs and gradients. The claim is tested before a run loads any weights.
    exact: bool = False
    #: False for a kernel that runs only on the accelerator; it is then tested there, to that precision.
    supports_float64: bool = True
    #: Allows sequence parallelism: `attend` treats all heads alike, or the MLP all rows. A subclass must say it again.
    splits: bool = False

    def build(self, config: Any) -> None:
        """Create any learnable modules, given the transformer's config. The transformer owns them."""
