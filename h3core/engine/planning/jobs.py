"""Hand the planner a run's steps: the flow trainer's own code, on a blank sample of the largest size."""

from __future__ import annotations

import logging
import math
from collections.abc import Container
from dataclasses import fields, replace

import torch

from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.custom_modules.parallel.processes import gather
from h3core.custom_modules.parallel.sequence import SequenceGroup
from h3core.custom_modules.parallel.sharding import is_shardable
from h3core.device import GIB, own_randomness
from h3core.engine.assembly import Assembly
from h3core.engine.planning import demand
from h3core.engine.planning.planner import Plan, free_memory, make_plan
from h3core.engine.planning.sizes import SampleSize, largest_sample, largest_validation
from h3core.engine.planning.tracing import Step
from h3core.errors import ConfigError
from h3core.trainers.audio_video import AudioVideoTrainer, has_own_step
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.frozen_base import needing_copies
from h3core.trainers.objectives import GuidanceLoss

logger = logging.getLogger(__name__)

USUAL_TEXT_ROWS = 256


def plan_run(
    assembly: Assembly, text_rows: int = USUAL_TEXT_ROWS, *, for_gpu: bool = False, free_host: bool = False
) -> Plan:
    """Goes by the cached samples where the trainers have them, and by the config and `text_rows` where not.

    `for_gpu` plans for an accelerator even where there is none, and `free_host` leaves the host unbounded.
    """
    run, device, config = assembly.config, assembly.device, assembly.config.memory
    if device.type == "cpu" and not for_gpu:  # the host is the device, so moving anything gains nothing
        config = replace(
            config, offload_activations=config.offload_activations is True, stream_blocks=config.stream_blocks is True
        )
    # A subclass's code is not run on fake samples: it may count them, or hold more passes than can be foreseen.
    if (
        config.keep == "auto"
        and assembly.trains
        and (own := [trainer.name for trainer in assembly.trainers if has_own_step(trainer)])
    ):
        logger.info("Trainer '%s' has a step of its own, so memory.keep is inputs unless you set it.", own[0])
        config = replace(config, keep="inputs")
    model = assembly.stand_in
    trained = assembly.trained_weights(model) if assembly.trains else {}
    own_weights = demand.total(weight for trainer in assembly.trainers for weight in trainer.parameters())
    shards, sequence = (run.parallel.shard, run.parallel.sequence) if assembly.trains else (1, 1)
    model.sequence_group = SequenceGroup(sequence) if sequence > 1 else None
    config = replace(config, stream_blocks=False) if shards > 1 else config
    sharded = {name for name, _ in model.named_parameters() if shards > 1 and is_shardable(name, assembly.storage)}

    def held(names: Container[str]) -> int:
        """Of these weights: their training state, and the frozen base's copies."""
        weights = [weight for name, weight in trained.items() if name in names]
        copied = set(needing_copies(model)) if assembly.keeps_base else set()
        state = demand.training_state(weights, run.optimizer, bool(run.ema_decay))
        return state + demand.total(weight for weight in weights if weight in copied)

    beside_model = own_weights + held(trained.keys() - sharded) + held(sharded) // shards
    beside_model -= demand.saved_by_sharding(model, sharded, shards)
    # All processes must recompute alike, or their collectives would not meet.
    budget, host_budget = map(min, zip(*gather(free_memory(device)), strict=True))
    if device.type == "cuda" and not for_gpu and (config.budget_gib or 0) * GIB > budget:
        logger.info("memory.budget_gib is more than this GPU has free for tensors. Using %.1f.", budget / GIB)
        config = replace(config, budget_gib=None)
    validates = any(trainer.validates for trainer in assembly.trainers)
    plan = make_plan(
        model,
        [
            job_of(trainer, model, text_rows, assembly.trains)
            for trainer in assembly.trainers
            if assembly.trains or trainer.validates
        ],
        config,
        assembly.storage,
        beside_model=beside_model,
        vae_bytes=demand.vae_bytes(assembly.model, assembly.dtype) if validates else 0,
        budgets=(budget, math.inf if free_host else host_budget),
    )
    return replace(plan, shards=shards, sequence=sequence)


def plan_blocks(assembly: Assembly) -> list[BlockPlan]:
    """The plan that a run follows. Raises ConfigError, with what would fit, if nothing does."""
    memory = assembly.config.memory
    if assembly.device.type == "cpu" and memory.keep != "auto" and memory.budget_gib is None:  # nothing to decide
        plan = BlockPlan(memory.keep, memory.offload_activations is True, memory.stream_blocks is True)
        return [plan] * len(assembly.transformer.transformer_blocks)
    with own_randomness(assembly.device):
        chosen = plan_run(assembly)
    if not chosen.fits:
        raise ConfigError("memory", str(chosen))
    logger.info("%s", chosen)
    return chosen.blocks


def job_of(trainer: BasicTrainer, model: ConfigurableH3Transformer, text_rows: int, trains: bool) -> demand.Job:
    cfg, shared = trainer.cfg, trainer.shared_modules
    common = {field.name: getattr(cfg, field.name) for field in fields(BasicTrainer.TrainerConfig)}
    flow_config = replace(AudioVideoTrainer.TrainerConfig(**common), debug=False, guidance_loss_scale=1)
    flow = AudioVideoTrainer(
        trainer.accelerator, trainer.logger, model, flow_config, trainer.weight_dtype, trainer.index
    )
    flow.shared_modules, geometry = shared, shared.geometry

    def step() -> None:
        loss = flow.forward_step(size.blank_sample(geometry), shared)
        flow.ext_logs.clear()
        if loss.requires_grad:
            loss.backward()

    def forward(size: SampleSize) -> Step:
        return torch.no_grad()(lambda: flow.predict(flow.add_noise(size.blank_sample(geometry))))

    size = largest_sample(trainer, text_rows)
    parts = trainer.objectives() if isinstance(trainer, AudioVideoTrainer) else []
    only_blank = not size.conditions and all(isinstance(part, GuidanceLoss) for part in parts)
    extra = forward(replace(size, text_rows=1) if only_blank else size)  # the longest of the extra passes
    samples = cfg.train_batch_size * trainer.batches_per_step
    job = demand.Job(trainer.active_in["training"], step, size.rows(geometry), samples, len(parts), extra)
    if not trainer.validates:
        return job

    shown = largest_validation(trainer, text_rows)
    if not trains:
        job = demand.Job(trainer.active_in["validation"], forward(shown), shown.rows(geometry), 1)
    larger = trains and shown.rows(geometry) > size.rows(geometry)
    frames, height, width = shown.shape
    return replace(job, predict=forward(shown) if larger else None, decoded_pixels=max(frames, 22) * height * width)
