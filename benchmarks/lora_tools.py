"""Time `h3core lora resize` on random LoRAs of the released model's size, and read its peak memory.

Each line is the whole command in a process of its own, with its imports. The file has just been written, so it is
probably in the system's cache.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from diffusers import MiniMaxH3Transformer3DModel

from benchmarks.processes import in_fresh_process
from h3core.custom_modules.lora.adapters import PROJECTIONS, select
from h3core.weights.lora_file import FILE_DTYPES, Pair, write_comfyui_lora, write_diffusers_lora

CASES = [  # dialect, rank, dtype, and the flags of `resize`
    ("diffusers", 32, "float32", "--rank 16"),
    ("comfyui", 32, "float32", "--energy 0.9"),
    ("diffusers", 128, "bf16", "--rank 32"),
    ("comfyui", 64, "bf16", "--rank 64"),
]


def write_random(path: Path, dialect: str, rank: int, dtype: str) -> None:
    with torch.device("meta"):
        layers = dict(MiniMaxH3Transformer3DModel().named_modules())
    linears = {name: layer for name, layer in layers.items() if isinstance(layer, torch.nn.Linear)}
    lora, falling = {}, 0.01 / torch.arange(1, rank + 1).sqrt()
    for name in select(PROJECTIONS, linears):
        outputs, inputs = linears[name].weight.shape
        lora[name] = Pair(0.01 * torch.randn(rank, inputs), torch.randn(outputs, rank) * falling)
    (write_comfyui_lora if dialect == "comfyui" else write_diffusers_lora)(path, lora, {}, FILE_DTYPES[dtype])


def main() -> None:
    print("| File | Size | Flags | Seconds | Peak memory |\n|---|---|---|---|---|")
    for dialect, rank, dtype, flags in CASES:
        with tempfile.TemporaryDirectory() as folder:
            source, destination = Path(folder, "in.safetensors"), Path(folder, "out.safetensors")
            in_fresh_process(write_random, source, dialect, rank, dtype)
            command = [sys.executable, "-m", "h3core", "lora", "resize", str(source), str(destination), *flags.split()]
            began = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            assert status == 0
            cells = [f"{dialect}, rank {rank}, {dtype}", f"{source.stat().st_size / 2**30:.2f} GiB", f"`{flags}`"]
            cells += [f"{time.perf_counter() - began:.0f}", f"{usage.ru_maxrss / 2**20:.2f} GiB"]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
