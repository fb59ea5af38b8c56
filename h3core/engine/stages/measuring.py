"""Give each trainer what its validations measure with: the leak's prompts, likeness and the warnings' limits."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from h3core.config.schema import under
from h3core.custom_modules.parallel.collectives import largest, run_on_all_ranks
from h3core.data.dataset import LatentDataset
from h3core.data.items import Item, decode_frames
from h3core.data.order import spread
from h3core.data.scan.captions import BLANK
from h3core.engine.runner.runner import TrainerRunner
from h3core.engine.stages.blueprint import Blueprint
from h3core.errors import ConfigError
from h3core.evaluation.damage import protection_in_run
from h3core.evaluation.history import Probes
from h3core.evaluation.leak import leak_prompts
from h3core.evaluation.likeness import KEY, MOST_REFERENCES, FrameEmbedder, Likeness, places_showing
from h3core.files import digest
from h3core.sampling import Latents
from h3core.trainers.basic import BasicTrainer

logger = logging.getLogger(__name__)


def check_likeness(trainer: BasicTrainer) -> None:
    """Refuse a `likeness_model` that would have nothing to score, or nothing to compare with."""
    if trainer.cfg.likeness_model and not (trainer.validates and trainer.uses_cache):
        problem = "has no effect without validation_prompts and a dataset. Add them, or remove it."
        raise ConfigError(f"trainers.{trainer.index}.{KEY}", problem)
    texts, words = trainer.cfg.validation_texts(), trainer.cfg.trigger_words()
    unscored = [word for word in words if not places_showing(word, texts, words)]
    if trainer.cfg.likeness_model and len(words) > 1 and unscored:
        fix = "Add a prompt with [trigger], which is sampled once for each subject."
        logger.warning("No validation prompt has %s, so it gets no likeness score. %s", " or ".join(unscored), fix)


def load_embedders(blueprint: Blueprint) -> dict[str, FrameEmbedder]:
    """Load the likeness models on the first process. They load early, so that a wrong name costs no time."""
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


def start_measuring(blueprint: Blueprint, runner: TrainerRunner, embedders: Mapping[str, FrameEmbedder]) -> None:
    """Give a trainer its protection, leak prompts and likeness. All processes call this together."""
    trainer, likeness = runner.trainer, {}
    if embedder := embedders.get(trainer.cfg.likeness_model or ""):
        if not any(item.has_video for item in trainer.survey.train):
            raise ConfigError(KEY, "compares pictures, but this trainer's dataset has only sound. Remove it.")
        references = likeness_references(trainer).items()
        likeness = {word: Likeness(embedder, partial(training_frames, trainer, items)) for word, items in references}
    in_run = [component for other in blueprint.trainers for component in other.all_components()]
    protection = replace(
        protection_in_run(trainer.all_components(), in_run),
        has_class_dataset=any(other.is_regularisation for other in blueprint.trainers),
        trains_sound=getattr(trainer.cfg, "audio_loss_weight", 1) > 0
        and any(item.has_audio for item in trainer.survey.train),
    )
    runner.start_measuring(protection, encoded_leak_prompts(blueprint, trainer), likeness)


def probes_of(blueprint: Blueprint) -> Probes:
    """Hash what each kind of metric is measured on. Values with different digests cannot be compared."""
    kinds: dict[str, list[object]] = defaultdict(list)
    for runner in blueprint.runners:
        trainer, cfg = runner.trainer, runner.trainer.cfg
        if cfg.health_samples != 0 and isinstance(runner.test_dataset, LatentDataset):
            kinds[runner.health.label].append((runner.health.probes_digest(), trainer.built_in_guidance))
        if cfg.likeness_model:
            references = [item.video_id for items in likeness_references(trainer).values() for item in items]
            requests = [request.text for request in trainer.requests], trainer.sampling_settings()
            kinds["likeness"].append((Path(cfg.likeness_model).name, references, requests))
    return {kind: digest(parts) for kind, parts in kinds.items()}


def likeness_references(trainer: BasicTrainer) -> dict[str | None, list[Item]]:
    """Choose the items that each subject's samples are compared with, by trigger word."""
    items, words = [item for item in trainer.survey.train if item.has_video], trainer.cfg.trigger_words()
    if not trainer.cfg.subjects:
        return {trainer.cfg.trigger_word: spread(items, MOST_REFERENCES)}
    places = {word: places_showing(word, [item.captions[0] for item in items], words) for word in words}
    return {word: spread([items[place] for place in own], MOST_REFERENCES) for word, own in places.items() if own}


def training_frames(trainer: BasicTrainer, items: Sequence[Item]) -> Iterator[np.ndarray]:
    """Yield the frames of some training items. If the footage is missing, the VAE decodes them."""
    shared = trainer.shared_modules
    for item in items:
        if item.row is None and Path(item.path).exists():
            yield decode_frames(item)
        else:
            sample = LatentDataset([item], shared.cache_keys)[0]
            yield shared.decode(Latents(sample.video, sample.audio)).frames


def encoded_leak_prompts(blueprint: Blueprint, trainer: BasicTrainer) -> list[str]:
    """Return the leak's prompts if every process has all of them cached, and otherwise none."""
    prompts, keys = leak_prompts(trainer, blueprint.trainers), blueprint.shared.cache_keys
    if prompts and any(largest([keys.text(prompt) not in keys.cache for prompt in (BLANK, *prompts)])):
        logger.info(
            "Trainer '%s' does not measure prompt_leak, because the text encoder is not loaded just for that. "
            "To measure it, set health_prompts.",
            trainer.name,
        )
        return []
    return prompts
