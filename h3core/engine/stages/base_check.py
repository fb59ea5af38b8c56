"""Notice broken base weights before hours are spent on them. Training on them lowers the loss all the same."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

import torch

from h3core.custom_modules import AttnConfig
from h3core.custom_modules.checks.qkv_order import read_in_order
from h3core.custom_modules.parallel.collectives import largest
from h3core.data.dataset import LatentDataset, Sample
from h3core.data.order import spread
from h3core.device import own_randomness, release_memory
from h3core.engine.stages.blueprint import Blueprint
from h3core.engine.stages.loading import LoadedModel
from h3core.errors import CheckpointError
from h3core.evaluation.health import counting_passes
from h3core.reporting.console import loudly
from h3core.sampling import predict_plainly
from h3core.trainers.noise import NoiseConfig, noise_sample
from h3core.weights import kinds
from h3core.weights.damage import describe_unfinished, describe_zeros
from h3core.weights.native import Qkv
from h3core.weights.remote import find_local
from h3core.weights.shards import Shards, open_weights

logger = logging.getLogger(__name__)

SAMPLES = 3
LEVELS = (0.2, 0.5, 1.0)  # base noise levels. A good model does well at one of them at least, and a broken one at none
# The limits are shares of the loss that predicting zero has. docs/benchmarks.md has the cases that they separate.
LITTLE_BETTER = 0.85  # for the mean of picture and sound
NO_BETTER = 0.95  # for either by itself
CLEARLY_GOOD = 0.5  # the other QKV order cannot be much better than this, so it is not tried
MUCH_BETTER = 2 / 3  # of the loss in the order that was read
DOWNLOAD_AGAIN = "Download it again."


class Shares(NamedTuple):
    """A model's losses, as shares of those of predicting zero."""

    video: float
    audio: float

    @property
    def mean(self) -> float:
        return (self.video + self.audio) / 2

    @property
    def are_poor(self) -> bool:
        return self.mean > LITTLE_BETTER or max(self) > NO_BETTER

    def __str__(self) -> str:
        return f"{self.video:.0%} for the picture and {self.audio:.0%} for the sound"


class BaseLoss(NamedTuple):
    shares: Shares
    other_order: Qkv | None = None  # if that was tried
    other_shares: Shares = Shares(math.inf, math.inf)


def check_encoder_files(blueprint: Blueprint) -> list[str]:
    """Log and return a warning for each of the encoders' files on this machine that is damaged."""
    model, warnings = blueprint.model, []
    for component in kinds.COMPONENTS if blueprint.config.check_base and blueprint.processes.rank == 0 else ():
        if model.has_local_weights(component):
            name = model.single_files.get(component)
            path = find_local(name) if name else model.folder(component)
            try:
                warnings += damage_in(open_weights(path)) if path else []
            except CheckpointError:  # a full cache does not need it, and otherwise loading it says what is wrong
                continue
    return announced(warnings)


def check_transformer(loaded: LoadedModel) -> list[str]:
    """Log and return the signs that the loaded transformer is broken. All processes call this together."""
    blueprint = loaded.blueprint
    if not blueprint.config.check_base:
        return []
    warnings = damage_in(loaded.source.shards) if blueprint.processes.rank == 0 else []
    loss = measure_base(loaded)
    if loss is not None:
        logger.info("Compared with predicting zero, the base model's loss is %s.", loss.shares)
        warnings = [*loss_warnings(loss, loaded), *warnings]
    return announced(warnings)


def announced(warnings: list[str]) -> list[str]:
    if warnings:
        logger.warning("%s", loudly("THE BASE MODEL LOOKS BROKEN. Stop this run, unless you expect this.", *warnings))
    return [f"The base model looks broken. {warning}" for warning in warnings]


def damage_in(shards: Shards) -> list[str]:
    found = [*map(describe_unfinished, dict.fromkeys(shards.files.values())), describe_zeros(shards)]
    return [f"{problem} {DOWNLOAD_AGAIN}" for problem in found if problem]


def loss_warnings(loss: BaseLoss, loaded: LoadedModel) -> list[str]:
    path, order = loaded.source.path, loaded.source.qkv
    measured = f"Compared with predicting zero, the loss of {path} on the training data is {loss.shares}."
    if loss.other_shares.mean < min(MUCH_BETTER * loss.shares.mean, LITTLE_BETTER):
        return [
            f"{measured} Its QKV rows were read as {order}. As {loss.other_order}, it is {loss.other_shares}. "
            f"Set `transformer_qkv: {loss.other_order}`, and choose a new output_dir."
        ]
    if not loss.shares.are_poor:
        return []
    tried = " The other QKV order does not help." if loss.other_order else ""
    return [
        f"{measured}{tried} The likely causes are an unfinished or damaged download, a file that was converted or "
        "merged wrongly, a VAE or text encoder that is not this model's, and data unlike anything that the model "
        "knows. Compare the files' SHA-256 with the published ones."
    ]


def measure_base(loaded: LoadedModel) -> BaseLoss | None:
    """Measure the base's loss on a few training samples, without adapters. None if no trainer has cached samples."""
    blueprint, order = loaded.blueprint, loaded.source.qkv
    items = [item for trainer in blueprint.trainers for item in trainer.survey.train if item.path]
    items = [replace(item, guides=(), guide_draws=()) for item in items]  # the base has not learned to follow them
    items = spread([item for item in items if item.has_video] or items, SAMPLES)
    if not items:
        return None
    dataset = LatentDataset(items, blueprint.shared.cache_keys)
    samples = [dataset[index] for index in range(len(dataset))]
    transformer = blueprint.transformer
    with own_randomness(blueprint.device), transformer.activate(AttnConfig(mlp="chunked", adapters=())):
        loss = BaseLoss(lowest_shares(blueprint, samples))
        if order and loss.shares.mean > CLEARLY_GOOD:
            (other,) = set(get_args(Qkv)) - {order}
            with read_in_order(transformer, order, other):
                loss = BaseLoss(loss.shares, other, lowest_shares(blueprint, samples))
    if blueprint.device.type != "cpu":
        release_memory()
    return loss


def lowest_shares(blueprint: Blueprint, samples: Sequence[Sample]) -> Shares:
    """Find each stream's lowest share over the samples and noise levels. It is the same on every process."""
    with counting_passes(blueprint.transformer, "Checking the base", len(LEVELS) * len(samples)):
        seeded = [replace(sample, seed=seed, mask=None) for seed, sample in enumerate(samples)]
        shares = torch.stack([shares_at(blueprint, sample, level) for sample in seeded for level in LEVELS])
    return Shares(*largest(shares.nan_to_num(math.inf, math.inf).amin(dim=0).tolist()))


@torch.no_grad()
def shares_at(blueprint: Blueprint, sample: Sample, level: float) -> torch.Tensor:
    """Measure the picture's and the sound's share. Silence and the black picture beside sound alone count too."""
    noised = noise_sample(sample, blueprint.shared, NoiseConfig(), level)
    predicted = predict_plainly(blueprint.transformer, blueprint.shared.geometry, noised)
    streams = zip((noised.video, noised.audio), predicted, strict=True)
    shares = [stream.error(prediction) / stream.error(torch.zeros_like(prediction)) for stream, prediction in streams]
    return torch.stack(shares)
