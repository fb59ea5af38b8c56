"""The ways to shorten a run, the safest first. Each says what it would change in a config, and what that risks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from h3core.config.recipe import on_one_line
from h3core.custom_modules.lora.adapters import MAIN_BLOCKS
from h3core.data.items import Item
from h3core.engine.planning.time.run import listed_parts
from h3core.engine.stages.blueprint import Blueprint
from h3core.geometry import Geometry
from h3core.trainers.basic import BasicTrainer

Changes = dict[str, Any]  # values by their keys, as overrides name them
Sides = tuple[int, int]

SMALL_CLIP, SMALL_STILL, PRESERVED_CLIP = (384, 672), (512, 512), (256, 448)  # only their areas count
PREVIEW_FRAMES, PRESERVED_FRAMES, HEALTH_SAMPLES = 73, 22, 4
LATE_SHARE, LATE_CLIPS = 0.05, 20
FIRST_TRAINED, FIRST_ROUTED, LAST_ROUTED = 20 / 50, 2 / 50, 47 / 50  # of the model's depth


class Shortcut(NamedTuple):
    name: str
    changes: Callable[[Blueprint], Iterator[tuple[str, Any]]]  # none where it does not apply, or is taken already
    risk: str
    evidence: str


def overrides_of(changes: Changes) -> list[str]:
    return [f"{key}={on_one_line(value)}" for key, value in changes.items()]


def shrunk(sides: Sides, most: Sides, geometry: Geometry) -> list[int] | None:
    """Find the size of the same shape with the area of `most`. None if that is not clearly smaller."""
    smaller = geometry.bucket(most, sides[1] / sides[0])
    return list(smaller) if math.prod(smaller) < 0.9 * math.prod(sides) else None


def has_clips(trainer: BasicTrainer) -> bool:
    return bool(trainer.cfg.num_frames > 1 and trainer.cfg.media != "stills")


def for_each_trainer(
    changes: Callable[[BasicTrainer, Geometry], Changes],
) -> Callable[[Blueprint], Iterator[tuple[str, Any]]]:
    """Ask for each trainer's changes, and leave out those that are None."""

    def of_run(blueprint: Blueprint) -> Iterator[tuple[str, Any]]:
        for trainer in blueprint.trainers:
            for key, value in changes(trainer, blueprint.shared.geometry).items() if trainer.uses_cache else ():
                if value is not None:
                    yield f"trainers.{trainer.index}.{key}", value

    return of_run


@for_each_trainer
def smaller_previews(trainer: BasicTrainer, geometry: Geometry) -> Changes:
    cfg, changes = trainer.cfg, Changes()
    if cfg.validation_prompts and all(isinstance(prompt, str) for prompt in cfg.validation_prompts):
        changes["validation.resolution"] = shrunk(cfg.validation_resolution or cfg.resolution, SMALL_CLIP, geometry)
        if (cfg.validation_num_frames or cfg.num_frames) > PREVIEW_FRAMES:
            changes["validation.num_frames"] = PREVIEW_FRAMES
    if cfg.health_samples is None and (cfg.holdout_fraction or cfg.holdout_dataset_name):
        changes["health.samples"] = HEALTH_SAMPLES
    return changes


@for_each_trainer
def cheap_preservation(trainer: BasicTrainer, geometry: Geometry) -> Changes:
    cfg, changes = trainer.cfg, Changes()
    if not any(component.protection.generates_clips for component in trainer.keyed_components):
        return changes
    if cfg.preservation_resolution is None:
        most = PRESERVED_CLIP if has_clips(trainer) else SMALL_STILL
        changes["preservation.resolution"] = shrunk(cfg.resolution, most, geometry)
    if cfg.preservation_num_frames is None and has_clips(trainer) and cfg.num_frames > PRESERVED_FRAMES:
        changes["preservation.num_frames"] = PRESERVED_FRAMES
    return changes


def late_blocks(blueprint: Blueprint) -> Iterator[tuple[str, Any]]:
    config, depth = blueprint.config, len(blueprint.transformer.transformer_blocks)
    in_blocks = all(name.startswith(MAIN_BLOCKS) for adapter in blueprint.adapters.adapters for name in adapter.targets)
    if config.lora and not (config.lora.blocks or config.lora.path or config.adapters) and in_blocks:
        yield "lora.blocks", [min(math.ceil(round(FIRST_TRAINED * depth, 6)), depth - 1), depth - 1]


def late_steps(trainer: BasicTrainer) -> Changes:
    return {} if trainer.cfg.late_share else {"late.share": LATE_SHARE}


@for_each_trainer
def smaller_sizes(trainer: BasicTrainer, geometry: Geometry) -> Changes:
    cfg = trainer.cfg
    smaller = shrunk(cfg.resolution, SMALL_CLIP if has_clips(trainer) else SMALL_STILL, geometry)
    if smaller is None or cfg.mixes_sizes or cfg.media == "prompts":
        return {}
    if any(isinstance(part, Item) for part in listed_parts(trainer)):  # latents cannot be resized
        return {}
    changes = {"data.mixed_sizes": [{"share": 1, "resolution": smaller}], **late_steps(trainer)}
    is_costly = has_clips(trainer) and cfg.pair_sampler_group_size == 1  # to encode at a second size
    return changes | {"late.clips": LATE_CLIPS if is_costly else None}


@for_each_trainer
def routing(trainer: BasicTrainer, geometry: Geometry) -> Changes:
    cfg, depth = trainer.cfg, len(trainer.transformer.transformer_blocks)
    first = math.ceil(round(FIRST_ROUTED * depth, 6))
    last = max(first, math.floor(round(LAST_ROUTED * depth, 6)) - 1)
    needs_frames = any(spec.find_class().needs_frames for spec in cfg.attn_config.specs())
    if cfg.attn_config.routing or needs_frames or not has_clips(trainer) or last >= depth:
        return {}
    spec = {"type": "random", "share": 0.5, "blocks": [first, last]}
    return {"attn_config.routing": spec, **late_steps(trainer)}


SHORTCUTS = (
    Shortcut(
        "smaller previews",
        smaller_previews,
        "The LoRA stays the same. The previews show less detail, and the health report is noisier.",
        "None is needed, since validation does not change the training.",
    ),
    Shortcut(
        "small preserved clips",
        cheap_preservation,
        "Other prompts are protected only at a small size, and may change more at a large one.",
        "On the miniature, shorter preserved clips protect nearly as well. Smaller ones have not been measured.",
    ),
    Shortcut(
        "late blocks only",
        late_blocks,
        "The early blocks learn nothing, which may matter for new motion.",
        "Users of the released model report it for characters. On the miniature it learns as much for each FLOP.",
    ),
    Shortcut(
        "smaller sizes until the last steps",
        smaller_sizes,
        f"Fine detail is learned only in the last steps, and from at most {LATE_CLIPS} of the clips.",
        "Users of the released model train characters at a quarter of a megapixel. The full-size end is untested.",
    ),
    Shortcut(
        "routing until the last steps",
        routing,
        "Half of the picture's rows skip most blocks, which can soften fine detail.",
        "Another trainer of the released model does it by default. On the miniature it blurs detail.",
    ),
)
