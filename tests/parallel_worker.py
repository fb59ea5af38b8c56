"""Trains each config of a JSON list in turn, and notes what each process really held.

Run it under torchrun, or give the number of processes to start.
"""

import gc
import itertools
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.tensor import DTensor

from h3core import train
from h3core.engine import loop
from h3core.trainers import AudioVideoTrainer


def inverted(frames):
    return 255 - frames


class Watched(AudioVideoTrainer):
    def forward_step(self, batch, shared_modules):
        if self.global_step == self.cfg.max_train_steps:
            block = self.transformer.transformer_blocks[0]
            weight = next(w for name, w in block.ff.net[2].named_parameters() if "lora" not in name)
            held = {"weight_rows": len(weight.to_local() if isinstance(weight, DTensor) else weight)}
            held |= {"world": self.accelerator.num_processes, "seed": batch.seed}
            hook = block.register_forward_pre_hook(lambda _, inputs: held.update(rows=inputs[0].shape[1]))
            self.consult(self.add_noise(batch))
            hook.remove()
            (self.output_dir / f"held-{self.accelerator.process_index}.json").write_text(json.dumps(held))
        return super().forward_step(batch, shared_modules)

    def construct_pipeline(self, shared_modules, transformer):
        self.sampled = []
        return super().construct_pipeline(shared_modules, transformer)

    def pipeline_forward(self, pipeline, **kwargs):
        self.sampled.append(kwargs["prompt"])
        self.output_dir.mkdir(exist_ok=True)
        (self.output_dir / f"sampled-{self.accelerator.process_index}.json").write_text(json.dumps(self.sampled))
        return super().pipeline_forward(pipeline, **kwargs)


class Flaky(AudioVideoTrainer):
    def pipeline_forward(self, pipeline, **kwargs):
        clip = super().pipeline_forward(pipeline, **kwargs)
        if (self.accelerator.process_index, self.global_step) == (1, 0):
            raise torch.OutOfMemoryError("simulated")
        return clip


class FailsInPass(AudioVideoTrainer):
    def construct_pipeline(self, shared_modules, transformer):
        def fail(*_):
            raise torch.OutOfMemoryError("simulated")

        if self.accelerator.process_index == 1 and self.global_step:
            transformer.transformer_blocks[0].register_forward_hook(fail)
        return super().construct_pipeline(shared_modules, transformer)


class Poisoned(AudioVideoTrainer):
    """Only one process sees the fault."""

    def forward_step(self, batch, shared_modules):
        loss = super().forward_step(batch, shared_modules)
        return loss * float("nan") if (self.global_step, self._runner.place) == (2, 1) else loss


class Mortal(AudioVideoTrainer):
    def forward_step(self, batch, shared_modules):
        if self.accelerator.process_index == 1:
            os._exit(9)
        return super().forward_step(batch, shared_modules)


class Starved(AudioVideoTrainer):
    """One process cannot read its data for step 2."""

    def make_dataloader(self, dataset):
        yield from itertools.islice(super().make_dataloader(dataset), 1 if self.accelerator.process_index else None)
        raise OSError("the share is gone")


def step_without_objects(training, step, train_step=loop.train_step):
    with mock.patch("torch.distributed.all_gather_object", side_effect=AssertionError("a step sent a Python object")):
        return train_step(training, step)


def train_all(path):
    loop.train_step = step_without_objects
    for config in json.loads(path.read_text()):
        gc.freeze()  # as in conftest
        train(config)


def train_as(rank, path):
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    with path.with_name(f"rank-{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 2)
    train_all(path)


def start_ranks(count, path):
    """Forked where the system can, which spares each the imports."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ranks = [context.Process(target=train_as, args=(rank, path)) for rank in range(count)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + 600
    for rank in ranks:
        rank.join(max(0, deadline - time.monotonic()))
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    assert None not in codes, "a process hangs"
    path.with_name("codes.json").write_text(json.dumps(codes))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        start_ranks(int(sys.argv[2]), Path(sys.argv[1]))
    else:
        train_all(Path(sys.argv[1]))
