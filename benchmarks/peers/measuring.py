"""Measure one trainer's step. These functions run in that trainer's own process."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.peers.contender import Contender
from benchmarks.peers.entries import ENTRIES
from benchmarks.peers.inputs import Inputs
from benchmarks.peers.lora import Gradients
from benchmarks.step import Job, own_seconds
from h3core.engine.planning.costs.meter import Meter


class Counts(NamedTuple):
    """What one step computes and needs. None of it depends on the clock."""

    loss: float
    gradients: Gradients
    flops: int
    peak_bytes: int


READY: dict[str, tuple[Inputs, Contender]] = {}  # what this process has built, by the entry's name


def start_process() -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    logging.disable(logging.WARNING)  # the trainers' advice is about real runs


def prepare(name: str, job: Job, folder: Path) -> Counts:
    """Build a trainer, and take two steps that also warm it up: one for its results, and one for its memory."""
    inputs = Inputs(job)
    contender = ENTRIES[name].build(inputs, folder)
    READY[name] = inputs, contender
    with inputs.same_noise(), Meter() as meter:
        loss = float(contender.step())
    gradients = contender.gradients(contender.model)
    contender.model.zero_grad()
    return Counts(loss, gradients, meter.flops, peak_bytes(contender.step, job.device))


def time_step(name: str) -> float:
    inputs, contender = READY[name]
    contender.model.zero_grad()
    return own_seconds(contender.step, inputs.job.device)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """Find the most that torch's allocator holds during a step, beyond what it held before, such as the weights."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in changes)))
