"""Find the best approximation of an update at a lower rank, which is its truncated singular value decomposition."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from h3core.errors import ConfigError
from h3core.weights.lora_file import Pair

NOISE = 1e-6  # singular values below this share of the largest are rounding, and are never kept
MOST_EXACT_SIDE = 1024  # a larger matrix gets a randomised decomposition, since a full one would take minutes
EXTRA_RANKS, POWER_STEPS = 32, 6


@dataclass(frozen=True)
class Target:
    """How much of each layer to keep: at most `rank`, and no more than the share `energy` of it needs."""

    rank: int | None = None
    energy: float | None = None

    def __post_init__(self) -> None:
        if self.rank is not None and self.rank < 1:
            raise ConfigError("--rank", f"must be at least 1, got {self.rank}.")
        if self.energy is not None and not 0 < self.energy <= 1:
            raise ConfigError("--energy", f"is a share above 0 and at most 1, such as 0.95. Got {self.energy:g}.")

    def __bool__(self) -> bool:
        return self.rank is not None or self.energy is not None

    def rank_for(self, values: torch.Tensor, whole: float) -> int:
        """Count the singular values to keep, of a matrix whose energy is `whole`."""
        rank = int((values > NOISE * values[0]).sum())
        if self.energy is not None:
            rank = min(rank, 1 + int((values.square().cumsum(0) < self.energy * whole).sum()))
        return min(rank, self.rank or rank)


@dataclass
class Errors:
    """Adds up how much the layers lose. An error is the size of what is lost, as a share of the size of the update."""

    energies: dict[str, tuple[float, float]] = field(default_factory=dict)  # by layer: what is lost, and the whole
    ranks: dict[str, int] = field(default_factory=dict)

    def add(self, name: str, lost: float, whole: float, rank: int | None = None) -> None:
        self.energies[name] = (max(0.0, lost), whole)
        if rank is not None:
            self.ranks[name] = rank

    @property
    def overall(self) -> float:
        lost, whole = (sum(pair[side] for pair in self.energies.values()) for side in (0, 1))
        return math.sqrt(lost / whole) if whole else 0.0

    @property
    def by_layer(self) -> dict[str, float]:
        energies = ((name, *self.energies[name]) for name in self.ranks)
        return {name: math.sqrt(lost / whole) if whole else 0.0 for name, lost, whole in energies}


class Truncation(NamedTuple):
    """A pair at a lower rank, as two small matrices: it is `up @ of_up` and `of_down @ down`, with a scale of 1."""

    of_down: torch.Tensor  # (new rank, rank)
    of_up: torch.Tensor  # (rank, new rank)
    lost: float
    whole: float


def energy_of(pair: Pair) -> float:
    """Sum the squares of an update without forming it."""
    down, up = pair.down.double(), pair.up.double()
    return max(0.0, pair.scale**2 * float(((up.T @ up) * (down @ down.T)).sum()))


def truncate(pair: Pair, target: Target) -> Truncation:
    """Decompose `scale * up @ down` through matrices of the rank's size alone.

    With up = Qu Ru and down = (Qd Rd)^T, the update has the singular values of Ru Rd^T = P S V^T. Its left and right
    vectors are `up Rd^T V / S` and `P^T Ru down / S`, and each side takes the root of S.
    """
    of_up, of_down = pair.scale * root_of(pair.up.double()), root_of(pair.down.double().T)
    left, values, right = torch.linalg.svd(of_up @ of_down.T)
    whole = float(values.square().sum())
    if not (rank := target.rank_for(values, whole)):  # a layer that has learned nothing; a rank of 0 would not load
        return Truncation(torch.eye(1, len(values), dtype=torch.float64), values.new_zeros(len(values), 1), 0.0, 0.0)
    roots = values[:rank].sqrt()
    new_down, new_up = left[:, :rank].T @ of_up / roots[:, None], pair.scale * of_down.T @ right[:rank].T / roots
    return Truncation(new_down, new_up, float(values[rank:].square().sum()), whole)


def root_of(tall: torch.Tensor) -> torch.Tensor:
    """Find a square R with R^T R = tall^T tall. It stands for the R of a QR decomposition, and is faster to get."""
    values, vectors = torch.linalg.eigh(tall.T @ tall)
    root: torch.Tensor = values.clamp(min=0).sqrt()[:, None] * vectors.T
    return root


def decompose(change: torch.Tensor, target: Target) -> tuple[Pair, float, float]:
    """Approximate a whole matrix by a pair. Also return the energy that this loses, and the whole energy."""
    assert target.rank
    if min(change.shape) <= max(MOST_EXACT_SIDE, target.rank + EXTRA_RANKS):
        left, values, right = torch.linalg.svd(change, full_matrices=False)
    else:
        left, values, columns = torch.svd_lowrank(change, q=target.rank + EXTRA_RANKS, niter=POWER_STEPS)
        right = columns.T
    whole = summed_squares(change)
    rank = max(1, target.rank_for(values.double(), whole))
    roots = values[:rank].sqrt()
    down, up = roots[:, None] * right[:rank], left[:, :rank] * roots
    return Pair(down.cpu(), up.cpu()), summed_squares(change.addmm_(up, down, alpha=-1)), whole


def summed_squares(tensor: torch.Tensor) -> float:
    """Sum by rows first. One sum over 10^8 float32 numbers would lose digits."""
    return float(torch.linalg.vector_norm(tensor, dim=-1).double().square().sum())
