"""Draws the datasets that the configs in this folder name: `pairs/`, `scenes/`, `paths/` and `prompts.txt`."""

import csv
import random
from dataclasses import replace
from pathlib import Path

from h3core.mini import draw_scene, random_scene


def draw_pairs(folder: Path, count: int = 12) -> None:
    """Each scene in red, which is rated higher, and in another colour. The captions name no colour."""
    rng, rows = random.Random(0), []
    for index in range(count):
        scene = random_scene(rng, colour=rng.choice(["green", "blue", "yellow", "cyan", "white"]))
        for member in (scene, replace(scene, colour="red")):
            name = f"{index:02d}-{member.colour}.mp4"
            draw_scene(folder / name, member)
            rows.append((name, member.caption_without_look, 5 if member.colour == "red" else 1))
    with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("video", "caption", "rating"), *rows])


def draw_scenes(folder: Path, count: int = 48) -> None:
    """Random scenes with their whole captions. The first is a red square that bounces sideways with a low tone."""
    rng = random.Random(0)
    scenes = [random_scene(rng, colour="red", shape="square", motion="sideways", pitch="low")]
    scenes += [random_scene(rng) for _ in range(count - 1)]
    for index, scene in enumerate(scenes):
        draw_scene(folder / f"{index:02d}.mp4", scene, scene.caption)


def draw_paths(folder: Path, count: int = 64, seed: int = 0) -> None:
    """Random scenes in `target/`. Each has a silent white square on the same path in `source/`."""
    rng = random.Random(seed)
    for index, scene in enumerate(random_scene(rng) for _ in range(count)):
        draw_scene(folder / "target" / f"{index:02d}.mp4", scene, scene.caption)
        draw_scene(folder / "source" / f"{index:02d}.mp4", replace(scene, colour="white", shape="square"), sound=False)


def write_prompts(path: Path) -> None:
    """Prompts that name no colour and no shape."""
    rng = random.Random(0)
    prompts = sorted({random_scene(rng).caption_without_look for _ in range(100)})
    path.write_text("\n".join(prompts), encoding="utf-8")


if __name__ == "__main__":
    draw_pairs(Path("pairs"))
    draw_scenes(Path("scenes"))
    draw_paths(Path("paths"))
    write_prompts(Path("prompts.txt"))
