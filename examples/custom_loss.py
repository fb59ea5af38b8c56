"""A trainer with a config key and a loss of its own. `custom_loss.yaml` picks it by its import path."""

from dataclasses import dataclass

import torch

from h3core.trainers import AudioVideoTrainer, NoisedSample, setting


class MotionTrainer(AudioVideoTrainer):
    """Adds the error of the change from each latent frame to the next."""

    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        motion_weight: float = setting(0.5, "The weight of the motion loss.", least=0)

    def compute_loss(self, noised: NoisedSample, video: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        loss, frames = super().compute_loss(noised, video, audio), noised.sample.video.shape[1]
        if frames == 1 or not noised.sample.has_video:
            return loss
        miss = noised.video.residual(video).unflatten(0, (frames, -1))
        motion = self.ext_logs["motion_loss"] = miss.diff(dim=0).square().mean()
        weight: float = self.cfg.motion_weight
        return loss + weight * motion
