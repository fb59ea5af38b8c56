"""A trainer's batches, in an order that a resumed run continues."""

from __future__ import annotations

import atexit
import itertools
import math
import multiprocessing
import signal
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from multiprocessing import resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader

from h3core.data.dataset import LatentDataset, Sample
from h3core.data.groups import Group, GroupDataset
from h3core.data.order import StreamSampler
from h3core.device import own_randomness
from h3core.errors import TrainingError
from h3core.files import derive_seed
from h3core.geometry import Geometry
from h3core.trainers.basic import BasicTrainer

WORKERS: weakref.WeakSet[multiprocessing.process.BaseProcess] = weakref.WeakSet()


def make_dataloader(trainer: BasicTrainer, dataset: LatentDataset) -> DataLoader[Any]:
    drawn: LatentDataset | GroupDataset = dataset
    groups, repeats = (dataset.table.data.column(name).to_pylist() for name in ("group", "repeats"))
    if trainer.takes_groups:
        drawn = GroupDataset(dataset, trainer.shares_noise)
        groups, repeats = range(len(drawn)), drawn.repeats
    sampler = StreamSampler(
        groups,
        repeats,
        seed=trainer.cfg.seed or 0,
        batch_size=trainer.cfg.train_batch_size,
        batches_per_step=trainer.batches_per_step,
        rank=trainer.processes.data_rank,
        world_size=trainer.processes.data_size,
    )
    workers = trainer.cfg.dataloader_num_workers
    return DataLoader(
        drawn,
        batch_sampler=sampler,
        collate_fn=list,
        num_workers=workers,
        multiprocessing_context="spawn" if workers else None,
        worker_init_fn=ignore_ctrl_c,
        generator=torch.Generator(),
    )


def endless(trainer: BasicTrainer, is_late: bool) -> Iterator[Any]:
    """Go through the trainer's loader without end, from the place that the trainer has reached."""
    loader, device, rank = trainer.train_dataloader, trainer.accelerator.device, trainer.processes.data_rank
    if sampler := stream_sampler_of(loader):
        sampler.position, sampler.is_late = trainer.samples_seen, is_late
        with own_randomness(device):  # a DataLoader draws a seed here
            return start_iterating(loader)
    batches = epochs(loader, device, lambda epoch: derive_seed(trainer.cfg.seed, epoch, rank))
    return itertools.islice(batches, trainer.steps_taken * trainer.batches_per_step, None)


def stream_sampler_of(dataloader: Iterable[Any]) -> StreamSampler | None:
    """The sampler of a loader that `make_dataloader` made, or that was built on one's `batch_sampler`."""
    sampler = getattr(dataloader, "batch_sampler", None)
    return sampler if isinstance(sampler, StreamSampler) else None


def start_iterating(dataloader: Iterable[Any]) -> Iterator[Any]:
    """Start a loader whose workers outlive a signal to the whole job, so that the run can finish its step and save.

    They inherit the blocked signals. Nothing but SIGKILL ends them then, so they get that when this process exits.
    """
    if not getattr(dataloader, "num_workers", 0) or not hasattr(signal, "pthread_sigmask"):
        return iter(dataloader)
    resource_tracker.ensure_running()  # starting it would unblock them
    earlier = set(multiprocessing.active_children())
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        return iter(dataloader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        for worker in set(multiprocessing.active_children()) - earlier:
            WORKERS.add(worker)


@atexit.register
def kill_workers() -> None:
    if WORKERS and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch would report their death
    for worker in WORKERS:
        worker.kill()


def ignore_ctrl_c(worker: int) -> None:
    """Windows cannot block signals, and sends Ctrl-C to every process of the console."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def epochs(dataloader: Iterable[Any], device: torch.device, seed_of_epoch: Callable[[int], int]) -> Iterator[Any]:
    """Go through a loader of the user's own again and again, shuffled by the epoch's seed."""
    for epoch in itertools.count():
        with own_randomness(device, seed_of_epoch(epoch)):
            batches = start_iterating(dataloader)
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
    names = [
        f"{sample.file} ({len(sample.text.tags) + media_rows(sample, geometry):,} rows)" for sample in samples_in(batch)
    ]
    return " and ".join(names) or "a batch of its own"


def most_media_rows(batch: Any, geometry: Geometry) -> int | None:
    """None for a batch of the trainer's own."""
    return max((media_rows(sample, geometry) for sample in samples_in(batch)), default=None)


def media_rows(sample: Sample, geometry: Geometry) -> int:
    rows = 0
    for video, audio in [(sample.video, sample.audio), *((part.video, part.audio) for part in sample.conditions)]:
        if video is not None:
            rows += math.prod(video.shape[1:]) // math.prod(geometry.patch_size)
        if audio is not None:
            rows += 2 * audio.shape[-1]
    return rows
