"""The order of samples: one endless stream that depends on the seed alone, of which each process takes its share."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

from h3core.data.dataset import Draw
from h3core.data.groups import members_by_group
from h3core.files import derive_seed

GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread over [0, 1) most evenly
CHECKED_GROUPS = 256
T = TypeVar("T")


def shuffled_units(groups: Sequence[int], repeats: Sequence[int]) -> list[list[int]]:
    """List what an epoch shuffles: each group once for every repeat, with the members that have that many."""
    units = []
    for indices in members_by_group(groups):
        turns_done = 0
        for turns in sorted({repeats[index] for index in indices}):
            units += [[index for index in indices if repeats[index] >= turns]] * (turns - turns_done)
            turns_done = turns
    return units


class StreamSampler(torch.utils.data.Sampler[list[Draw]]):
    """Yields this process's batches, beginning `position` samples into the stream."""

    def __init__(
        self,
        groups: Sequence[int],
        repeats: Sequence[int],
        *,
        seed: int,
        batch_size: int,
        batches_per_step: int = 1,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.units = shuffled_units(groups, repeats)
        self.epoch_length = sum(repeats)
        self.seed, self.batch_size, self.position = seed, batch_size, 0
        self.share = batch_size * batches_per_step
        self.rank, self.world_size = rank, world_size
        self.is_late = False

    def stream(self, start: int) -> Iterator[Draw]:
        first_epoch, skip = divmod(start, self.epoch_length)
        epochs = (
            random.Random(derive_seed(self.seed, "order", epoch)).sample(self.units, len(self.units))
            for epoch in itertools.count(first_epoch)
        )
        indices = (index for units in epochs for unit in units for index in unit)
        for position, index in enumerate(itertools.islice(indices, skip, None), start):
            yield Draw(index, derive_seed(self.seed, "sample", position), position * GOLDEN_RATIO % 1, self.is_late)

    def __iter__(self) -> Iterator[list[Draw]]:
        stream = self.stream(self.position)
        while True:
            step = list(itertools.islice(stream, self.share * self.world_size))
            for start in range(self.rank * self.share, (self.rank + 1) * self.share, self.batch_size):
                yield step[start : start + self.batch_size]


def spread(values: Sequence[T], most: int) -> list[T]:
    """Pick up to `most` of the values, evenly spaced."""
    count = min(most, len(values))
    return [values[index * len(values) // count] for index in range(count)]


class Swaps:
    """Says which positions of the stream are swapped for other samples: an evenly spaced `share` of them.

    If those would keep hitting the same member of each of the `shuffled_units`, they shift from epoch to epoch.
    """

    def __init__(self, share: float, units: Sequence[Sequence[int]]) -> None:
        self.share, self.epoch_length, self.shifts = share, sum(map(len, units)), False
        size = math.gcd(*map(len, units))
        turns = (range(member, CHECKED_GROUPS * size, size) for member in range(size))
        trained = [sum(self.number_at(position) is None for position in own) for own in turns]
        self.shifts = any(count < (1 - share) * CHECKED_GROUPS / 2 for count in trained)

    def number_at(self, position: int) -> int | None:
        """Count the swaps before this position. None if its own sample is not swapped."""
        shift = position // self.epoch_length * GOLDEN_RATIO % 1 if self.shifts else 0
        before = math.floor(position * self.share + shift)
        return before if math.floor((position + 1) * self.share + shift) > before else None
