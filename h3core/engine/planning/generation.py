"""The clips that the base has yet to generate for preservation."""

from __future__ import annotations

from typing import NamedTuple

from h3core.engine.stages.blueprint import Blueprint
from h3core.engine.stages.class_clips import inference_steps, known_entries
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.preservation.samples import MOST_CLASS_CAPTIONS, held_prompts


class Generation(NamedTuple):
    trainer: str
    clips: int
    passes: int  # forward passes, for all of them
    counted: bool  # or else it is the most, before the data and the cache have been looked at

    def __str__(self) -> str:
        count = f"{'' if self.counted else 'up to '}{self.clips:,}"
        return (
            f"Once, into the cache: the base generates {count} clip(s) for '{self.trainer}' to preserve, "
            f"in {self.passes:,} forward passes"
        )


def planned_generations(blueprint: Blueprint) -> tuple[Generation, ...]:
    generations = []
    for trainer in blueprint.trainers:
        clips = clips_to_generate(blueprint, trainer) if trainer.cfg.generates_clips else 0
        if clips:
            passes = clips * (inference_steps(trainer) - 1)
            generations.append(Generation(trainer.name, clips, passes, counted=bool(trainer.held_prompts)))
    return tuple(generations)


def clips_to_generate(blueprint: Blueprint, trainer: BasicTrainer) -> int:
    if not trainer.held_prompts:
        return len(held_prompts(trainer.cfg, ())) + (MOST_CLASS_CAPTIONS if trainer.cfg.preservation_class_word else 0)
    return len(trainer.held_prompts) - sum(
        entry in blueprint.shared.cache for entry in known_entries(blueprint, trainer)
    )
