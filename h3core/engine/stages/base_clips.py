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
from h3core.device import own_randomness, release_memory
from h3core.engine.stages import stored_steps
from h3core.engine.stages.blueprint import Blueprint
from h3core.errors import DataError
from h3core.evaluation.health import counting_passes
from h3core.files import derive_seed, digest
from h3core.sampling import Latents
from h3core.sequence import Sample
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.components import BLANK, BaseClip
from h3core.trainers.shared import SharedModules
from h3core.weights.native import Qkv

logger = logging.getLogger(__name__)


class CachedClips(Sequence[Latents]):
    """Reads each clip from the cache when it is asked for."""

    def __init__(self, shared: SharedModules, clips: Sequence[BaseClip], entries: Sequence[str]) -> None:
        self.shared, self.clips, self.entries = shared, clips, entries

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        clip, tensors = self.clips[index], self.shared.cache.read(self.entries[index])
        if clip.stores_steps:
            return stored_steps.read_steps(blank_sample(self.shared, clip), tensors, self.shared.geometry)
        return Latents(**tensors)


def clip_entries(blueprint: Blueprint, trainer: BasicTrainer, clips: Sequence[BaseClip], base: str) -> list[str]:
    """Name each clip's entry in the cache, for the base with this key from `remember_model`."""
    processors = replace(trainer.cfg.attn_config, adapters=None, routing=None)
    changes_model = not all(spec.create().exact for spec in processors.specs())
    model = (base, blueprint.config.memory.quantize, processors.to_dict() if changes_model else None)
    keys = blueprint.shared.cache_keys

    def entry(clip: BaseClip) -> str:
        described = [model, (clip.shape, clip.num_inference_steps), keys.text(clip.prompt, clip.references)]
        if clip.stores_steps:
            described.append(("steps", blueprint.config.memory.int8_products))
        return f"generated/{digest(*described)}"

    return list(map(entry, clips))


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
    entries = clip_entries(blueprint, trainer, wanted, base) if wanted else []
    cached = CachedClips(blueprint.shared, wanted, entries)
    if not wanted:
        return cached
    lacking = largest([entry not in cache for entry in entries])  # nodes may have caches of their own
    missing = [index for index, lacks in enumerate(lacking) if lacks]
    if not missing:
        return cached
    run_on_all_ranks(lambda: cache.require_writable(len(missing), "Start the run once where the cache is writable."))
    passes = sum(wanted[index].passes for index in processes.share_of(missing))
    logger.info("The base generates %d clip(s) for trainer '%s', once.", len(missing), trainer.name)
    with counting_passes(trainer.transformer, "Generating clips", passes):
        for turn in in_rounds(processes, missing):  # so that finished work is kept
            clips = divide(processes, turn, lambda index: generate(trainer, wanted[index]))
            for index, clip in zip(turn, clips, strict=True):
                if not all(tensor.isfinite().all() for tensor in clip.values()):
                    raise DataError("The base generated values that are not finite. Check the transformer's files.")
                if entries[index] not in cache:
                    cache.write(entries[index], **clip)
    release_memory()
    return cached


def blank_sample(shared: SharedModules, clip: BaseClip) -> Sample:
    """Describe a clip as a sample, whose latents are zeros."""
    geometry, seed = shared.geometry, derive_seed(CLIP_SALT, clip.prompt)
    grid = (side // geometry.spatial_ratio for side in (clip.height, clip.width))
    video = torch.zeros(geometry.video_channels, geometry.latent_frames(clip.num_frames), *grid)
    audio = torch.zeros(2, geometry.audio_channels, geometry.audio_latents(clip.num_frames))
    text, conditions = shared.text(clip.prompt, clip.references), shared.conditions(clip.references)
    return Sample("", clip.prompt, video, audio, text, True, seed, conditions=conditions)


@torch.no_grad()
def generate(trainer: BasicTrainer, clip: BaseClip) -> dict[str, torch.Tensor]:
    """Sample one clip from the base, with all adapters off, and return its entry for the cache.

    A training adapter would take the base's guidance away.
    """
    shared, transformer, sample = (
        trainer.shared_modules,
        trainer.transformer,
        blank_sample(trainer.shared_modules, clip),
    )
    with (
        own_randomness(shared.device, sample.seed),
        transformer.activate(replace(trainer.cfg.attn_config, adapters=(), routing=None)),
        trainer.frozen_base(),
    ):
        sampler = shared.sampler(transformer)
        if clip.stores_steps:
            sample = replace(sample, blank=shared.text(BLANK, clip.references))
            return stored_steps.sample_steps(sampler, sample, clip.num_inference_steps)
        options: dict[str, Any] = {key: getattr(clip, key) for key in BaseClip._fields[1:5]}
        return dict(vars(sampler.denoise(sample.text, seed=sample.seed, conditions=sample.conditions, **options)))
