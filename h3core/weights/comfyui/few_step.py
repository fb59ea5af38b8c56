"""The published few-step LoRAs that h3core knows, with the settings that each was made for.

Their files do not state these settings, so they are recognised by their published names.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from h3core.errors import CheckpointError
from h3core.weights import kinds
from h3core.weights.shards import open_weights

LOOKS_FEW_STEP = re.compile(r"h3.*(turbo|\d[-_ ]?step)")


class FewStepLora(NamedTuple):
    name: str
    pattern: str  # of its file's name, in lower case
    passes: int
    shifts: tuple[float, float] = (12, 3)  # the video's and the audio's
    levels: tuple[float, ...] | None = None  # None: evenly spaced
    step_kind: str = "euler"
    alpha: float | None = None  # of its file in diffusers' names; its file for ComfyUI carries its own scale


# The preferred one first. It is the one in ComfyUI's template.
KNOWN = (
    FewStepLora("lightx2v's 8-step v1.0", r"fl2v_turbo_8step_v1\.0(?!.*768p)", 8, alpha=8),
    FewStepLora("larryvrh's Turbo v4", r"h3_turbo_v4_", 6),
    FewStepLora(
        "Pika H3 Flex", r"pika_h3_flex_(fl2va|ref2va)", 6, levels=(1, 0.75, 0.5, 0.25, 0.1, 0.04), step_kind="renoise"
    ),
    FewStepLora("lightx2v's 4-step v1.0 768p", r"fl2v_turbo_4step_v1\.0_768p", 4, shifts=(6, 3), alpha=128),
)


class FoundLora(NamedTuple):
    path: Path
    lora: FewStepLora

    @property
    def partition(self) -> str:
        """The partition that it was made for. A name that does not say so stands for FL2VA."""
        return kinds.partition_named(self.path.name) or "transformer"


def known_as(path: Path) -> FewStepLora | None:
    return next((lora for lora in KNOWN if re.search(lora.pattern, path.name.lower())), None)


def find_known(files: Iterable[Path]) -> list[FoundLora]:
    """Pick the known LoRAs, the preferred one first. A shorter name comes before what may be somebody's conversion."""
    found = [FoundLora(path, lora) for path in files if (lora := known_as(path)) and is_lora(path)]
    return sorted(found, key=lambda one: (KNOWN.index(one.lora), len(one.path.name), str(one.path)))


def find_unknown(files: Iterable[Path]) -> list[Path]:
    """Pick the LoRAs that are named like few-step ones for H3, but whose settings are not known."""
    return [path for path in files if LOOKS_FEW_STEP.search(path.name.lower()) and not known_as(path) and is_lora(path)]


def is_lora(path: Path) -> bool:
    try:
        shards = open_weights(path)
    except CheckpointError:  # the search for the components names such a file
        return False
    return kinds.identify(shards.meta_tensors, shards.metadata) == kinds.LORA
