"""The clips that the base has yet to generate."""

from __future__ import annotations

from typing import NamedTuple

from h3core.engine.stages.base_clips import known_entries
from h3core.engine.stages.blueprint import Blueprint


class Generation(NamedTuple):
    trainer: str
    clips: int
    passes: int  # forward passes, for all of them
    counted: bool  # or else it is the most, before the data and the cache have been looked at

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
        if steps := [clip.num_inference_steps for clip in clips if clip not in cached]:
            generations.append(Generation(trainer.name, len(steps), sum(steps) - len(steps), counted))
    return tuple(generations)
