"""Give each trainer what its training needs besides its data: preservation, the leak's prompts and likeness."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from h3core.config.schema import under
from h3core.custom_modules.parallel.collectives import largest, run_on_all_ranks
from h3core.data.dataset import LatentDataset
from h3core.data.items import decode_frames
from h3core.data.order import shuffled_units
from h3core.data.scan.captions import BLANK
from h3core.engine.stages.blueprint import Blueprint
from h3core.engine.stages.class_clips import generate_class_clips
from h3core.errors import ConfigError
from h3core.reporting.damage import Protection
from h3core.sampling import Latents
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.contract.companions import Companions
from h3core.trainers.leak import leak_prompts
from h3core.trainers.likeness import KEY, MOST_REFERENCES, FrameEmbedder, Likeness
from h3core.trainers.objectives import AudioAnchor, GuidanceLoss
from h3core.trainers.preservation.samples import Preservation, spread

logger = logging.getLogger(__name__)


def check_likeness(trainer: BasicTrainer) -> None:
    """Refuse a `likeness_model` that would have nothing to score, or nothing to compare with."""
    if trainer.cfg.likeness_model and not (trainer.validates and trainer.uses_cache):
        problem = "has no effect without validation_prompts and a dataset. Add them, or remove it."
        raise ConfigError(f"trainers.{trainer.index}.{KEY}", problem)


def load_embedders(blueprint: Blueprint) -> dict[str, FrameEmbedder]:
    """The likeness models by name, on the first process. They load early, so that a wrong name costs no time."""
    embedders: dict[str, FrameEmbedder] = {}

    def load() -> None:
        for trainer in blueprint.trainers:
            check_likeness(trainer)
            name = trainer.cfg.likeness_model
            if name and name not in embedders and blueprint.accelerator.is_main_process:
                with under(f"trainers.{trainer.index}"):
                    embedders[name] = FrameEmbedder(name)

    run_on_all_ranks(load)
    return embedders


def companions_of(
    blueprint: Blueprint, trainer: BasicTrainer, base: str, embedders: Mapping[str, FrameEmbedder]
) -> Companions:
    """`base` is the key that `remember_model` gave. All processes call this together."""
    preservation = likeness = None
    if trainer.cfg.preserved_share:
        clips = generate_class_clips(blueprint, trainer, base)
        items = trainer.survey.train
        groups = shuffled_units([item.group for item in items], [item.repeats for item in items])
        preservation = Preservation(trainer.cfg, trainer.held_prompts, clips, blueprint.shared, groups)
    embedder = embedders.get(trainer.cfg.likeness_model or "")
    if embedder:
        if not any(item.has_video for item in trainer.survey.train):
            raise ConfigError(KEY, "compares pictures, and this trainer's dataset is sound alone. Remove it.")
        likeness = Likeness(embedder, partial(training_frames, trainer))
    return Companions(
        preservation=preservation,
        likeness=likeness,
        leak_prompts=encoded_leak_prompts(blueprint, trainer),
        protection=protection_of(blueprint, trainer),
    )


def training_frames(trainer: BasicTrainer) -> Iterator[np.ndarray]:
    """Of some training items; without the footage, as the VAE decodes them."""
    shared = trainer.shared_modules
    for item in spread([item for item in trainer.survey.train if item.has_video], MOST_REFERENCES):
        if item.row is None and Path(item.path).exists():
            yield decode_frames(item)
        else:
            sample = LatentDataset([item], shared.cache_keys)[0]
            yield shared.decode(Latents(sample.video, sample.audio)).frames


def encoded_leak_prompts(blueprint: Blueprint, trainer: BasicTrainer) -> list[str]:
    """None of them unless every process has all: a cache that was full already gets no more."""
    prompts, keys = leak_prompts(trainer, blueprint.trainers), blueprint.shared.cache_keys
    if prompts and any(largest([keys.text(prompt) not in keys.cache for prompt in (BLANK, *prompts)])):
        logger.info(
            "Trainer '%s' measures no prompt_leak, which alone is no reason to load the text encoder. "
            "Set health_prompts to have it.",
            trainer.name,
        )
        return []
    return prompts


def protection_of(blueprint: Blueprint, trainer: BasicTrainer) -> Protection:
    guidance = [objective for objective in trainer.all_objectives() if isinstance(objective, GuidanceLoss)]
    return Protection(
        guidance_scale=guidance[-1].scale if guidance else 1.0,
        guidance_from_base=any(objective.from_base for objective in guidance),
        preserved_share=max(other.cfg.preserved_share for other in blueprint.trainers),
        generates_clips=any(other.cfg.generates_clips for other in blueprint.trainers),
        has_class_dataset=any(other.is_regularisation for other in blueprint.trainers),
        has_audio_anchor=any(isinstance(objective, AudioAnchor) for objective in trainer.all_objectives()),
        trains_sound=getattr(trainer.cfg, "audio_loss_weight", 1) > 0
        and any(item.has_audio for item in trainer.survey.train),
    )
