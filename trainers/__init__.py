"""What a user subclasses or composes: the base class, the concrete trainers, and the components."""

if __name__ != "h3core.trainers":  # a second name would load every class twice
    raise ImportError("Import this package as h3core.trainers, not as trainers.")

from typing import TYPE_CHECKING, Any

import h3core
from h3core.compat.names import NoisedSample
from h3core.config.schema import REQUIRED, setting
from h3core.data.groups import Group
from h3core.trainers.audio_video import AudioVideoTrainer
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.components import Component, Consult, Example, Prediction, StepNeeds
from h3core.trainers.components.audio_anchor import AudioAnchor
from h3core.trainers.components.base import Objective
from h3core.trainers.components.class_dataset import BaseTarget
from h3core.trainers.components.guidance import GuidanceLoss
from h3core.trainers.components.preservation.component import Preservation
from h3core.trainers.components.teacher import TeacherMatching
from h3core.trainers.context import TrainerContext
from h3core.trainers.overfit import OverfitTrainer
from h3core.trainers.shared import SharedModules
from h3core.trainers.video_only import VideoOnlyTrainer

if TYPE_CHECKING:
    from h3core import Progress, RunConfig, TrainResult, load_config, preprocess, sample, train

__all__ = [
    "REQUIRED",
    "AudioAnchor",
    "AudioVideoTrainer",
    "BaseTarget",
    "BasicTrainer",
    "Component",
    "Consult",
    "Example",
    "Group",
    "GuidanceLoss",
    "NoisedSample",
    "Objective",
    "OverfitTrainer",
    "Prediction",
    "Preservation",
    "Progress",
    "RunConfig",
    "SharedModules",
    "StepNeeds",
    "TeacherMatching",
    "TrainResult",
    "TrainerContext",
    "VideoOnlyTrainer",
    "load_config",
    "preprocess",
    "sample",
    "setting",
    "train",
]


def __getattr__(name: str) -> Any:
    """The engine's public names are offered here too. They load on first use, since the engine imports this package."""
    if name in __all__:
        return getattr(h3core, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
