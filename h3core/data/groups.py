"""Groups of samples, such as pairs, that a trainer takes whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from h3core.data.dataset import Draw, LatentDataset, Sample
from h3core.files import derive_seed

__all__ = ["Group"]


class Group(tuple[Sample, ...]):
    """The samples of `pair_sampler_group_size` neighbouring files, in the dataset's order."""


def members_by_group(groups: Sequence[int]) -> list[list[int]]:
    """List the positions in each group, given each position's group."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    return list(members.values())


class GroupDataset(torch.utils.data.Dataset[Group]):
    """A dataset's samples by groups. With `shared_noise` a group's members have one seed, and so one noise."""

    def __init__(self, dataset: LatentDataset, shared_noise: bool) -> None:
        self.dataset, self.shared_noise = dataset, shared_noise
        groups, repeats = (dataset.table.data.column(name).to_pylist() for name in ("group", "repeats"))
        self.members = [[index for index in members if repeats[index]] for members in members_by_group(groups)]
        self.repeats = [max(repeats[index] for index in members) for members in self.members]

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, draw: Draw) -> Group:
        samples = []
        for place, index in enumerate(self.members[draw.item]):
            seed = draw.seed if self.shared_noise else derive_seed(draw.seed, place)
            samples.append(self.dataset[draw._replace(item=index, seed=seed)])
        return Group(samples)
