"""A concept slider (arXiv 2311.12092): a LoRA whose strength, from -1 to 1, moves between two prompts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import mse_loss

from h3core import Clip, Sample
from h3core.sampling import Sampler
from h3core.trainers import REQUIRED, AudioVideoTrainer, SharedModules, StepNeeds, setting


class Slider(AudioVideoTrainer):
    """At strength s, learns the base's prediction plus s times the base's difference between the two prompts."""

    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        positive: str = setting(REQUIRED, "The prompt that strength 1 moves toward.")
        negative: str = setting(REQUIRED, "The prompt that strength -1 moves toward. Change only the attribute.")
        reach: float = setting(1.0, "Multiplies the difference.", above=0)
        validation_strengths: list[float] = setting(lambda: [-1.0, 0.0, 1.0], "Each prompt is sampled at each.")
        guidance_loss_scale: float = setting(1.0, "Always 1: the targets have guidance built in.", least=1, most=1)

    def prompts_to_encode(self) -> list[str]:
        return [self.cfg.positive, self.cfg.negative]

    def step_needs(self) -> StepNeeds:
        return StepNeeds(gradient_passes=2, no_grad_passes=3, base=True)

    def forward_step(self, batch: Sample, shared_modules: SharedModules) -> torch.Tensor:
        noised = self.add_noise(batch)
        with torch.no_grad(), self.frozen_base():
            neutral = self.predict(noised)
            positive = self.predict(noised, shared_modules.text(self.cfg.positive))
            negative = self.predict(noised, shared_modules.text(self.cfg.negative))
        losses = []
        for strength in (-1.0, 1.0):
            with self.transformer.activate(strength=strength):  # the backward pass remembers it
                moved = self.predict(noised)
            for velocity, base, more, less in zip(moved, neutral, positive, negative, strict=True):  # video, audio
                losses.append(mse_loss(velocity, base + strength * self.cfg.reach * (more - less)))
        return torch.stack(losses).mean()

    def batched_validation_forward(self, pipeline: Sampler, **kwargs: Any) -> tuple[list[str], list[Clip]]:
        titles, clips = [], []
        for strength in self.cfg.validation_strengths:
            with self.transformer.activate(strength=strength):
                more_titles, more_clips = super().batched_validation_forward(pipeline, **kwargs)
            titles += [f"strength {strength:+g}, {title}" for title in more_titles]
            clips += more_clips
        return titles, clips
