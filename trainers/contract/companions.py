"""What a trainer is given when its training starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from h3core.reporting.damage import Protection
from h3core.trainers.likeness import Likeness
from h3core.trainers.preservation.samples import Preservation


@dataclass(frozen=True, kw_only=True)
class Companions:
    """The parts that need the loaded weights, the full cache or the run's other trainers."""

    preservation: Preservation | None = None
    likeness: Likeness | None = None  # on the first process
    leak_prompts: Sequence[str] = ()  # all encoded
    protection: Protection = field(default_factory=Protection)
