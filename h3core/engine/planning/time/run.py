"""Add up the hours of a whole run: training, validation, encoding and generating clips."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.data.items import Item, forms_by_clip
from h3core.data.sources.entries import Entry
from h3core.data.sources.listing import list_contents
from h3core.engine.planning.costs import vaes
from h3core.engine.planning.plan import Plan
from h3core.engine.planning.planner import Problem
from h3core.engine.planning.sizes import SampleSize, Shape, full_shape, shapes_by_config, swapped_size
from h3core.engine.planning.time.cards import GIGA, Rates, Speed
from h3core.engine.planning.time.estimate import ASSUMED_FILES, Hours, RunTime
from h3core.engine.planning.time.step import call_seconds
from h3core.engine.planning.workload import Workload
from h3core.engine.runner.validation_samples import passes_for
from h3core.errors import DataError
from h3core.evaluation.health import BANDS, health_sample_count
from h3core.evaluation.leak import LEAK_PROMPTS
from h3core.trainers.basic import BasicTrainer

HOUR = 3600
FLOAT32_SLOWDOWN = 4  # the VAE encodes in float32
TEXT_ENCODER_BYTES, DISK_BYTES = 48 * 2**30, 1 * GIGA  # all of it is read once, at about this rate


def run_time(problem: Problem, plan: Plan, speed: Speed, encoded: bool) -> RunTime:
    """Estimate how long the run takes. `encoded` says that the cache is full already."""
    blueprint = problem.blueprint
    counts = {trainer.name: count_samples(trainer) for trainer in blueprint.trainers}

    def hours_at(rates: Rates) -> Hours:
        assert problem.vae
        validation, encoding = 0.0, 0.0 if encoded else TEXT_ENCODER_BYTES / DISK_BYTES
        generation = 0.0
        for trainer in blueprint.trainers:
            workload = next(workload for workload in problem.workloads if workload.name == trainer.name)
            count = counts[trainer.name] or ASSUMED_FILES
            validation += validation_seconds(problem, plan, trainer, workload, count, rates)
            passes = sum(clips.passes for clips in plan.generations if clips.trainer == trainer.name)
            if passes:
                size = swapped_size(trainer, workload.size.text_rows) or workload.size
                generation += passes * forward_seconds(problem, plan, workload, size, rates)
            if trainer.uses_cache and not encoded:
                flops = sum(n * vaes.encoding_flops(problem.vae, shape) for shape, n in to_encode(trainer, count))
                encoding += FLOAT32_SLOWDOWN * flops / rates.flops
        training = blueprint.config.max_train_steps * plan.step_seconds(rates)
        return Hours(training / HOUR, validation / HOUR, encoding / HOUR, generation / HOUR)

    hours = (hours_at(speed.fastest), hours_at(speed.slowest))
    step_seconds = (plan.step_seconds(speed.fastest), plan.step_seconds(speed.slowest))
    return RunTime(speed, step_seconds, hours, encoded or all(counts.values()), blueprint.config.max_train_hours)


def to_encode(trainer: BasicTrainer, count: int) -> list[tuple[Shape, float]]:
    """List the shapes that the video VAE encodes, each with its number of items. `count` is the number of files."""
    if trainer.survey.train:
        return [(item.cut.shape, 1) for item in (*trainer.survey.train, *trainer.survey.held_out)]
    held_out = round(trainer.cfg.holdout_fraction * count)
    files: dict[Shape, float] = {}
    for shape, is_late, _ in shapes_by_config(trainer):  # the late ones come last
        files.setdefault(shape, min(count - held_out, (is_late and trainer.cfg.late_clips) or count))
    return [*files.items(), (full_shape(trainer), held_out)]


def count_samples(trainer: BasicTrainer) -> int | None:
    """Count the scanned items, or else the files that a local dataset lists. Nothing is decoded."""
    if trainer.survey.train:
        return len(forms_by_clip(trainer.survey.train)) + len(trainer.survey.held_out)
    return len(listed_parts(trainer)) or None


def listed_parts(trainer: BasicTrainer) -> Sequence[Entry | Item]:
    """List a local dataset's files and rows of latents. There are none if it is elsewhere, or cannot be read."""
    cfg, shared = trainer.cfg, trainer.shared_modules
    if not (trainer.uses_cache and os.path.exists(cfg.dataset_name)):
        return []
    try:
        return list_contents(cfg.dataset_name, cfg, shared.geometry, shared.cache).parts
    except DataError:  # the scan will name it
        return []


def forward_seconds(problem: Problem, plan: Plan, workload: Workload, size: SampleSize, rates: Rates) -> float:
    """Estimate the seconds of one pass without gradient, as sampling makes it."""
    plans = [BlockPlan("inputs", stream=block.stream) for block in plan.blocks]
    costs = problem.tracer.without_gradient(workload.validation_attn_config, size)
    return call_seconds(costs, plans, plan.demand.movable, rates, plan.pageable_share)


def validation_seconds(
    problem: Problem, plan: Plan, trainer: BasicTrainer, workload: Workload, samples: int, rates: Rates
) -> float:
    """Estimate the seconds of all of one trainer's validations."""
    cfg, steps = trainer.cfg, problem.blueprint.config.max_train_steps
    forward = partial(forward_seconds, problem, plan, workload, rates=rates)
    seconds = 0.0
    if workload.validation_size and problem.vae:
        prompts = len(cfg.validation_texts()) + (getattr(cfg, "validation_held_out", 0) or trainer.validates_with_data)
        request = cfg.validation_schedule() | {"guidance_scales": cfg.validation_guidance_scales}
        decoding = len(cfg.validation_guidance_scales) * vaes.decoding_flops(problem.vae, workload.validation_size)
        one = passes_for(request) * forward(workload.validation_size) + decoding / rates.flops
        seconds += prompts * len(cfg.validation_seeds) * one
    held_out = len(trainer.survey.held_out) or round(cfg.holdout_fraction * samples)
    measured = health_sample_count(cfg.health_samples, held_out, samples)
    if measured:
        leak = 0 if cfg.task == "ref2va" else len(cfg.health_prompts) or LEAK_PROMPTS
        size = workload.size
        if cfg.mixes_sizes and held_out:  # which stay at the full size
            size = max(size, replace(size, shape=full_shape(trainer)), key=lambda each: math.prod(each.shape))
        seconds += (measured * len(BANDS) * 2 + leak) * forward(size)
    return seconds * (1 + -(-steps // cfg.validation_interval))
