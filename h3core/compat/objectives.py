"""The released module `h3core.trainers.objectives`, whose classes are components now."""

from h3core.trainers import (
    AudioAnchor,
    BaseTarget,
    Consult,
    GuidanceLoss,
    NoisedSample,
    Objective,
    Prediction,
    TeacherMatching,
)

__all__ = [
    "AudioAnchor",
    "BaseTarget",
    "Consult",
    "GuidanceLoss",
    "NoisedSample",
    "Objective",
    "Prediction",
    "TeacherMatching",
]
