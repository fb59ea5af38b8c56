"""Reward fine-tuning by DiffusionNFT (arXiv 2509.16117). The dataset is prompts alone."""

import pkgutil
from dataclasses import dataclass, replace

import torch

from h3core import Sample
from h3core.flow import Noised
from h3core.trainers import REQUIRED, AudioVideoTrainer, SharedModules, StepNeeds, setting

BETA, OLD_DECAY, PULL = 0.1, 0.5, 0.01  # the step from the old copy, how slowly that follows, the pull to the base


class DiffusionNFT(AudioVideoTrainer):
    """Samples a group of clips with an older copy of the LoRA, and moves toward those with the higher rewards."""

    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        reward: str = setting(REQUIRED, "package.module:function. It gets a Clip and its prompt, and returns a number.")
        group: int = setting(6, "The clips that are sampled for each prompt.", least=2)
        steps: int = setting(10, "Their sampling steps.", least=1)
        guidance_loss_scale: float = setting(1.0, "Always 1: the old copy has guidance built in.", least=1, most=1)

    def step_needs(self) -> StepNeeds:
        clips, passes = self.cfg.group, self.cfg.steps + 2
        return StepNeeds(gradient_passes=clips, no_grad_passes=clips * passes, base=True, decodes=True)

    def init_shared_modules(self, shared_modules: SharedModules) -> None:
        self.reward = pkgutil.resolve_name(self.cfg.reward)
        self.lora = [weight.data for weight in self.transformer.parameters() if weight.requires_grad]
        self.old = [weight.clone() for weight in self.lora]

    def get_extra_state(self) -> list[torch.Tensor]:
        return self.old

    def set_extra_state(self, state: list[torch.Tensor]) -> None:
        self.old = [saved.to(weight) for saved, weight in zip(state, self.lora, strict=True)]

    def swap_with_old(self) -> None:
        for index, weight in enumerate(self.lora):
            self.old[index], _ = weight.clone(), weight.copy_(self.old[index])

    def after_optimizer_step(self, step: int) -> None:
        self.old = [weight.lerp(old, OLD_DECAY) for weight, old in zip(self.lora, self.old, strict=True)]

    def forward_step(self, batch: Sample, shared_modules: SharedModules) -> torch.Tensor:
        sampler, seeds = shared_modules.sampler(self.transformer), range(batch.seed, batch.seed + self.cfg.group)
        self.swap_with_old()
        clips = [sampler.denoise_like(replace(batch, seed=seed), self.cfg.steps + 1) for seed in seeds]
        group = [self.add_noise(replace(batch, **vars(clip), seed=-seeds[i])) for i, clip in enumerate(clips)]
        olds = [self.consult(noised) for noised in group]
        self.swap_with_old()
        rewards = torch.tensor([float(self.reward(sampler.decode(clip), batch.caption)) for clip in clips])
        shares = 0.5 + ((rewards - rewards.mean()) / (rewards.std() + 1e-6)).clamp(-5, 5) / 10
        self.ext_logs["reward"], losses = rewards.mean(), []
        for noised, old, share in zip(group, olds, shares.tolist(), strict=True):
            streams = (noised.video, noised.audio), self.consult(noised, base=True), self.predict(noised), old
            for stream, base, new, before in zip(*streams, strict=True):
                better, worse = miss(stream, before.lerp(new, BETA)), miss(stream, before.lerp(new, -BETA))
                losses.append(5 / BETA * worse.lerp(better, share) + PULL * (new - base).square().mean())
        return torch.stack(losses).mean()


def miss(stream: Noised, velocity: torch.Tensor) -> torch.Tensor:
    """The squared error of the clean sample that a velocity points at, over its mean size."""
    error = (1 - stream.time) * stream.residual(velocity)
    return error.square().mean() / error.detach().abs().mean().clamp(min=1e-5)
