"""Flow matching on the picture alone."""

from __future__ import annotations

from dataclasses import dataclass

from h3core.config.schema import setting
from h3core.errors import ConfigError
from h3core.trainers.audio_video import AudioVideoTrainer


class VideoOnlyTrainer(AudioVideoTrainer):
    """Flow matching on the picture alone. The sound, or silence, is context: inference always has audio rows."""

    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        audio_loss_weight: float = setting(0.0, "The weight of the audio loss. It must be 0 for this trainer.")

    def validate_trainer_config(self) -> None:
        if self.cfg.audio_loss_weight:
            raise ConfigError("audio_loss_weight", "video_only has no audio loss. Remove it, or use audio_video.")
