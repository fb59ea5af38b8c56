"""What the methods in examples/research do to the miniature, beside the base model.

Each run and each result is kept in --work, so it goes on after an interruption.
"""

from __future__ import annotations

import argparse
import contextlib
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.quality import Figures, same_path, share
from examples import research
from examples.research import draw_data
from h3core import Clip, sample, train
from h3core.files import read_json, write_json
from h3core.mini import draw_scene, random_scene, scorer
from h3core.mini.world import Scene
from h3core.reporting.pictures import frame_grid

EXAMPLES = Path(research.__file__).absolute().parent
ATTRIBUTES = ("colour", "shape", "motion", "pitch")
COLOURS = ("red", "green", "blue", "yellow", "cyan", "white")
SHAPES = ("circle", "square", "triangle")


def scenes_for(seed: int, count: int = 16) -> list[Scene]:
    rng = random.Random(1000 + seed)  # not the training data's
    return [random_scene(rng) for _ in range(count)]


def trained(example: str, seed: int) -> Path:
    """The LoRA that an example's config exports."""
    overrides = [f"seed={seed}", f"output_dir=runs/{example}-{seed}", "report_to=[]"]
    return train(EXAMPLES / f"{example}.yaml", [*overrides, "trainers.0.validation_prompts=[]"]).loras["default"]


def generate(folder: Path, seed: int, prompts: Sequence[Any], loras: Sequence[Any] = (), **keys: Any) -> list[Clip]:
    """Sample the base model with `loras`. Each prompt has a trainer, and so a seed, of its own."""
    common = {"trainer_name": "audio_video", "dataset_name": "scenes", "resolution": 64, "num_frames": 22}
    common |= {"validation_num_inference_steps": 16, **keys}
    trainers = [
        common | {"validation_prompts": [prompt], "validation_seeds": [1000 * (seed + 1) + index]}
        for index, prompt in enumerate(prompts)
    ]
    config = {"pretrained_model_name_or_path": "mini", "output_dir": folder, "trainers": trainers}
    clips = [scorer.load_clip(file) for file in sample(config, step=0, loras=loras) if file.suffix == ".mp4"]
    frame_grid([""] * 8, clips[:8]).save(folder / "samples.png")
    return clips


def colours(folder: Path, seed: int, example: str | None, strength: float = 1.0) -> Figures:
    """The prompts name no colour."""
    scenes = scenes_for(seed)
    loras = [{"path": trained(example, seed), "scale": strength}] if example else []
    clips = generate(folder, seed, [scene.caption_without_look for scene in scenes], loras)
    readings = [scorer.read_clip(clip) for clip in clips]
    return {
        "Red": sum(reading.colour == "red" for reading in readings) / len(clips),
        "Blue": sum(reading.colour == "blue" for reading in readings) / len(clips),
        "Motion and pitch right": share(clips, scenes, "motion", "pitch"),
    }


def few_steps(folder: Path, seed: int, steps: int, distilled: bool = False) -> Figures:
    scenes = scenes_for(seed, 48)
    loras = [trained("distillation", seed)] if distilled else []
    prompts = [scene.caption for scene in scenes]
    clips = generate(folder, seed, prompts, loras, validation_num_inference_steps=steps + 1)
    figures = {name.title(): share(clips, scenes, name) for name in ATTRIBUTES}
    in_sync = sum(scorer.read_clip(clip).in_sync for clip in clips) / len(clips)
    return figures | {"All four": share(clips, scenes, *ATTRIBUTES), "In sync": in_sync}


def edit(folder: Path, seed: int, strength: float, passes: int, reused: float, guidance: float = 1.0) -> Figures:
    """Give clips a new colour and shape with the base model, in 10 steps, of which a share reuses the maps."""
    sources, rng, prompts, wanted = scenes_for(seed), random.Random(seed), [], []
    for index, source in enumerate(sources):
        path = Path("sources", f"{seed}-{index}.mp4")
        draw_scene(path, source, source.caption)
        colour = rng.choice([colour for colour in COLOURS if colour != source.colour])
        shape = rng.choice([shape for shape in SHAPES if shape != source.shape])
        wanted.append(replace(source, colour=colour, shape=shape))
        prompts.append({"prompt": wanted[-1].caption, "edit": path, "strength": strength, "inversion_passes": passes})
    keys: dict[str, Any] = {"trainer_name": "examples.research.fatezero:FateZero", "validation_num_inference_steps": 11}
    keys["validation_guidance_scales"] = [guidance]
    if reused:
        attention = {"type": "examples.research.fatezero:RememberedAttention", "share": reused}
        keys["validation_attn_config"] = {"attention": attention}
    edits = generate(folder, seed, prompts, **keys)[1::2]  # each follows its source
    return {
        "New colour": share(edits, wanted, "colour"),
        "New shape": share(edits, wanted, "shape"),
        "Same path": same_path(edits, sources),
    }


def follows(folder: Path, seed: int, with_module: bool) -> Figures:
    """Give the ControlNet example a white square on the path of each of 16 new scenes."""
    scenes, prompts = scenes_for(seed), []
    for index, scene in enumerate(scenes):
        draw_scene(path := folder / f"{index}.mp4", replace(scene, colour="white", shape="square"), sound=False)
        prompts.append({"prompt": scene.caption, "guides": [path]})
    run = trained("controlnet", seed).parent
    files = sample(run, prompts=prompts, step=None if with_module else 0, output_dir=folder / "samples")
    clips = [scorer.load_clip(file) for file in files if file.suffix == ".mp4"][1::2]  # each follows its source
    return {"Same path": same_path(clips, scenes), "Colour and shape": share(clips, scenes, "colour", "shape")}


TABLES: dict[str, dict[str, Callable[[Path, int], Figures]]] = {
    "colours": {
        "base": partial(colours, example=None),
        "DPO": partial(colours, example="dpo"),
        "DiffusionNFT": partial(colours, example="nft"),
        "slider at 1": partial(colours, example="slider"),
        "slider at -1": partial(colours, example="slider", strength=-1.0),
    },
    "paths": {"base": partial(follows, with_module=False), "side module": partial(follows, with_module=True)},
    "edits": {
        "whole inversion": partial(edit, strength=1.0, passes=1, reused=0),
        "whole inversion with maps": partial(edit, strength=1.0, passes=1, reused=0.5),
        "default inversion": partial(edit, strength=0.7, passes=3, reused=0),
        "default inversion with maps": partial(edit, strength=0.7, passes=3, reused=0.8),
        "guided": partial(edit, strength=1.0, passes=1, reused=0, guidance=4),
        "guided with maps": partial(edit, strength=1.0, passes=1, reused=0.5, guidance=4),
    },
    "steps": {
        "base in 4": partial(few_steps, steps=4),
        "student in 4": partial(few_steps, steps=4, distilled=True),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/examples"))
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(args.work):  # the configs name their data by relative paths
        draw_data.draw_pairs(Path("pairs"))
        draw_data.draw_scenes(Path("scenes"))
        draw_data.draw_paths(Path("paths"))
        draw_data.write_prompts(Path("prompts.txt"))
        for table in args.tables:
            for number, (row, measure) in enumerate(TABLES[table].items()):
                folder = Path(table, f"{row.replace(' ', '_')}-{args.seed}").absolute()
                if not (folder / "result.json").exists():
                    write_json(folder / "result.json", measure(folder, args.seed))
                figures = read_json(folder / "result.json")
                if number == 0:
                    print(f"\n| {table} | {' | '.join(figures)} |\n{'|---' * (1 + len(figures))}|")
                print(f"| {row} | {' | '.join(f'{value:.0%}' for value in figures.values())} |", flush=True)


if __name__ == "__main__":
    main()
