"""Decide which trainer samples which prompt in `h3core sample`, so that no sample is made twice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from h3core.engine.config import RunConfig
from h3core.engine.output.recorded import changes_model
from h3core.trainers.trainer_config import TrainerConfig

SAMPLE_ALIKE = ("audio_video", "video_only")  # any other class may sample in a way of its own


def model_of(trainer: TrainerConfig) -> object:
    """Return a value that is equal for trainers that make the same sample from the same request."""
    if trainer.trainer_name not in SAMPLE_ALIKE:
        return trainer.name
    attn_config = trainer.validation_attn_config or trainer.attn_config
    processors = (attn_config.attention, attn_config.mlp, attn_config.overrides) if changes_model(attn_config) else None
    return set(attn_config.adapters or ()), processors


def settings_of(trainer: TrainerConfig) -> object:
    return (
        trainer.validation_resolution or trainer.resolution,
        trainer.validation_num_frames or trainer.num_frames,
        trainer.validation_seeds,
        trainer.validation_guidance_scales,
        trainer.validation_schedule(),
        trainer.guide_sound,
        trainer.reference_sizes,
        trainer.reference_image_short_edge,
        trainer.reference_video_short_edge,
    )


def assign_prompts(run: RunConfig, prompts: Sequence[str | Mapping[str, Any]]) -> None:
    """Give the trainers `prompts` in place of their own, if there are any, and take away what another one samples.

    A trainer that has no prompts of its own, such as a second one for photos, samples only if its model differs.
    """
    sampled: list[tuple[object, object, object]] = []
    for trainer in sorted(run.trainers, key=lambda trainer: not trainer.validation_prompts):
        model, settings = model_of(trainer), settings_of(trainer)
        is_covered = not trainer.validation_prompts and any(model == other for other, _, _ in sampled)
        if is_covered or run.trains_helper(trainer):  # no result contains a helper
            trainer.validation_prompts = []
        else:
            wanted = prompts or trainer.validation_prompts
            trainer.validation_prompts = [prompt for prompt in wanted if (model, settings, prompt) not in sampled]
            sampled += [(model, settings, prompt) for prompt in trainer.validation_prompts]
        if prompts and hasattr(trainer, "validation_held_out"):
            trainer.validation_held_out = 0
