"""Trainers and objectives as a user would write them, reached by import path."""

import collections
import enum
import random
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from examples.from_scratch import PlainFlowTrainer
from h3core.trainers import AudioVideoTrainer, BasicTrainer, StepNeeds, setting

SEEN = []


class Mode(enum.Enum):
    SOFT = "soft"
    HARD = "hard"


class Early(AudioVideoTrainer):
    """Has the release's constructor, and uses its context in `configure`."""

    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        mode: Mode = setting(Mode.SOFT, "An enum.")
        notes: Path | None = setting(None, "A path.")

    def __init__(self, accelerator, logger, transformer, config, weight_dtype, index):
        super().__init__(accelerator, logger, transformer, config, weight_dtype, index)

    def configure(self):
        text_dim = self.shared_modules.geometry.text_dim
        SEEN.append((self.output_dir, self.batches_per_step, self.processes.data_size, text_dim))


class ThreePasses(AudioVideoTrainer):
    def compute_loss(self, noised, video, audio):
        more = sum(self.predict(noised)[0].square().mean() for _ in range(2))
        return super().compute_loss(noised, video, audio) + more


class UndeclaredThreePasses(ThreePasses):
    step_needs = BasicTrainer.step_needs


class DeclaredThreePasses(ThreePasses):
    def step_needs(self):
        return StepNeeds(gradient_passes=3, extra_gib=2**-7)

    def init_shared_modules(self, shared_modules):
        shared_modules.load("teacher", lambda: torch.zeros(2**23, dtype=torch.uint8))


@dataclass
class Weigh:
    factor: float = setting(1.0, "Of the video's loss.", above=0)
    needs = StepNeeds()

    def __call__(self, noised, consult):
        return noised._replace(video=replace(noised.video, weight=noised.video.weight * self.factor))


def mute(noised, consult):
    return noised._replace(audio=replace(noised.audio, weight=0.0))


class Composed(PlainFlowTrainer):
    """Straight on BasicTrainer."""

    def forward_step(self, batch, shared_modules):
        noised = self.apply_objectives(self.add_noise(batch))
        video, audio = self.predict(noised)
        return noised.video.weight * noised.video.error(video) + noised.audio.weight * noised.audio.error(audio)


class Pairs(AudioVideoTrainer):
    takes_groups = shares_noise = True

    def forward_step(self, batch, shared_modules):
        SEEN.append(batch)
        return sum(AudioVideoTrainer.forward_step(self, sample, shared_modules) for sample in batch)


class Collating(AudioVideoTrainer):
    def init_train_dataloader(self, shared_modules):
        loader = super().init_train_dataloader(shared_modules)
        return DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=tuple)

    def forward_step(self, batch, shared_modules):
        SEEN.append([(sample.file, sample.seed) for sample in batch])
        return super().forward_step(batch[0], shared_modules)


class Stateful(AudioVideoTrainer):
    """Its loss depends on all of its state."""

    def configure(self):
        self.head = torch.nn.Parameter(torch.ones(()))
        self.rng, self.array_rng = random.Random(1), np.random.default_rng(1)
        self.memory = {"losses": collections.deque(maxlen=2), 7: (np.float32(1), np.zeros(2)), "steps": set()}

    def get_extra_state(self):
        return self.rng.getstate(), self.array_rng.bit_generator.state, self.memory

    def set_extra_state(self, state):
        rng, self.array_rng.bit_generator.state, self.memory = state
        self.rng.setstate(rng)

    def forward_step(self, batch, shared_modules):
        loss = super().forward_step(batch, shared_modules)
        self.memory["losses"].append(loss.detach())
        self.memory[7][1][:] += self.array_rng.random(2)
        weight = self.rng.random() + sum(self.memory["losses"]) + self.memory[7][1].sum() + len(self.memory["steps"])
        return loss * weight * self.head

    def after_optimizer_step(self, step):
        self.memory["steps"].add(step)
        SEEN.append((self.name, step, self.head.item()))


class Unsavable(Stateful):
    def get_extra_state(self):
        return {"rng": self.rng}
