"""h3core demo: teach the miniature a concept through the ordinary training path, and score the result."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from h3core.config.text import to_yaml
from h3core.engine.run import train
from h3core.errors import ConfigError
from h3core.files import write_text
from h3core.mini import scorer, world
from h3core.mini.clips import CAPTION, draw_clips
from h3core.reporting.pictures import frame_grid

CLIPS, FRAMES, STEPS, SEEDS = 7, 22, 500, 20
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
    result = train(config)

    rows = {f"One of {CLIPS} training clips. A {world.CONCEPT_NAME} is {CONCEPT}.": scorer.load_clip(example)}
    print(f"\n{'':8}{'colour':>8}{'shape':>8}{'pitch':>8}{'all three':>11}{'in sync':>9}")
    for name, step in (("before", 0), ("after", result.step)):
        files = sorted(result.output_dir.glob(f"validation/*/step-{step}/*.mp4"))
        readings = [scorer.read_file(file) for file in files]
        hits = [[reading.shows(**{key: value}) for reading in readings] for key, value in world.CONCEPT.items()]
        hits += [[reading.shows(**world.CONCEPT) for reading in readings], [reading.in_sync for reading in readings]]
        colour, shape, pitch, concept, sync = (sum(column) / len(files) for column in hits)
        print(f"{name:8}{colour:8.0%}{shape:8.0%}{pitch:8.0%}{concept:11.0%}{sync:9.0%}")
        shutil.copyfile(files[0], folder / f"{name}.mp4")
        verdict = f"{concept:.0%} of {len(files)} samples are {world.CONCEPT_NAME}s"
        rows[f'{name.upper()} the LoRA: "{CAPTION}". {verdict}.'] = scorer.load_clip(files[0])
    frame_grid(list(rows), list(rows.values())).save(folder / "comparison.png")

    released = ["pretrained_model_name_or_path=MiniMaxAI/MiniMax-H3", f"output_dir={folder / 'released'}"]
    released += ["optimizer.learning_rate=1e-4", "trainers.0.resolution=512", "trainers.0.validation_seeds=[0]"]
    print(f"\nLook at {folder / 'comparison.png'}, and play before.mp4 and after.mp4 beside it.")
    print("The same config on the released model, with a GPU of 80 GB:")
    print(" ", shlex.join(["h3core", "train", "--config", str(config), *released]))
    return 0


def settings(folder: Path) -> dict[str, Any]:
    trainer = {
        "trainer_name": "audio_video",
        "dataset_name": str(folder / "clips"),
        "resolution": world.SIZE,
        "num_frames": FRAMES,
        "train_batch_size": 2,
        "validation_prompts": [CAPTION],
        "validation_seeds": list(range(SEEDS)),
        "validation_interval": STEPS,
        "validation_num_inference_steps": 20,
    }
    return {
        "pretrained_model_name_or_path": "mini",
        "output_dir": str(folder / "run"),
        "cache_dir": str(folder / "cache"),
        "max_train_steps": STEPS,
        "checkpointing_steps": STEPS // 2,
        "lora": {"rank": 32, "alpha": 32, "target_modules": ["attn", "ff", "proj_in", "proj_out"]},
        "optimizer": {"learning_rate": 2e-3, "adam_beta2": 0.99, "lr_scheduler": "cosine", "lr_warmup_steps": 10},
        "trainers": [trainer],
    }
