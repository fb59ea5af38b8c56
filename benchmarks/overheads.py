"""What surrounds the step: peak memory while loading a sharded checkpoint, and the loop's share of a step."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from diffusers import MiniMaxH3Transformer3DModel

from benchmarks.processes import in_fresh_process
from benchmarks.step import CPU_MODEL, TEXT_ROWS
from h3core import Progress, train
from h3core.custom_modules.loading import Storage, empty_transformer, load_weights
from h3core.data.cache.columns import to_cells
from h3core.device import GIB, peak_memory_gib
from h3core.engine.planning.demand import total
from h3core.files import write_json
from h3core.trainers import AudioVideoTrainer, SharedModules
from h3core.weights.shards import write_shards
from h3core.weights.source import open_source

WIDE = {"num_layers": 3, "num_refiner_layers": 1}
CPU = torch.device("cpu")


def write_wide_checkpoint(folder: Path) -> None:
    noise = 0.02 * torch.randn(1_000_003)
    like = empty_transformer(WIDE, torch.bfloat16).state_dict()
    tensors = {
        name: noise.to(t.dtype).repeat(t.numel() // len(noise) + 1)[: t.numel()].view(t.shape)
        for name, t in like.items()
    }
    write_shards(folder, tensors, max_bytes=10**9)
    write_json(folder / "config.json", WIDE)


def load(folder: Path, storage: Storage) -> str:
    model, imports = empty_transformer(WIDE, torch.bfloat16), psutil.Process().memory_info().rss / GIB
    load_weights(model, open_source(folder), CPU, storage)
    shard = max(file.stat().st_size for file in folder.iterdir()) / GIB
    result, peak = total(model.parameters()) / GIB, peak_memory_gib(CPU) - imports
    return f"peak {peak:.2f} GiB; the result is {result:.2f} GiB and the largest shard {shard:.2f} GiB"


class Timed(AudioVideoTrainer):
    """Notes the time from the transformer's call to the end of the backward pass."""

    called: float

    def init_shared_modules(self, shared_modules: SharedModules) -> None:
        super().init_shared_modules(shared_modules)
        self.transformer.register_forward_pre_hook(lambda *_: setattr(self, "called", time.perf_counter()))

    def next_train_step(self, step: int) -> Any:
        (outcome,) = super().next_train_step(step)
        outcome.figures["model_s"] = time.perf_counter() - self.called
        return [outcome]


def loop_share(folder: Path, steps: int = 5) -> str:
    MiniMaxH3Transformer3DModel(**CPU_MODEL).save_pretrained(folder / "model" / "transformer")
    shapes = {
        "vae_latent": (24, 12, 24, 24),
        "audio_latent": (2, 32, 65),
        "text_embedding": (TEXT_ROWS, CPU_MODEL["text_dim"]),
    }
    row = {key: cell for name, shape in shapes.items() for key, cell in to_cells(name, torch.randn(shape)).items()}
    pq.write_table(pa.Table.from_pylist([row]), folder / "latents.parquet")
    trainer = {"trainer_name": "benchmarks.overheads:Timed", "dataset_name": folder / "latents.parquet"}
    trainer |= {"guidance_loss_scale": 1, "health_samples": 0}
    config: dict[str, Any] = {
        "pretrained_model_name_or_path": folder / "model",
        "output_dir": folder / "run",
        "cache_dir": folder / "cache",
    }
    config |= {"max_train_steps": steps, "lora": {"rank": 8}, "memory": {"keep": "attention"}, "trainers": [trainer]}
    seen: list[tuple[float, float]] = []

    def note(progress: Progress) -> None:
        seen.append((time.perf_counter(), progress.metrics["Timed/model_s"]))

    train(config, callback=note)
    whole, model = seen[-1][0] - seen[0][0], sum(seconds for _, seconds in seen[1:])
    return f"loop, data, optimizer and logging: {1 - model / whole:.1%} of a {whole / (steps - 1):.2f} s step"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_fresh_process(write_wide_checkpoint, folder / "wide")
        for label, storage in (("as stored", Storage()), ("AdaLN folded", Storage(fold_adaln=True))):
            print(f"3 blocks of real width, {label}: {in_fresh_process(load, folder / 'wide', storage)}", flush=True)
        print(loop_share(folder))


if __name__ == "__main__":
    main()
