"""Let the base generate the clips that components ask for: once, into the cache."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from h3core.compat.names import CLIP_SALT
from h3core.custom_modules.parallel.agreement import divide, in_rounds
from h3core.custom_modules.parallel.collectives import largest, run_on_all_ranks
from h3core.data.cache import Cache
from h3core.device import own_randomness, release_memory
from h3core.engine.stages.blueprint import Blueprint
from h3core.errors import DataError
from h3core.evaluation.health import counting_passes
from h3core.files import derive_seed, digest
from h3core.sampling import Latents
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.components import BaseClip
from h3core.weights.native import Qkv

logger = logging.getLogger(__name__)


class CachedClips(Sequence[Latents]):
    """Reads each clip from the cache when it is asked for."""

    def __init__(self, cache: Cache, entries: Sequence[str]) -> None:
        self.cache, self.entries = cache, entries

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        return Latents(**self.cache.read(self.entries[index]))


def clip_entries(blueprint: Blueprint, trainer: BasicTrainer, clips: Sequence[BaseClip], base: str) -> list[str]:
    """Name each clip's entry in the cache, for the base with this key from `remember_model`."""
    processors = replace(trainer.cfg.attn_config, adapters=None, routing=None)
    changes_model = not all(spec.create().exact for spec in processors.specs())
    model = (base, blueprint.config.memory.quantize, processors.to_dict() if changes_model else None)
    keys = blueprint.shared.cache_keys
    described = ((clip[1:4], clip.num_inference_steps, keys.text(clip.prompt, clip.references)) for clip in clips)
    return [f"generated/{digest(model, (shape, steps), text)}" for shape, steps, text in described]


def base_record(blueprint: Blueprint) -> list[str | None]:
    """Where the cache remembers the base's key, for commands that load no weights."""
    config = blueprint.config
    record = [config.pretrained_model_name_or_path, config.revision, config.transformer_path, "transformer"]
    return [*record, config.transformer_qkv] if config.transformer_qkv else record


def remember_model(blueprint: Blueprint, fingerprint: str, qkv: Qkv | None) -> str:
    """Return a key for all that decides what the base generates, given its weights' `fingerprint` and order.

    The same weights are another model in another QKV order, or with another config or scheduler. The way in which a
    cache first saw them without `transformer_qkv` goes by the fingerprint alone, as its earlier clips do.
    """
    shared = blueprint.shared
    if not any(trainer.total_step_needs().clips for trainer in blueprint.trainers):
        return fingerprint
    dimensions = {key: value for key, value in blueprint.transformer.config.items() if not key.startswith("_")}
    reading = digest(qkv, dimensions, shared.scheduler.shift, shared.audio_scheduler.shift)
    key = digest(fingerprint, reading)
    if not blueprint.config.transformer_qkv:
        first_reading = shared.cache.memoised("encoders", [fingerprint, "first reading"], lambda: reading)
        key = fingerprint if reading == first_reading else key
    shared.cache.remember("encoders", base_record(blueprint), key)
    return key


def known_entries(blueprint: Blueprint, trainer: BasicTrainer) -> list[str]:
    """The trainer's entries, if a run on its base has used this cache before."""
    base = blueprint.shared.cache.recall("encoders", base_record(blueprint))
    return clip_entries(blueprint, trainer, trainer.total_step_needs().clips, base) if base else []


def generate_clips(blueprint: Blueprint, trainer: BasicTrainer, wanted: Sequence[BaseClip], base: str) -> CachedClips:
    """Generate the clips that the cache lacks, and return all of them. The replicas divide the work."""
    cache, processes = blueprint.shared.cache, blueprint.processes
    if not wanted:
        return CachedClips(cache, [])
    entries = clip_entries(blueprint, trainer, wanted, base)
    lacking = largest([entry not in cache for entry in entries])  # nodes may have caches of their own
    missing = [index for index, lacks in enumerate(lacking) if lacks]
    if not missing:
        return CachedClips(cache, entries)
    run_on_all_ranks(lambda: cache.require_writable(len(missing), "Start the run once where the cache is writable."))
    passes = sum(wanted[index].num_inference_steps - 1 for index in processes.share_of(missing))
    logger.info("The base generates %d clip(s) for trainer '%s', once.", len(missing), trainer.name)
    with counting_passes(trainer.transformer, "Generating clips", passes):
        for turn in in_rounds(processes, missing):  # so that finished work is kept
            clips = divide(processes, turn, lambda index: generate(trainer, wanted[index]))
            for index, clip in zip(turn, clips, strict=True):
                if not (clip.video.isfinite().all() and clip.audio.isfinite().all()):
                    raise DataError("The base generated values that are not finite. Check the transformer's files.")
                if entries[index] not in cache:
                    cache.write(entries[index], video=clip.video, audio=clip.audio)
    release_memory()
    return CachedClips(cache, entries)


@torch.no_grad()
def generate(trainer: BasicTrainer, clip: BaseClip) -> Latents:
    """Sample one clip from the base, with all adapters off: a training adapter would take its guidance away."""
    shared, transformer, options = trainer.shared_modules, trainer.transformer, clip._asdict()
    seed = derive_seed(CLIP_SALT, clip.prompt)
    with (
        own_randomness(shared.device, seed),
        transformer.activate(replace(trainer.cfg.attn_config, adapters=(), routing=None)),
        trainer.frozen_base(),
    ):
        text, conditions = (
            shared.text(options.pop("prompt"), clip.references),
            shared.conditions(options.pop("references")),
        )
        return shared.sampler(transformer).denoise(text, seed=seed, conditions=conditions, **options)
