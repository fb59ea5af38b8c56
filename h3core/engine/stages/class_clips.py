"""Let the base generate a clip for each preservation prompt: once, into the cache."""

from __future__ import annotations

import logging
from dataclasses import replace

import torch

from h3core.custom_modules.parallel.agreement import divide, in_rounds
from h3core.custom_modules.parallel.collectives import largest, run_on_all_ranks
from h3core.device import own_randomness, release_memory
from h3core.engine.stages.blueprint import Blueprint
from h3core.errors import DataError
from h3core.files import derive_seed, digest
from h3core.sampling import Latents
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.health import counting_passes
from h3core.trainers.preservation.config import USUAL_INFERENCE_STEPS
from h3core.trainers.preservation.samples import usual_shape
from h3core.weights.native import Qkv

logger = logging.getLogger(__name__)


def inference_steps(trainer: BasicTrainer) -> int:
    return int(trainer.cfg.preservation_num_inference_steps or USUAL_INFERENCE_STEPS)


def clip_entries(blueprint: Blueprint, trainer: BasicTrainer, base: str) -> list[str]:
    """Where the cache holds each held prompt's clip, for the base with this key from `remember_model`."""
    processors = replace(trainer.cfg.attn_config, adapters=None, routing=None)
    changes_model = not all(spec.create().exact for spec in processors.specs())
    model = (base, blueprint.config.memory.quantize, processors.to_dict() if changes_model else None)
    settings = (usual_shape(trainer.survey.train), inference_steps(trainer))
    keys = blueprint.shared.cache_keys
    return [f"generated/{digest(model, settings, keys.text(prompt))}" for prompt in trainer.held_prompts]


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
    if not any(trainer.cfg.generates_clips for trainer in blueprint.trainers):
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
    return clip_entries(blueprint, trainer, base) if base and trainer.cfg.generates_clips else []


def generate_class_clips(blueprint: Blueprint, trainer: BasicTrainer, base: str) -> list[str]:
    """Generate what the cache lacks, and return all the entries. The replicas divide the work."""
    if not trainer.cfg.generates_clips:
        return []
    cache, processes = blueprint.shared.cache, blueprint.processes
    entries = clip_entries(blueprint, trainer, base)
    lacking = largest([entry not in cache for entry in entries])  # nodes may have caches of their own
    missing = [index for index, lacks in enumerate(lacking) if lacks]
    if not missing:
        return entries
    mend = "Start the run once where it can, or set preservation_latents to own."
    run_on_all_ranks(lambda: cache.require_writable(len(missing), mend))
    passes = len(processes.share_of(missing)) * (inference_steps(trainer) - 1)
    logger.info("The base generates %d clip(s) for trainer '%s' to preserve, once.", len(missing), trainer.name)
    with counting_passes(trainer.transformer, "Generating clips", passes):
        for turn in in_rounds(processes, missing):  # so that finished work is kept
            clips = divide(processes, turn, lambda index: generate(trainer, trainer.held_prompts[index]))
            for index, clip in zip(turn, clips, strict=True):
                if not (clip.video.isfinite().all() and clip.audio.isfinite().all()):
                    raise DataError("The base generated values that are not finite. Check the transformer's files.")
                if entries[index] not in cache:
                    cache.write(entries[index], video=clip.video, audio=clip.audio)
    release_memory()
    return entries


@torch.no_grad()
def generate(trainer: BasicTrainer, prompt: str) -> Latents:
    """With no adapter at all: a training adapter would take the built-in guidance away."""
    shared, transformer, seed = trainer.shared_modules, trainer.transformer, derive_seed("preservation", prompt)
    num_frames, height, width = usual_shape(trainer.survey.train)
    with (
        own_randomness(shared.device, seed),
        transformer.activate(replace(trainer.cfg.attn_config, adapters=(), routing=None)),
        trainer.frozen_base(),
    ):
        return shared.sampler(transformer).denoise(
            shared.text(prompt),
            seed=seed,
            height=height,
            width=width,
            num_frames=num_frames,
            num_inference_steps=inference_steps(trainer),
        )
