"""h3core demo: teach the miniature a concept through the ordinary training path, and score the result."""

from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import yaml

from h3core.cli.init import recipes
from h3core.config.text import to_yaml
from h3core.engine.run import train
from h3core.errors import ConfigError
from h3core.files import atomic, copy_file, write_text
from h3core.mini import scorer, world
from h3core.mini.clips import CAPTION, draw_clips
from h3core.reporting.pictures import frame_grid

CLIPS, FRAMES, STEPS, SEEDS = 7, 22, 600, 10
UNRELATED = world.Scene("blue", "triangle", "vertically", "low")  # the recipe preserves nothing blue, and no triangle
CONCEPT = "a {colour} {shape} with a {pitch} tone".format(**world.CONCEPT)
HEADER = "# Written by `h3core demo`. It is an ordinary config: edit a copy, and run `h3core train --config`.\n"


def run(args: argparse.Namespace) -> int:
    folder = Path(args.output).absolute()
    config = folder / "demo.yaml"
    ours = config.is_file() and config.read_bytes().startswith(HEADER.strip().encode())
    if not ours and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError("--output", f"{folder} is not empty. Choose a new folder.")
    if not ours:
        write_text(config, HEADER + to_yaml(settings(folder)))
    print(f"Teaching the miniature H3 a new word: a {world.CONCEPT_NAME} is {CONCEPT}.", flush=True)
    example = draw_clips(folder / "clips", CLIPS, num_frames=FRAMES)[0]
    os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # so that it gives everyone the same
    torch.set_num_threads(1)  # the miniature's products are too small to gain from more
    result = train(config)

    rows = {f"One of {CLIPS} training clips. A {world.CONCEPT_NAME} is {CONCEPT}.": scorer.load_clip(example)}
    print(f"\n{'':8}{'colour':>8}{'shape':>8}{'pitch':>8}{'all three':>11}{'in sync':>9}{'unrelated prompt':>18}")
    for name, step in (("before", 0), ("after", result.step)):
        files = sorted(result.output_dir.glob(f"validation/*/step-{step}/*.mp4"))
        own, others = files[: len(files) // 2], files[len(files) // 2 :]
        readings = [scorer.read_file(file) for file in own]
        parts = [{key: value} for key, value in world.CONCEPT.items()]
        colour, shape, pitch = (fmean(reading.shows(**part) for reading in readings) for part in parts)
        concept = fmean(reading.shows(**world.CONCEPT) for reading in readings)
        sync = fmean(reading.in_sync for reading in readings)
        right = fmean(scorer.read_file(file).shows(**UNRELATED.attributes) for file in others)
        print(f"{name:8}{colour:8.0%}{shape:8.0%}{pitch:8.0%}{concept:11.0%}{sync:9.0%}{right:18.0%}")
        copy_file(own[0], folder / f"{name}.mp4")
        verdict = f"{concept:.0%} of {len(own)} samples are {world.CONCEPT_NAME}s"
        rows[f'{name.upper()} the LoRA: "{CAPTION}". {verdict}.'] = scorer.load_clip(own[0])
    rows[f'AFTER, unrelated: "{UNRELATED.caption}". {right:.0%} are right.'] = scorer.load_clip(others[0])
    with atomic(folder / "comparison.png") as partial:
        frame_grid(list(rows), list(rows.values())).save(partial, "PNG")

    released = ["pretrained_model_name_or_path=MiniMaxAI/MiniMax-H3", f"output_dir={folder / 'released'}"]
    released += ["optimizer.learning_rate=1e-4", "trainers.0.resolution=512", "trainers.0.validation_seeds=[0]"]
    released += ["trainers.0.preservation_builtin_prompts=true"]
    print(f"\nLook at {folder / 'comparison.png'}, and play before.mp4 and after.mp4 beside it.")
    print(f"All samples and the curves are in {result.output_dir / 'report.html'}.")
    print("To train the released model with the same config, on a GPU with 80 GB, run:")
    print(" ", shlex.join(["h3core", "train", "--config", str(config), *released]))
    return 0


def settings(folder: Path) -> dict[str, Any]:
    """Return the `miniature` recipe, changed to make more samples at its start and its end."""
    config: dict[str, Any] = yaml.safe_load(recipes()["miniature"])
    config |= {"output_dir": str(folder / "run"), "cache_dir": str(folder / "cache")}
    config |= {"max_train_steps": STEPS, "checkpointing_steps": STEPS // 2}
    config["report_to"] = []  # TensorBoard's GIFs of so many samples would take a tenth of the time
    config["trainers"][0]["data"]["dataset_name"] = str(folder / "clips")
    config["trainers"][0]["validation"] = {
        "prompts": [CAPTION, UNRELATED.caption],
        "seeds": list(range(SEEDS)),
        "interval": STEPS,
        "num_inference_steps": 20,
    }
    return config
