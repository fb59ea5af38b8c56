"""Few-step distillation by distribution matching (DMD2, arXiv 2405.14867, without its GAN loss)."""

from dataclasses import dataclass, replace
from itertools import islice

import torch

from h3core import Sample
from h3core.custom_modules import AttnConfig
from h3core.flow import Noised, add_noise
from h3core.trainers import AudioVideoTrainer, NoisedSample, SharedModules, StepNeeds, setting


class Critic(AudioVideoTrainer):
    """Learns the flow of the student's samples. The dataset gives only captions and sizes."""

    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        steps: int = setting(4, "The student's sampling steps.", least=1)
        guidance_loss_scale: float = setting(1.0, "Always 1: the base has guidance built in.", least=1, most=1)

    def step_needs(self) -> StepNeeds:
        return StepNeeds(gradient_passes=1, no_grad_passes=self.cfg.steps)

    def forward_step(self, batch: Sample, shared_modules: SharedModules) -> torch.Tensor:
        with torch.no_grad(), self.transformer.activate(AttnConfig(adapters=["default"])):
            noised = self.noised_student_sample(batch)
        return self.compute_loss(noised, *self.predict(noised))

    def noised_student_sample(self, batch: Sample) -> NoisedSample:
        """Take the student's first 0, 1, ... steps in turn, jump to a clean sample, and noise that afresh."""
        steps = self.shared_modules.sampler(self.transformer).examples(batch, self.cfg.steps + 1)
        state = next(islice(steps, self.steps_taken % self.cfg.steps, None))
        video, audio = state.video.target[None], state.audio.target[None]
        if torch.is_grad_enabled():  # the student needs the last step again, with gradient
            video, audio = self.predict(state)
        to = self.add_noise(batch)
        return to._replace(video=renoise(state.video, video, to.video), audio=renoise(state.audio, audio, to.audio))


class Student(Critic):
    """Moves its samples along the base's flow, and against the critic's."""

    def step_needs(self) -> StepNeeds:
        return StepNeeds(gradient_passes=1, no_grad_passes=self.cfg.steps + 2, base=True)

    def forward_step(self, batch: Sample, shared_modules: SharedModules) -> torch.Tensor:
        noised = self.noised_student_sample(batch)
        with torch.no_grad(), self.frozen_base():
            real = self.predict(noised)
        with torch.no_grad(), self.transformer.activate(AttnConfig(adapters=["critic"])):
            fake = self.predict(noised)
        losses = []
        for stream, toward, away in zip((noised.video, noised.audio), real, fake, strict=True):
            # `target` is the student's sample less the noise, and so carries the sample's gradient.
            push = (toward - away).cpu() / stream.residual(toward).detach().abs().mean().cpu()
            losses.append(stream.error(stream.target.detach() + push))
        return torch.stack(losses).sum()


def renoise(stream: Noised, velocity: torch.Tensor, to: Noised) -> Noised:
    clean = stream.clean(velocity).cpu()
    return replace(add_noise(clean, torch.tensor(1 - to.time), torch.default_generator), name=to.name)
