"""Keyframes: a clip's first and last frames, shown to the model in the task fl2va, or only to a teacher."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from h3core.data.items import Item
from h3core.data.scan.shaping import keyframes
from h3core.data.scan.survey import Survey
from h3core.data.sources.entries import Entry
from h3core.data.sources.unused import some_of
from h3core.errors import ConfigError
from h3core.packing import Kind, condition_rows
from h3core.trainers.components import Component, Example, StepNeeds, derive_seed
from h3core.trainers.components.config import ComponentKeys

if TYPE_CHECKING:
    from h3core.trainers.basic import BasicTrainer


class Keyframes(Component):
    """Declares the keyframes that the dataset draws, and has them encoded for a step that needs `keyframes`."""

    stage = "condition"
    in_sampling = True
    changes_examples = False

    def __init__(self, shares: dict[str, float]) -> None:
        self.shares, self.for_teacher = shares, False

    @property
    def needs(self) -> StepNeeds:
        both: tuple[Kind, ...] = ("first", "last")
        return StepNeeds(conditions=both if self.for_teacher or "both" in self.shares else both[: bool(self.shares)])

    def setup(self, trainer: BasicTrainer, trainers: Sequence[BasicTrainer]) -> None:
        self.trainer, self.for_teacher = trainer, trainer.total_step_needs().keyframes

    def select_data(self, survey: Survey) -> Survey:
        if not self.for_teacher:
            return survey
        if (task := self.trainer.cfg.task) != "t2va":
            raise ConfigError("task", f"is {task}, but a teacher with keyframes is for a student of t2va.")
        items = [with_unshown_keyframes(item) for item in survey.train]
        if not any(item.conditions for item in items):
            raise ConfigError("dataset_name", "has no clip whose first and last frames a teacher could be shown.")
        if bare := list(dict.fromkeys(item.file for item in items if not item.conditions)):
            message = "No teacher can be shown keyframes of %s. They are trained toward their own data."
            self.trainer.logger.warning(message, some_of(bare))
        return replace(survey, train=items)


@dataclass(kw_only=True)
class KeyframeKeys(ComponentKeys):
    """`task` and `keyframes` are keys of the data, since the text is encoded together with the keyframes."""

    def components_from_keys(self) -> list[Component]:
        return [*super().components_from_keys(), Keyframes(dict(self.keyframe_shares()))]


def with_unshown_keyframes(item: Item) -> Item:
    """Give a clip its first and last frames as conditions that are never drawn. Stills and sound stay as they are."""
    if item.picture is None or item.cut.num_frames == 1:
        return item
    sources = keyframes(Entry(item.file, Path(item.path)), item, item.video_id)
    return replace(item, conditions=sources, keyframe_shares=(("both", 0.0), ("none", 1.0)))


def showing_keyframes(noised: Example, patch_size: tuple[int, int, int], blank: bool) -> Example:
    """Show the example's model those keyframes after all."""
    unshown = noised.sample.unshown
    if unshown is None or blank:
        raise ValueError("Keyframes are encoded only with a clip's caption, under StepNeeds(keyframes=True).")
    generator = torch.Generator().manual_seed(derive_seed(noised.sample.seed, "keyframes"))
    conditions = (*unshown.conditions, *noised.sample.conditions)  # those are guides
    return noised._replace(
        sample=replace(noised.sample, text=unshown.text, conditions=conditions),
        condition_rows=condition_rows(conditions, patch_size, generator),
    )
