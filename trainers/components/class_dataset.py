"""Class datasets, which show what the model should keep, and a trainer's key for them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from h3core.config.schema import setting
from h3core.errors import ConfigError
from h3core.trainers.components import Component, Consult, Example, Protection, StepNeeds
from h3core.trainers.components.config import ComponentKeys


class ClassDataset(Component):
    """Marks a trainer's data as a class dataset. Its metrics are then logged apart from those of the concept."""

    key = "prior_preservation"
    protection = Protection(has_class_dataset=True)
    changes_examples = False


@dataclass(frozen=True)
class BaseTarget(Component):
    """Train toward the frozen base's prediction, and not toward the data."""

    key = "prior_preservation"
    needs = StepNeeds(no_grad_passes=1, base=True)
    protection = Protection(has_base_target=True)

    def __call__(self, noised: Example, consult: Consult) -> Example:
        video, audio = consult(noised, base=True)
        return noised._replace(video=noised.video.toward(video), audio=noised.audio.toward(audio))


@dataclass(kw_only=True)
class ClassDatasetKeys(ComponentKeys):
    prior_preservation: Literal["data", "base"] | None = setting(
        None, "Makes this a class dataset. It is trained toward its own data, or toward the frozen base's prediction."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for component in self.configured_components() if self.prior_preservation else ():
            if component.protection.preserves:
                problem = "is for the trainer of the concept, and this one has a class dataset. Move it there."
                raise ConfigError(component.key, problem)

    def components_from_keys(self) -> list[Component]:
        return [*super().components_from_keys(), *([ClassDataset()] if self.prior_preservation else [])]

    def base_target_from_keys(self) -> list[BaseTarget]:
        """Build the target of a class dataset, if the key asks for the base's prediction."""
        return [BaseTarget()] if self.prior_preservation == "base" else []
