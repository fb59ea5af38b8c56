"""Time one block on the run's card: that chooses what is on `auto`, and tells how long the run will take."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from h3core.custom_modules.parallel.collectives import gather
from h3core.custom_modules.tuning import Tuning, TuningJob, measure_bandwidth, tune
from h3core.device import describe_device, release_memory
from h3core.engine.planning.demand import total
from h3core.engine.planning.sizes import Known, SampleSize, sample_sizes
from h3core.engine.planning.time.cards import Rates, Speed
from h3core.engine.planning.time.estimate import ASSUMED_FILES
from h3core.engine.planning.time.run import count_samples
from h3core.engine.planning.tracer import Tracer
from h3core.engine.stages.blueprint import Blueprint
from h3core.files import digest, read_json, write_json
from h3core.reporting.side_files import SideFiles
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.noise import NoiseConfig, noise_sample

logger = logging.getLogger(__name__)

RUN_FILE = "tuning.json"
TEXT_ROWS = 256
LONGEST_CAPTION = 512  # tokens, about; no size of sample has more lengths than that
SLOWEST, FASTEST = 0.85, 1.05  # of the block's measured rate, over a whole step


def is_measured(device: torch.device) -> bool:
    return device.type == "cuda"


def tuned(blueprint: Blueprint, known: Known) -> Blueprint:
    """Return the blueprint with its card's choices and speed. All processes take the first one's."""
    if not (is_measured(blueprint.device) and blueprint.trains):
        return blueprint
    found = None
    if blueprint.processes.rank == 0:
        try:
            found = measure(blueprint, known)
        except Exception as error:  # whatever the card or a user's processor raises, the defaults still work
            logger.warning("A block could not be timed (%.300r). Settings on auto use their defaults.", error)
        release_memory()
    found = gather(found)[0] if blueprint.processes.count > 1 else found
    if found is None:
        return blueprint
    tuning, speed = found
    logger.info("%s", tuning)
    return replace(blueprint, tuning=tuning, speed=speed)


def measure(blueprint: Blueprint, known: Known) -> tuple[Tuning, Speed]:
    geometry = blueprint.shared.geometry
    largest = {trainer: next(iter(sample_sizes(trainer, known, TEXT_ROWS))) for trainer in blueprint.trainers}
    trainer = max(largest, key=lambda trainer: largest[trainer].rows(geometry))
    size = replace(largest[trainer], text_rows=TEXT_ROWS)  # so that other captions find the same record
    job = job_for(blueprint, trainer, size)
    cached = blueprint.shared.cache.root / "tuning" / f"{job.key}.json"
    record = recorded_in_run(blueprint) or read_json(cached)
    tuning = Tuning.from_dict(record) if record else tune(job)
    if record is None:
        with SideFiles().writing(cached):
            write_json(cached, tuning.to_dict())

    model = replace(blueprint, tuning=tuning).stand_in
    costs = Tracer(model, blueprint.shared).one_pass(job.attn_config, size, with_gradient=True)
    # A resumed run's record may be of another size, to which a block's time is about proportional.
    seconds = tuning.timing.forward_backward * job.layout.num_rows / tuning.rows
    flops = costs.blocks[tuning.block_index][job.keep].flops / seconds
    # No more than a block's weights, which is what a run copies and what its plan has room for.
    rates = Rates(flops, flops, measure_bandwidth(blueprint.device, total(job.block.parameters())))
    return tuning, Speed(rates.scaled(SLOWEST), rates.scaled(FASTEST), tuning.device, measured=True)


def job_for(blueprint: Blueprint, trainer: BasicTrainer, size: SampleSize) -> TuningJob:
    shared, cfg = blueprint.shared, trainer.cfg
    noised = noise_sample(size.blank_sample(shared.geometry), shared, NoiseConfig())
    passes = cfg.steps_taken_by(blueprint.config.max_train_steps) * cfg.train_batch_size * trainer.batches_per_step
    shapes = {(item.cut.num_frames, item.cut.height, item.cut.width) for item in trainer.survey.train}
    captions = sum(len(item.captions) for item in trainer.survey.train) or count_samples(trainer) or ASSUMED_FILES
    return TuningJob(
        model=blueprint.stand_in,
        attn_config=replace(trainer.active_in["training"], routing=None),
        device=blueprint.device,
        layout=noised.pack(shared.geometry.patch_size, torch.device("meta"))["layout"],
        int8_products=blueprint.config.memory.int8_products,
        lengths=max(1, min(captions, passes, max(1, len(shapes)) * LONGEST_CAPTION)),
        passes=max(1, passes),
    )


def question_of(blueprint: Blueprint) -> str:
    """Hash what a run's record depends on: the card, and what the config leaves to it."""
    config = blueprint.config
    processors = [[spec.to_plain() for spec in trainer.attn_config.specs()] for trainer in config.trainers]
    return digest(describe_device(blueprint.device), config.memory.int8_products, config.memory.quantize, processors)


def recorded_in_run(blueprint: Blueprint) -> Any:
    """Read the run's own record. A resumed run keeps its choices, since int8 products change its results."""
    saved = read_json(Path(blueprint.config.output_dir, RUN_FILE))
    is_current = isinstance(saved, dict) and saved.get("question") == question_of(blueprint)
    return saved.get("tuning") if is_current else None


def record_in_run(blueprint: Blueprint) -> None:
    if blueprint.tuning:
        record = {"question": question_of(blueprint), "tuning": blueprint.tuning.to_dict()}
        write_json(Path(blueprint.config.output_dir, RUN_FILE), record)
