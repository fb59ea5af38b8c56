"""The released module `h3core.trainers.preservation.samples`, whose work the component does now."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from h3core.trainers import Preservation

__all__ = ["Preservation", "held_prompts"]


def held_prompts(config: Any, items: Sequence[Any]) -> list[str]:
    """List the prompts that a trainer with this config and these items preserves."""
    trainer: Any = SimpleNamespace(cfg=config)
    for component in config.preservation_from_keys():
        component.setup(trainer, [trainer])
        component.choose_prompts([caption for item in items for caption in item.captions], (1, *config.resolution))
        return list(component.preserved) if component.share else []
    return []
