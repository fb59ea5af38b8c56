"""Preference training on pairs: Diffusion-DPO (arXiv 2311.12908) with the flow loss as its error."""

from dataclasses import dataclass

import torch
from torch.nn.functional import logsigmoid

from h3core import DataError, Sample
from h3core.trainers import AudioVideoTrainer, Group, SharedModules, StepNeeds, setting


class FlowDPO(AudioVideoTrainer):
    """Lowers the error on a pair's better clip, and raises it on the worse, both relative to the frozen base's."""

    takes_groups = True
    shares_noise = True  # so that the two errors differ by the clips alone
    uses_columns = ("rating",)

    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        beta: float = setting(20.0, "The higher, the nearer the model stays to the base.", above=0)
        pair_sampler_group_size: int = setting(2, "Always a pair.", least=2, most=2)
        guidance_loss_scale: float = setting(1.0, "Always 1: the base holds the guidance in place.", least=1, most=1)

    def step_needs(self) -> StepNeeds:
        return StepNeeds(gradient_passes=2, no_grad_passes=2, base=True)

    def forward_step(self, batch: Group, shared_modules: SharedModules) -> torch.Tensor:
        worse, better = sorted(batch, key=rating_of)
        if rating_of(worse) == rating_of(better):
            raise DataError(f"{worse.file} and {better.file} have the same rating. Remove the pair.")
        with torch.no_grad(), self.frozen_base():
            base_gap = self.flow_error(worse) - self.flow_error(better)
        margin = self.flow_error(worse) - self.flow_error(better) - base_gap
        self.ext_logs |= {"margin": margin, "accuracy": (margin > 0).float()}
        return -logsigmoid(self.cfg.beta * margin)

    def flow_error(self, sample: Sample) -> torch.Tensor:
        noised = self.apply_objectives(self.add_noise(sample))  # the same at each call: it follows from the seed
        return self.compute_loss(noised, *self.predict(noised))


def rating_of(sample: Sample) -> float:
    try:
        return float(sample.columns["rating"])
    except (KeyError, TypeError, ValueError):
        raise DataError(f"{sample.file} needs a number in the manifest's `rating` column.") from None
