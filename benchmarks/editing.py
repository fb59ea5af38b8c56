"""Whether the miniature learns to follow a guide, to continue a clip and to follow a given sound. Over three seeds.

The test clips share no path, or no timing, with a training clip. Each result is kept in --work, so it goes on after
an interruption, and several processes can share it.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.quality import FRAMES, Figures, run_tables, same_path, share
from h3core import Clip, sample, train
from h3core.media.write import wav_bytes
from h3core.mini import draw_scene, scorer, world
from h3core.reporting.pictures import frame_grid

TRAINED, TESTED, STEPS = 64, 16, 900
GIVEN_FRAMES = 5


def split_scenes(seed: int) -> tuple[list[world.Scene], list[world.Scene]]:
    """A quarter of the phases are kept for the test, so that no test clip has the path of a training clip."""
    rng = random.Random(seed)
    kept = set(rng.sample(range(2 * world.CROSSING), world.CROSSING // 2))
    scenes = (world.random_scene(rng) for _ in itertools.count())
    trained = list(itertools.islice((scene for scene in scenes if scene.phase not in kept), TRAINED))
    return trained, list(itertools.islice((scene for scene in scenes if scene.phase in kept), TESTED))


def draw_pairs(folder: Path, scenes: list[world.Scene]) -> None:
    for index, scene in enumerate(scenes):
        draw_scene(folder / f"target/{index}.mp4", scene, scene.caption)
        draw_scene(folder / f"source/{index}.mp4", replace(scene, colour="white", shape="square"), sound=False)


def config_for(folder: Path, seed: int, keys: dict[str, Any]) -> dict[str, Any]:
    trainer = {"trainer_name": "audio_video", "dataset_name": folder / "train/target", "resolution": 64}
    trainer |= {"num_frames": FRAMES, "train_batch_size": 2, "guidance_loss_scale": 1, "health_samples": 0}
    return {
        "pretrained_model_name_or_path": "mini",
        "output_dir": folder / "run",
        "seed": seed,
        "max_train_steps": STEPS,
        "report_to": [],
        "lora": {"rank": 32, "target_modules": ["attn", "ff", "proj_in", "proj_out"]},
        "optimizer": {"learning_rate": 3e-3, "adam_beta2": 0.99, "lr_scheduler": "cosine", "lr_warmup_steps": 10},
        "trainers": [trainer | {"validation_num_inference_steps": 20} | keys],
    }


def before_and_after(folder: Path, config: dict[str, Any], prompts: list[Any]) -> dict[str, list[Clip]]:
    """Train, and sample each prompt with a seed of its own: from the base, and from the result."""
    train(config)
    trainers = [
        config["trainers"][0] | {"validation_prompts": [prompt], "validation_seeds": [1000 * config["seed"] + index]}
        for index, prompt in enumerate(prompts)
    ]
    found = {}
    for name, step in (("base", 0), ("trained", None)):
        files = [file for file in sample(config | {"trainers": trainers}, step=step) if file.suffix == ".mp4"]
        clips, each = [scorer.load_clip(file) for file in files], len(files) // len(prompts)
        frame_grid([""] * 12, clips[:12]).save(folder / f"{name}.png")
        found[name] = clips[each - 1 :: each]  # a result follows its source
    return found


def guide(folder: Path, seed: int, as_reference: bool) -> Figures:
    """The source is a white square on the target's path."""
    trained, tested = split_scenes(seed)
    draw_pairs(folder / "train", trained)
    draw_pairs(folder / "test", tested)
    keys: dict[str, Any] = {"guide_dir": folder / "train/source"}
    if as_reference:
        keys = {"task": "ref2va", "reference_dirs": [folder / "train/source"], "reference_sizes": "comfyui"}
    role = "references" if as_reference else "guides"
    prompts = [{"prompt": scene.caption, role: [folder / f"test/source/{i}.mp4"]} for i, scene in enumerate(tested)]
    figures = {}
    for name, clips in before_and_after(folder, config_for(folder, seed, keys), prompts).items():
        figures[f"Same path, {name}"] = same_path(clips, tested)
        figures[f"Colour and shape, {name}"] = share(clips, tested, "colour", "shape")
    return figures


def continuation(folder: Path, seed: int) -> Figures:
    trained, tested = split_scenes(seed)
    draw_pairs(folder / "train", trained)
    prompts = []
    for index, scene in enumerate(tested):
        draw_scene(path := folder / f"test/{index}.mp4", scene, num_frames=GIVEN_FRAMES)
        prompts.append({"prompt": scene.caption, "extend": path, "extend_frames": GIVEN_FRAMES})
    config = config_for(folder, seed, {"given_start": 0.9, "given_frames": [GIVEN_FRAMES]})
    found = before_and_after(folder, config, prompts)
    return with_control(found, lambda clips: same_path(clips, tested, first_frame=GIVEN_FRAMES))


def with_control(found: dict[str, list[Clip]], score: Callable[[list[Clip]], float]) -> Figures:
    """The control scores each trained result as if it were the next clip's, which shows what chance gives."""
    shifted = found["trained"][1:] + found["trained"][:1]
    return {"Base": score(found["base"]), "Trained": score(found["trained"]), "Control": score(shifted)}


def sound(folder: Path, seed: int) -> Figures:
    """Each result is scored with the sound that was drawn, so that a changed sound cannot count as in sync."""
    trained, tested = split_scenes(seed)
    draw_pairs(folder / "train", trained)
    sounds, prompts = [world.draw_sound(scene, FRAMES) for scene in tested], []
    for index, (scene, tones) in enumerate(zip(tested, sounds, strict=True)):
        (path := folder / f"{index}.wav").write_bytes(wav_bytes(tones, world.SAMPLE_RATE))
        prompts.append({"prompt": scene.caption, "audio": path})
    found = before_and_after(folder, config_for(folder, seed, {"given_sound": 0.9}), prompts)

    def in_sync(clips: list[Clip]) -> float:
        return fmean(scorer.read_clip(replace(c, sound=s)).in_sync for c, s in zip(clips, sounds, strict=True))

    return with_control(found, in_sync)


TABLES: dict[str, dict[str, Any]] = {
    "source": {"guide": partial(guide, as_reference=False), "video reference": partial(guide, as_reference=True)},
    "given": {"a continuation keeps its path": continuation, "the hits follow the sound": sound},
}


if __name__ == "__main__":
    run_tables(__doc__, Path("build/editing"), TABLES)
