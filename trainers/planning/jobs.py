"""Hand the planner a run's steps: the flow trainer's own code, on a blank sample of the largest size."""

from __future__ import annotations

import heapq
import logging
import math
from dataclasses import fields, replace

import torch

from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.data.dataset import Sample, read_text
from h3core.device import GIB, own_randomness
from h3core.errors import ConfigError
from h3core.geometry import Geometry
from h3core.packing import Text
from h3core.trainers.assembly import Assembly
from h3core.trainers.audio_video import AudioVideoTrainer
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.planning import demand
from h3core.trainers.planning.planner import Plan, free_memory, make_plan

logger = logging.getLogger(__name__)

USUAL_TEXT_ROWS = 256
Shape = tuple[int, int, int]  # frames, height, width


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
    budget, host_budget = free_memory(device)
    if device.type == "cuda" and not for_gpu and (config.budget_gib or 0) * GIB > budget:
        logger.info("memory.budget_gib is more than this GPU has free for tensors. Using %.1f.", budget / GIB)
        config = replace(config, budget_gib=None)
    validates = any(trainer.validates for trainer in assembly.trainers)
    return make_plan(
        model,
        [
            job_of(trainer, model, text_rows, assembly.trains)
            for trainer in assembly.trainers
            if assembly.trains or trainer.validates
        ],
        config,
        assembly.storage,
        beside_model=own_weights + demand.training_state(trained.values(), run.optimizer),
        vae_bytes=demand.vae_bytes(assembly.model, assembly.dtype) if validates else 0,
        budgets=(budget, math.inf if free_host else host_budget),
    )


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


def has_own_step(trainer: BasicTrainer) -> bool:
    """A subclass's code is not run on fake samples: it may count them, or hold more passes than can be foreseen."""
    return any(
        getattr(type(trainer), name, None) is not getattr(AudioVideoTrainer, name)
        for name in ("forward_step", "predict")
    )


def job_of(trainer: BasicTrainer, model: ConfigurableH3Transformer, text_rows: int, trains: bool) -> demand.Job:
    cfg, shared = trainer.cfg, trainer.shared_modules
    geometry, items = shared.geometry, [*trainer.survey.train, *trainer.survey.held_out]
    shapes = {(item.cut.num_frames, item.cut.height, item.cut.width) for item in items} or {
        (cfg.num_frames, *cfg.resolution)
    }
    shape = max(shapes, key=lambda shape: geometry.media_rows(*shape))
    if items:  # the longest in bytes are, or are close to, the longest in tokens
        longest = heapq.nlargest(8, items, key=lambda item: max(len(caption.encode()) for caption in item.captions))
        text_rows = max(
            len(read_text(shared.cache, entry).tags) for item in longest for entry in shared.cache_keys.texts(item)
        )

    common = {field.name: getattr(cfg, field.name) for field in fields(BasicTrainer.TrainerConfig)}
    flow_config = replace(AudioVideoTrainer.TrainerConfig(**common), debug=False)
    flow = AudioVideoTrainer(
        trainer.accelerator, trainer.logger, model, flow_config, trainer.weight_dtype, trainer.index
    )
    flow.shared_modules = shared

    def step() -> None:
        loss = flow.forward_step(blank_sample(geometry, shape, text_rows), shared)
        flow.ext_logs.clear()
        if loss.requires_grad:
            loss.backward()

    job = demand.Job(
        trainer.active_in["training"],
        step,
        text_rows + geometry.media_rows(*shape),
        cfg.train_batch_size * trainer.batches_per_step,
    )
    if not trainer.validates:
        return job
    shown = (cfg.validation_num_frames or cfg.num_frames, *(cfg.validation_resolution or cfg.resolution))
    predict = torch.no_grad()(lambda: flow.predict(flow.add_noise(blank_sample(geometry, shown, text_rows))))
    if not trains:
        job = demand.Job(trainer.active_in["validation"], predict, text_rows + geometry.media_rows(*shown), 1)
    larger = trains and geometry.media_rows(*shown) > geometry.media_rows(*shape)
    return replace(job, predict=predict if larger else None, decoded_pixels=max(shown[0], 22) * shown[1] * shown[2])


def blank_sample(geometry: Geometry, shape: Shape, text_rows: int) -> Sample:
    frames, *sides = shape
    video = torch.zeros(
        geometry.video_channels, geometry.latent_frames(frames), *(side // geometry.spatial_ratio for side in sides)
    )
    audio = torch.zeros(2, geometry.audio_channels, geometry.audio_latents(frames))
    text = Text(torch.zeros(text_rows, geometry.text_dim), torch.ones(text_rows, dtype=torch.long))
    return Sample("", "", video, audio, text, has_audio=True, seed=0)
