"""The clips that the base has yet to generate."""

from __future__ import annotations

from typing import NamedTuple

from h3core.engine.stages.base_clips import known_entries
from h3core.engine.stages.blueprint import Blueprint
from h3core.trainers.components import BaseClip


class Generation(NamedTuple):
    trainer: str
    missing: tuple[BaseClip, ...]
    counted: bool  # or else it is the most, before the data and the cache have been looked at

    @property
    def clips(self) -> int:
        return len(self.missing)

    @property
    def passes(self) -> int:
        return sum(clip.passes for clip in self.missing)

    def __str__(self) -> str:
        count = f"{'' if self.counted else 'up to '}{self.clips:,}"
        return (
            f"The base generates {count} clip(s) for '{self.trainer}' in {self.passes:,} forward passes. "
            "This happens once, and they are cached."
        )


def planned_generations(blueprint: Blueprint) -> tuple[Generation, ...]:
    generations = []
    for trainer in blueprint.trainers:
        clips, counted = trainer.total_step_needs().clips, bool(trainer.survey.train)
        entries = known_entries(blueprint, trainer) if clips and counted else []
        cached = {clip for clip, entry in zip(clips, entries, strict=False) if entry in blueprint.shared.cache}
        if missing := tuple(clip for clip in clips if clip not in cached):
            generations.append(Generation(trainer.name, missing, counted))
    return tuple(generations)
