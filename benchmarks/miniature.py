"""How well the miniature follows its prompts: sampled, written as MP4, and read back by the scorer."""

from __future__ import annotations

import argparse
import random
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from h3core import Clip, sample
from h3core.mini import scorer, world
from h3core.reporting.pictures import frame_grid

ATTRIBUTES = ("colour", "shape", "motion", "pitch")


def generate(args: argparse.Namespace, scenes: list[world.Scene], num_frames: int, folder: Path) -> list[Clip]:
    """One trainer for each prompt, so that each has a seed of its own."""
    common = {"trainer_name": "audio_video", "dataset_name": str(folder), "resolution": world.SIZE}
    common |= {"num_frames": num_frames, "validation_num_inference_steps": args.steps}
    common |= {"validation_guidance_scales": [args.guidance]}
    trainers = [
        {**common, "validation_prompts": [scene.caption], "validation_seeds": [args.seed + index]}
        for index, scene in enumerate(scenes)
    ]
    config = {"pretrained_model_name_or_path": args.model, "output_dir": folder, "cache_dir": folder / "cache"}
    files = sample({**config, "lora": None, "trainers": trainers}, step=0)
    return [scorer.load_clip(file) for file in files if file.suffix == ".mp4"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--frames", type=int, nargs="+", default=[22, 39, 124])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--guidance", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a fresh one")
    parser.add_argument("--picture", type=Path, help="write a grid of the last length's first samples")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    scenes = [world.random_scene(rng) for _ in range(args.prompts)]
    print(f"seed {args.seed}, {args.prompts} prompts, {args.steps} steps, {torch.get_num_threads()} threads")
    print("| Frames | Colour | Shape | Motion | Pitch | In sync | In sync with another sample's sound |")
    for num_frames in args.frames:
        with tempfile.TemporaryDirectory() as folder:
            clips = generate(args, scenes, num_frames, Path(folder))
        readings = [scorer.read_clip(clip) for clip in clips]
        shares = [
            fmean(
                getattr(reading, name) == getattr(scene, name) for reading, scene in zip(readings, scenes, strict=True)
            )
            for name in ATTRIBUTES
        ]
        others = np.roll(np.arange(len(clips)), 1)
        shares.append(fmean(reading.in_sync for reading in readings))
        shares.append(
            fmean(scorer.read_clip(Clip(c.frames, clips[o].sound)).in_sync for c, o in zip(clips, others, strict=True))
        )
        print(f"| {num_frames} | " + " | ".join(f"{share:.0%}" for share in shares) + " |", flush=True)
        if args.picture:
            titles = [f"{scene.caption}: {reading}" for scene, reading in zip(scenes, readings, strict=True)]
            frame_grid(titles[:8], clips[:8], columns=11).save(args.picture)


if __name__ == "__main__":
    main()
