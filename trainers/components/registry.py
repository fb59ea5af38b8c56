"""The built-in components: their names under `objectives`, and the keys of theirs that every trainer has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from h3core.config.schema import convert, find_object, parsed, typed_options, under
from h3core.errors import ConfigError
from h3core.trainers.components.audio_anchor import AudioAnchor
from h3core.trainers.components.class_dataset import BaseTarget
from h3core.trainers.components.config import ObjectiveSpec
from h3core.trainers.components.given_rows import GivenKeys
from h3core.trainers.components.guidance import GuidanceLoss
from h3core.trainers.components.guides import GuideKeys
from h3core.trainers.components.keyframes import KeyframeKeys
from h3core.trainers.components.preservation.component import Preservation
from h3core.trainers.components.preservation.config import PreservationConfig
from h3core.trainers.components.teacher import TeacherMatching
from h3core.trainers.late import LateKeys

NAMED: dict[str, Any] = {
    "guidance_loss": GuidanceLoss,
    "base_target": BaseTarget,
    "teacher_matching": TeacherMatching,
    "audio_anchor": AudioAnchor,
    "preservation": Preservation,
}


@dataclass(kw_only=True)
class BuiltInKeys(PreservationConfig, GivenKeys, GuideKeys, KeyframeKeys, LateKeys):
    """The components' keys that every trainer has."""


def read_objective(value: Any) -> ObjectiveSpec:
    """Read "audio_anchor", or {"type": "audio_anchor", "weight": 0.5}."""
    if isinstance(value, ObjectiveSpec):
        return value
    options = convert(dict, {"type": value} if isinstance(parsed(value), str) else value)
    with under("type"):
        if "type" not in options:
            raise ConfigError("", f"is required: {', '.join(NAMED)}, or package.module:Name.")
        name = convert(str, options.pop("type"))
        target = find_object(name, NAMED)
    if isinstance(target, type):
        options = typed_options(target, options)
    elif options:
        raise ConfigError(next(iter(options)), f"{name} takes no options. Make it a class to give it some.")
    spec = ObjectiveSpec(name, options, target)
    if not callable(spec.create()):  # the constructor checks the values
        raise ConfigError("type", f"{name} is no objective: it cannot be called with an example and `consult`.")
    return spec


def read_objectives(values: Any) -> list[ObjectiveSpec]:
    if not isinstance(values, list | tuple):
        raise ConfigError("", f"expected a list, got {values!r}. Put it in [brackets].")
    specs = []
    for index, value in enumerate(values):
        with under(index):
            specs.append(read_objective(value))
    return specs
