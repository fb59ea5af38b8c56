"""python -m miniature [--work DIR] [--output DIR]

Rebuilds the miniature from nothing. Run it again after an interruption, and it goes on where it stopped.
"""

from __future__ import annotations

import argparse
import logging
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from h3core import train
from h3core.weights.pretrained import MINI_FOLDER
from h3core.weights.shards import read_tensors, write_tensors
from miniature import autoencoders, datasets, transformer
from miniature.scaffold import write_scaffold


def ship(base: Path, trained: list[Path], output: Path) -> None:
    """Large matrices are stored in bf16, to fit the wheel."""
    skip = shutil.ignore_patterns("transformer", "*.progress", "h3core.json")
    shutil.copytree(base, output, ignore=skip, dirs_exist_ok=True)
    for partition in trained:
        shutil.copytree(partition, output / partition.name, ignore=skip, dirs_exist_ok=True)
    for component in ("vae", "transformer", "transformer_ref"):
        for file in (output / component).glob("*.safetensors"):
            tensors, _ = read_tensors(file)
            write_tensors(
                file,
                {name: t.to(torch.bfloat16) if t.ndim == 2 and t.numel() > 2e4 else t for name, t in tensors.items()},
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/miniature"), help="for clips, caches and checkpoints")
    parser.add_argument("--output", type=Path, default=MINI_FOLDER, help="default: the shipped checkpoint")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("h3core").setLevel(logging.INFO)
    work, base = args.work, args.work / "base"
    stages: dict[str, Callable[[], object]] = {
        "scaffold": lambda: write_scaffold(base, transformer.WORDS, transformer.TEXT_DIM),
        "audio_vae": lambda: autoencoders.train_audio_vae(base / "audio_vae", steps=2000),
        "vae": lambda: autoencoders.train_video_vae(base / "vae", steps=3500),
        "clips": lambda: datasets.draw_datasets(work / "clips"),
        "untrained": lambda: transformer.write_untrained(base / "transformer"),
        **{name: partial(train, transformer.config_of(work, name)) for name in transformer.STAGES},
    }
    for name, stage in stages.items():
        if not (done := work / f"{name}.done").exists():
            print(f"Stage {name}", flush=True)
            stage()
            done.touch()
    ship(base, [transformer.result_of(work, name) for name in ("distil", "distil_ref")], args.output)
    print(f"The miniature is in {args.output}.")


if __name__ == "__main__":
    main()
