"""Groups of samples, such as pairs, that a trainer takes whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from h3core.data.dataset import Draw, LatentDataset, Sample
from h3core.data.items import Item
from h3core.data.scan.survey import Skipped, Survey
from h3core.files import derive_seed

__all__ = ["Group"]


class Group(tuple[Sample, ...]):
    """The samples of `pair_sampler_group_size` neighbouring files, in the dataset's order."""


def members_by_group(groups: Sequence[int]) -> list[list[int]]:
    """The positions in each group, given each position's group."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    return list(members.values())


def whole_groups(survey: Survey, size: int) -> Survey:
    """Leave out, by name, the rest of each group that lacks a member."""
    skipped = list(survey.skipped)

    def keep_whole(items: list[Item]) -> list[Item]:
        kept = set()
        for members in members_by_group([item.group for item in items]):
            if len(members) == size:
                kept.update(members)
                continue
            reason = f"its group has only {len(members)} of {size} members, and is left out whole; mend or add the rest"
            for item in (items[index] for index in members):
                where = f"from {item.cut.start:.2f} s on, " if item.cut.start else ""
                skipped.append(Skipped(item.file, where + reason))
        return [item for index, item in enumerate(items) if index in kept]

    return Survey(keep_whole(survey.train), keep_whole(survey.held_out), skipped)


class GroupDataset(torch.utils.data.Dataset[Group]):
    """A dataset's samples by groups. With `shared_noise` a group's members have one seed, and so one noise."""

    def __init__(self, dataset: LatentDataset, shared_noise: bool) -> None:
        self.dataset, self.shared_noise = dataset, shared_noise
        self.members = members_by_group(dataset.table.data.column("group").to_pylist())
        repeats = dataset.table.data.column("repeats").to_pylist()
        self.repeats = [max(repeats[index] for index in members) for members in self.members]

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, draw: Draw) -> Group:
        samples = []
        for place, index in enumerate(self.members[draw.item]):
            seed = draw.seed if self.shared_noise else derive_seed(draw.seed, place)
            samples.append(self.dataset[Draw(index, seed)])
        return Group(samples)
