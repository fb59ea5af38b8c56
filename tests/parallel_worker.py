"""Run under torchrun: trains each config of a JSON list in turn, and notes what each process really held."""

import gc
import json
import os
import sys
from pathlib import Path

from torch.distributed.tensor import DTensor

from h3core import train
from h3core.trainers import AudioVideoTrainer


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


class Poisoned(AudioVideoTrainer):
    """Only one process sees the fault."""

    def forward_step(self, batch, shared_modules):
        loss = super().forward_step(batch, shared_modules)
        return loss * float("nan") if (self.global_step, self._current) == (2, 1) else loss


class Mortal(AudioVideoTrainer):
    def forward_step(self, batch, shared_modules):
        if self.accelerator.process_index == 1:
            os._exit(9)
        return super().forward_step(batch, shared_modules)


if __name__ == "__main__":
    for config in json.loads(Path(sys.argv[1]).read_text()):
        gc.freeze()  # as in conftest
        train(config)
