"""What silent clips do to the miniature, and whether keyframes, references and inversion steer it. Over three seeds.

Each result is kept in --work, so it goes on after an interruption, and several processes can share it.
"""

from __future__ import annotations

import argparse
import itertools
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from h3core import Clip, sample, train
from h3core.cli import demo
from h3core.engine.config import given_values
from h3core.files import read_json, write_json, write_text
from h3core.media.write import wav_bytes, write_mp4
from h3core.mini import draw_clips, scorer, world
from h3core.mini.clips import CAPTION
from h3core.reporting.metrics import MetricsFile
from h3core.reporting.pictures import frame_grid

FRAMES, PROMPTS = 22, 16
Figures = dict[str, float]


def unprotected(folder: Path) -> dict[str, Any]:
    """A LoRA on the demo's clips with the default loss and no preservation: 500 steps of two samples."""
    config = given_values(demo.settings(folder)) | {"max_train_steps": 500, "checkpointing_steps": 250}
    config["lora"] = {"rank": 32, "target_modules": ["attn", "ff", "proj_in", "proj_out"]}
    config["optimizer"] = {"learning_rate": 2e-3, "adam_beta2": 0.99, "lr_scheduler": "cosine", "lr_warmup_steps": 10}
    trainer = config["trainers"][0] | {"train_batch_size": 2, "validation_interval": 500}
    trainer["validation_num_inference_steps"] = 20
    protection = ("guidance_loss_", "preservation_")
    return config | {"trainers": [{key: value for key, value in trainer.items() if not key.startswith(protection)}]}


def scenes_for(seed: int) -> list[world.Scene]:
    rng = random.Random(seed)
    return [world.random_scene(rng) for _ in range(PROMPTS)]


def draw(path: Path, scene: world.Scene) -> str:
    write_mp4(path, Clip(world.draw_frames(scene, FRAMES), world.draw_sound(scene, FRAMES)))
    write_text(path.with_suffix(".txt"), scene.caption)
    return str(path)


def generate(config: dict[str, Any], prompts: Sequence[Any], seed: int, step: int | None, **own: Any) -> list[Clip]:
    """One trainer for each prompt, so that each has a seed of its own."""
    common = config["trainers"][0] | own
    trainers = [
        common | {"validation_prompts": [prompt], "validation_seeds": [1000 * (seed + 1) + index]}
        for index, prompt in enumerate(prompts)
    ]
    files = sample(config | {"trainers": trainers}, step=step)
    return [scorer.load_clip(file) for file in files if file.suffix == ".mp4"]


def share(clips: Sequence[Clip], scenes: Sequence[world.Scene], *names: str) -> float:
    """Of the clips that show all these attributes of their scene."""
    pairs = zip(map(scorer.read_clip, clips), scenes, strict=True)
    return fmean(all(getattr(reading, name) == getattr(scene, name) for name in names) for reading, scene in pairs)


def learn_silently(folder: Path, seed: int, anchor: float) -> Figures:
    """The unprotected run on clips without sound. The drift is measured on unrelated clips."""
    config, scenes = unprotected(folder) | {"seed": seed, "report_to": []}, scenes_for(seed)
    draw_clips(folder / "clips", demo.CLIPS, num_frames=FRAMES, sound=False)
    for index, scene in enumerate(scenes[:6]):
        draw(folder / "unrelated" / f"{index}.mp4", scene)
    config["trainers"][0] |= {"validation_prompts": [], "health_samples": None, "audio_anchor_weight": anchor}
    config["trainers"][0]["holdout_dataset_name"] = folder / "unrelated"
    health = MetricsFile(train(config).output_dir / "validation" / "metrics.jsonl").read()[-1]
    clips = generate(config, [CAPTION] * PROMPTS + [s.caption for s in scenes], seed, None)
    frame_grid([""] * 8, clips[:2] + clips[-6:]).save(folder / "samples.png")
    return {
        "Concept": share(
            clips[:PROMPTS], [world.Scene(motion="sideways", **world.CONCEPT)] * PROMPTS, "colour", "shape"
        ),
        "Unrelated: pitch": share(clips[PROMPTS:], scenes, "pitch"),
        "Audio drift": health["audio_video/audio_drift"] or 0.0,
    }


def steer(folder: Path, seed: int, given: str) -> Figures:
    """The prompt names neither colour nor shape; beside a reference sound, no pitch either."""
    config, scenes, prompts = unprotected(folder), scenes_for(seed), []
    for index, scene in enumerate(scenes):
        frames, picture, sound = world.draw_frames(scene, FRAMES), folder / f"{index}.png", folder / f"{index}.wav"
        Image.fromarray(frames[-1 if given == "last_frame" else 0]).save(picture)
        sound.write_bytes(wav_bytes(world.draw_sound(replace(scene, phase=0), 6), world.SAMPLE_RATE))
        prompt: dict[str, Any] = {"prompt": scene.caption_without_look}
        if given == "references":
            prompt = {"prompt": f"a shape bounces {scene.motion}", "references": [picture, sound]}
        prompts.append(prompt | ({given: picture} if given.endswith("frame") else {}))
    clips = generate(config, prompts, seed, 0, task="ref2va" if given == "references" else "t2va")
    frame_grid([scene.caption for scene in scenes[:8]], clips[:8]).save(folder / "samples.png")
    figures = {name.title(): share(clips, scenes, name) for name in ("colour", "shape", "pitch")}
    return figures | {"Same path": same_path(clips, scenes)}


def edit(folder: Path, seed: int, strength: float, recolour: bool) -> Figures:
    config, sources, rng = unprotected(folder), scenes_for(seed), random.Random(seed)
    wanted = [
        replace(scene, colour=rng.choice(sorted(world.COLOURS.keys() - {scene.colour, "magenta"})))
        if recolour
        else scene
        for scene in sources
    ]
    prompts = [
        {"prompt": new.caption, "edit": draw(folder / f"{index}.mp4", old), "strength": strength}
        for index, (old, new) in enumerate(zip(sources, wanted, strict=True))
    ]
    clips = generate(config, prompts, seed, 0)  # each source as the VAE returns it, and then its edit
    frame_grid([scene.caption for pair in zip(sources, wanted, strict=True) for scene in pair][:8], clips[:8]).save(
        folder / "samples.png"
    )
    errors = [np.mean((a.frames / 255 - b.frames / 255) ** 2) for a, b in zip(clips[::2], clips[1::2], strict=True)]
    figures = {name.title(): share(clips[1::2], wanted, name) for name in ("colour", "shape", "pitch")}
    return figures | {"Same path": same_path(clips[1::2], sources), "PSNR (dB)": float(-10 * np.log10(np.mean(errors)))}


def same_path(clips: Sequence[Clip], scenes: Sequence[world.Scene], first_frame: int = 0) -> float:
    """The share of clips whose shape stays, on average, within one frame's travel of the scene's, from a frame on."""

    def path(frames: np.ndarray) -> np.ndarray:
        contrast = np.linalg.norm(frames - np.array(world.BACKGROUND), axis=-1)
        return np.array([scorer.corner_of(mask) for mask in contrast > 0.5 * np.percentile(contrast, 98)])

    misses = (path(clip.frames) - path(world.draw_frames(s, FRAMES)) for clip, s in zip(clips, scenes, strict=True))
    return fmean(bool(np.linalg.norm(miss[first_frame:], axis=1).mean() <= world.SPEED) for miss in misses)


TABLES: dict[str, dict[str, Callable[[Path, int], Figures]]] = {
    "silent": {
        "no anchor": partial(learn_silently, anchor=0),
        "anchor 1": partial(learn_silently, anchor=1),
    },
    "conditions": {
        given: partial(steer, given=given) for given in ("nothing", "first_frame", "last_frame", "references")
    },
    "inversion": {
        "same prompt, 0.7": partial(edit, strength=0.7, recolour=False),
        "new colour, 0.7": partial(edit, strength=0.7, recolour=True),
    },
}


def run_tables(description: str | None, work: Path, tables: dict[str, dict[str, Any]]) -> None:
    """Read the command line, and measure the tables that it asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=Path, default=work)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    tabulate({table: tables[table] for table in args.tables}, args.seeds, args.work)


def tabulate(tables: dict[str, dict[str, Callable[[Path, int], Figures]]], seeds: Sequence[int], work: Path) -> None:
    """Measure each row with each seed, unless `work` has that result, and print the tables."""

    def folder_of(table: str, row: str, seed: int) -> Path:
        return work.absolute() / table / f"{row.replace(',', '').replace(' ', '-')}-{seed}"

    for waits, table, seed in itertools.product((False, True), tables, seeds):
        for row, measure in tables[table].items():
            (folder := folder_of(table, row, seed)).mkdir(parents=True, exist_ok=True)
            try:
                with FileLock(folder / "lock", blocking=waits):
                    if not (folder / "result.json").exists():
                        write_json(folder / "result.json", figures := measure(folder, seed))
                        print(f"\n{table}, {row}, seed {seed}: {figures}", file=sys.stderr)
            except Timeout:
                continue

    for table, rows in tables.items():
        for number, row in enumerate(rows):
            results = [read_json(folder_of(table, row, seed) / "result.json") for seed in seeds]
            if number == 0:
                print(f"\n| {table} | {' | '.join(results[0])} |\n{'|---' * (1 + len(results[0]))}|")
            print(f"| {row} | {' | '.join(cell(name, [result[name] for result in results]) for name in results[0])} |")


def cell(name: str, values: list[float]) -> str:
    """The mean and the range."""
    scale, unit = (1, "") if "dB" in name else (100, "%")
    return f"{scale * fmean(values):.0f}{unit} ({scale * min(values):.0f}-{scale * max(values):.0f})"


if __name__ == "__main__":
    run_tables(__doc__, Path("build/quality"), TABLES)
