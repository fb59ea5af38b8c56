"""Processors and trainers as a user would write them, reached by import path."""

from dataclasses import dataclass

import torch

from h3core import Clip
from h3core.custom_modules import DenseAttention, MLPProcessor, PlainMLP
from h3core.trainers import AudioVideoTrainer, BasicTrainer, setting
from tests.support import random_inputs


class GatedAttention(DenseAttention):
    exact = False

    def __init__(self, start: float = 0.5):
        super().__init__()
        self.start = start

    def build(self, config):
        self.gate = torch.nn.Parameter(self.start + 0.1 * torch.randn(config.num_attention_heads, 1))

    def attend(self, query, key, value, layout):
        return super().attend(query, key, value, layout) * self.gate


class DropsTheTail(MLPProcessor):
    """Right whenever the length is a multiple of the chunk."""

    exact = True

    def __init__(self, piece: int = 43):
        super().__init__()
        self.piece = piece

    def forward(self, ff, hidden_states, layout):
        whole = hidden_states.shape[1] // self.piece * self.piece
        return torch.cat([ff(hidden_states[:, :whole]), 0 * hidden_states[:, whole:]], dim=1)


class DetachesInput(PlainMLP):
    def forward(self, ff, hidden_states, layout):
        return ff(hidden_states.detach())


class DetachesWeight(PlainMLP):
    def forward(self, ff, hidden_states, layout):
        return torch.nn.functional.linear(ff.net[0](hidden_states), ff.net[2].weight.detach())


class Recording(AudioVideoTrainer):
    seen = []

    def forward_step(self, batch, shared_modules):
        self.seen.append((self.name, self.global_step, batch))
        return super().forward_step(batch, shared_modules)


class Deafening(AudioVideoTrainer):
    """Teaches the model to ignore its prompt."""

    def forward_step(self, batch, shared_modules):
        noised = self.add_noise(batch)
        return (self.predict(noised)[0] - self.predict(noised, batch.blank)[0]).square().mean()


class Faulty(AudioVideoTrainer):
    @dataclass(kw_only=True)
    class TrainerConfig(AudioVideoTrainer.TrainerConfig):
        fault: str = setting("raise", "What goes wrong at step 2.")

    def forward_step(self, batch, shared_modules):
        loss = super().forward_step(batch, shared_modules)
        if self.global_step == 2 and self.cfg.fault == "raise":
            raise torch.OutOfMemoryError("tried to allocate 9 GiB")
        if self.global_step == 2 and self.cfg.fault == "gradient":
            return loss + (loss - loss.detach()).sqrt()
        return loss * float("nan") if self.global_step == 2 and self.cfg.fault == "loss" else loss

    def pipeline_forward(self, pipeline, **kwargs):
        if self.cfg.fault == "validation" and self.steps_taken < 2:
            raise RuntimeError("no picture today")
        return super().pipeline_forward(pipeline, **kwargs)


class FromScratch(BasicTrainer):
    """Its own data, loss and parameter."""

    uses_cache = False

    def configure(self):
        self.offset = torch.nn.Parameter(torch.randn(96))

    def init_shared_modules(self, shared_modules):
        shared_modules.load("inputs", random_inputs)

    def init_train_dataloader(self, shared_modules):
        self.train_dataloader = torch.utils.data.DataLoader(torch.arange(5.0), batch_size=1, shuffle=True)

    def forward_step(self, batch, shared_modules):
        self.ext_logs["target"] = batch
        video = self.transformer(**shared_modules["inputs"]).sample
        return (video + self.offset - batch + 0.1 * torch.randn(())).square().mean()

    def construct_pipeline(self, shared_modules, transformer):
        return None

    def pipeline_forward(self, pipeline, **kwargs):
        return Clip(torch.zeros(5, 32, 32, 3, dtype=torch.uint8).numpy())

    def batched_validation_forward(self, pipeline, **kwargs):
        return [kwargs["prompt"]], [self.pipeline_forward(pipeline)]


class Borrowing(AudioVideoTrainer):
    """Holds frozen shared modules beside a module of its own."""

    def configure(self):
        self.own = torch.nn.Linear(1, 1)

    def init_shared_modules(self, shared_modules):
        self.vae = shared_modules.vae
        self.teacher = shared_modules.load("teacher", lambda: torch.nn.BatchNorm1d(2).requires_grad_(False).eval())

    def forward_step(self, batch, shared_modules):
        self.ext_logs |= {"teacher_trains": self.teacher.training, "own_trains": self.own.training}
        self.ext_logs |= {"note": "text"} if self.cfg.debug else {}
        return super().forward_step(batch, shared_modules)
