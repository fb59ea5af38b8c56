"""A trainer's batches, in an order that a resumed run continues."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from h3core.data.dataset import Sample
from h3core.data.groups import Group
from h3core.data.order import StreamSampler
from h3core.device import own_randomness
from h3core.errors import TrainingError
from h3core.geometry import Geometry


def stream_sampler_of(dataloader: Iterable[Any]) -> StreamSampler | None:
    """The sampler of a loader that `make_dataloader` made, or that was built on one's `batch_sampler`."""
    sampler = getattr(dataloader, "batch_sampler", None)
    return sampler if isinstance(sampler, StreamSampler) else None


def epochs(dataloader: Iterable[Any], device: torch.device, seed_of_epoch: Callable[[int], int]) -> Iterator[Any]:
    """Go through a loader of the user's own again and again, shuffled by the epoch's seed."""
    for epoch in itertools.count():
        with own_randomness(device, seed_of_epoch(epoch)):
            batches = iter(dataloader)
            first = list(itertools.islice(batches, 1))  # a DataLoader shuffles here
        if not first:
            raise TrainingError("its dataloader gives no batch")
        yield from itertools.chain(first, batches)


def split_batch(batch: Any) -> list[Any]:
    """What each `forward_step` call gets. Samples share no layout or noise level, so they run one after another."""
    if isinstance(batch, list) and all(isinstance(part, Sample | Group) for part in batch):
        return batch
    return [batch]


def samples_in(batch: Any) -> tuple[Sample, ...]:
    if isinstance(batch, Group):
        return batch
    return (batch,) if isinstance(batch, Sample) else ()


def size_of(batch: Any) -> Hashable:
    """Equal for batches that allocate alike. The caption's length is left out: it differs nearly every time."""
    return tuple(
        (sample.video.shape, *(condition.video.shape for condition in sample.conditions if condition.video is not None))
        for sample in samples_in(batch)
    )


def describe_batch(batch: Any, geometry: Geometry) -> str:
    """Name a batch for a message."""
    if batch is None:
        return "reading its data"
    names = [f"{sample.file} ({count_rows(sample, geometry):,} rows)" for sample in samples_in(batch)]
    return " and ".join(names) or "a batch of its own"


def count_rows(sample: Sample, geometry: Geometry) -> int:
    rows = len(sample.text.tags)
    for video, audio in [(sample.video, sample.audio), *((part.video, part.audio) for part in sample.conditions)]:
        if video is not None:
            rows += math.prod(video.shape[1:]) // math.prod(geometry.patch_size)
        if audio is not None:
            rows += 2 * audio.shape[-1]
    return rows
