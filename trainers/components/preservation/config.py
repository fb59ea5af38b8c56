"""A trainer's `preservation_` keys, which are the component's options."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from h3core.compat.config import ReleasedPreservationMembers
from h3core.config.schema import under
from h3core.errors import ConfigError
from h3core.trainers.components import Component, check_other_prompts
from h3core.trainers.components.config import ComponentKeys
from h3core.trainers.components.preservation.component import Preservation

OPTIONS = {option.name: option for option in fields(Preservation)}


def unset(name: str, note: str = "") -> Any:
    """Make the key of an option. It is None until it is set, since any of the keys turns preservation on."""
    option = OPTIONS[name]
    default = "" if option.default is None else f" Default: {option.default}{note}."
    return field(default=None, metadata=option.metadata | {"doc": option.metadata["doc"] + default})


@dataclass(kw_only=True)
class PreservationConfig(ComponentKeys, ReleasedPreservationMembers):
    preservation_share: float | None = unset("share", " if another key of this section is set, and otherwise 0")
    preservation_weight: float | None = unset("weight")
    preservation_prompts: list[str] = field(default_factory=list, metadata=OPTIONS["prompts"].metadata)
    preservation_class_word: str | None = unset("class_word")
    preservation_builtin_prompts: bool | None = unset("builtin_prompts")
    preservation_latents: Literal["generated", "own"] | None = unset("latents")
    preservation_num_inference_steps: int | None = unset("num_inference_steps")
    preservation_targets: Literal["predicted", "stored"] | None = unset("targets")
    preservation_resolution: tuple[int, int] | None = unset("resolution")
    preservation_num_frames: int | None = unset("num_frames")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_replaced(Preservation, {f"preservation_{name}": (None, []) for name in OPTIONS})
        for index, subject in enumerate(self.subjects):
            if subject.class_word is not None:
                with under(f"subjects.{index}.class_word"):
                    check_other_prompts(subject.class_word, self.trigger_words())
                    if not (self.preservation_from_keys() or getattr(self, "objectives", None)):
                        raise ConfigError("", "has no effect without preservation. Set preservation.share too.")
        for component in self.preservation_from_keys():
            try:
                component.check(self)
            except ConfigError as error:
                raise ConfigError(f"preservation_{error.key}" if error.key else component.key, error.problem) from None

    def preservation_from_keys(self) -> list[Preservation]:
        """Build the component, if any of these keys is set."""
        given = {name: value for name in OPTIONS if (value := getattr(self, f"preservation_{name}")) not in (None, [])}
        if not given:
            return []
        component = Preservation(**given)
        component.key = f"preservation_{next(iter(given))}"
        return [component]

    def components_from_keys(self) -> list[Component]:
        return [*super().components_from_keys(), *self.preservation_from_keys()]
