"""The trainers, and the run that drives them."""

if __name__ != "h3core.trainers":  # a second name would load every class twice
    raise ImportError("Import this package as h3core.trainers, not as trainers.")

from h3core.config.schema import setting
from h3core.trainers.audio_video import AudioVideoTrainer
from h3core.trainers.basic import BasicTrainer
from h3core.trainers.config import RunConfig, load_config
from h3core.trainers.loop import Progress
from h3core.trainers.objectives import AudioAnchor, BaseTarget, Consult, GuidanceLoss, NoisedSample, Objective
from h3core.trainers.overfit import OverfitTrainer
from h3core.trainers.run import TrainResult, preprocess, sample, train
from h3core.trainers.shared import SharedModules
from h3core.trainers.video_only import VideoOnlyTrainer

__all__ = [
    "AudioAnchor",
    "AudioVideoTrainer",
    "BaseTarget",
    "BasicTrainer",
    "Consult",
    "GuidanceLoss",
    "NoisedSample",
    "Objective",
    "OverfitTrainer",
    "Progress",
    "RunConfig",
    "SharedModules",
    "TrainResult",
    "VideoOnlyTrainer",
    "load_config",
    "preprocess",
    "sample",
    "setting",
    "train",
]
