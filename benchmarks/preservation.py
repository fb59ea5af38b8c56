"""Whether the `miniature` recipe, which is the demo's too, learns a concept and leaves other prompts alone.

Each result is kept in --work, so it goes on after an interruption, and several processes can share it.
"""

from __future__ import annotations

import argparse
import itertools
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.quality import FRAMES, Figures, draw, generate, share, tabulate
from h3core import load_config, train
from h3core.engine.config import given_values
from h3core.engine.planning.costs.meter import Meter
from h3core.evaluation.history import by_step
from h3core.mini import draw_clips, draw_scene, world
from h3core.reporting.metrics import MetricsFile
from h3core.reporting.pictures import frame_grid
from h3core.weights.lora_file import LORA_FILE

# The transformer has seen no magenta, no ring and no shrill tone. The last two concepts are half like what it knows.
CONCEPTS = {
    "zorb": world.Scene("magenta", "ring", "sideways", "shrill"),
    "blick": world.Scene("green", "ring", "vertically", "low"),
    "wug": world.Scene("magenta", "triangle", "sideways", "middle"),
}
CLIPS, OWN_SAMPLES, OTHER_SAMPLES, OTHER_CLIPS = 7, 12, 24, 4
PREDICTED: dict[str, Any] = {"preservation_targets": None, "preservation_num_inference_steps": None}
OFF: dict[str, Any] = PREDICTED | {
    "preservation_prompts": [],
    "preservation_weight": None,
    "guidance_loss_min_level": 0,
    "guidance_loss_scale": 4,
}
METHODS: dict[str, dict[str, Any]] = {
    "guidance loss alone": OFF,
    "plain loss": OFF | {"guidance_loss_scale": 1},
    "weight 2": {"preservation_weight": 2},
    "predicted targets": PREDICTED,
    "stills": {"preservation_num_frames": 1},
    "39 frames, preserved on 22": {"num_frames": 39, "preservation_num_frames": 22},
    "scale 4": {"guidance_loss_scale": 4},
    "own latents, scale 4": PREDICTED | {"preservation_latents": "own", "guidance_loss_scale": 4},
    "own latents, scale 2": PREDICTED | {"preservation_latents": "own", "guidance_loss_scale": 2},
    "class word": PREDICTED | {"preservation_prompts": [], "preservation_class_word": "shape"},
    "teacher matching": OFF | {"objectives": ["teacher_matching"]},
}


def caption_of(concept: str) -> str:
    return f"a {concept} bounces {CONCEPTS[concept].motion}"


def recipe_for(folder: Path, concept: str, seed: int, **trainer: Any) -> dict[str, Any]:
    """The recipe as `init` writes it, on a concept's clips. Only its validation samples nothing."""
    frames = trainer.get("num_frames", FRAMES)
    for index in range(CLIPS):
        scene = replace(CONCEPTS[concept], phase=index * world.CROSSING // CLIPS)
        draw_scene(folder / "clips" / f"{index}.mp4", scene, caption_of(concept), num_frames=frames)
    config = given_values({"extends": "miniature"})
    # A cache of its own, since a run that finds its cache full measures no leak on the built-in prompts.
    config |= {"output_dir": folder / "run", "cache_dir": folder / "cache", "seed": seed, "report_to": []}
    config["memory"] = {"keep": "all"}  # what the planner chooses
    own = {"dataset_name": folder / "clips", "trigger_word": concept, "validation_prompts": []}
    own["validation_num_inference_steps"] = 20
    config["trainers"][0] |= own | {"validation_interval": config["max_train_steps"]} | trainer
    return config


def known_scenes(preserved: bool) -> list[world.Scene]:
    """List the scenes that the recipe preserves, or else those with a colour or a shape that it never names."""
    prompts = load_config({"extends": "miniature"}).trainers[0].preservation_prompts
    named = {word for prompt in prompts for word in prompt.split()}
    every = itertools.product(world.COLOURS, world.SHAPES, world.MOTIONS, world.PITCHES)
    known = (world.Scene(*words) for words in every if not set(words) & set(world.CONCEPT.values()))
    return [s for s in known if (s.caption in prompts if preserved else not {s.colour, s.shape} <= named)]


def other_scenes(seed: int, count: int = OTHER_SAMPLES) -> list[world.Scene]:
    return random.Random(seed).sample(known_scenes(preserved=False), count)


def score(
    config: dict[str, Any], concept: str, scenes: Mapping[str, Sequence[world.Scene]], step: int | None
) -> Figures:
    """Score samples of the concept, and of each named list of scenes. No sample has a seed that was trained on."""
    prompts = [caption_of(concept)] * OWN_SAMPLES + [scene.caption for own in scenes.values() for scene in own]
    clips = generate(config, prompts, config["seed"], step)
    grid = frame_grid(prompts[OWN_SAMPLES - 2 :], clips[OWN_SAMPLES - 2 :], columns=4)
    grid.save(Path(config["output_dir"]).with_name("samples.png"))
    figures = {"Concept": share(clips[:OWN_SAMPLES], [CONCEPTS[concept]] * OWN_SAMPLES, "colour", "shape", "pitch")}
    rest = iter(clips[OWN_SAMPLES:])
    for name, own in scenes.items():
        figures[name] = share(list(itertools.islice(rest, len(own))), own, "colour", "shape", "motion", "pitch")
    return figures


def both_kinds(seed: int) -> dict[str, list[world.Scene]]:
    return {"Preserved": known_scenes(preserved=True), "Unseen": other_scenes(seed)}


def last_health(config: dict[str, Any]) -> dict[str, float]:
    steps = by_step(MetricsFile(train(config).output_dir / "validation" / "metrics.jsonl").read())
    return steps[max(steps)]["audio_video"]


def class_trainer(folder: Path, trainer: dict[str, Any]) -> dict[str, Any]:
    """Make a second trainer, whose class dataset shows the scenes that the recipe would preserve."""
    for index, scene in enumerate(known_scenes(preserved=True)):
        draw(folder / "class" / f"{index}.mp4", replace(scene, lane=world.LANES[index % 3], phase=5 * index))
    own = {"name": "class", "dataset_name": folder / "class", "prior_preservation": "base", "trigger_word": None}
    return trainer | own | {"health_samples": 0}


def learn(
    folder: Path, seed: int, concept: str | None = None, trainer: dict[str, Any] | None = None, with_class: bool = False
) -> Figures:
    """Without a `concept`, each seed has its own."""
    concept = concept or list(CONCEPTS)[seed % len(CONCEPTS)]
    config, scenes = recipe_for(folder, concept, seed, **(trainer or {})), other_scenes(seed)
    if with_class:
        config["trainers"].append(class_trainer(folder, config["trainers"][0]))
    health = last_health(config)
    # One more run, which starts from the LoRA and learns nothing, measures the gaps on unrelated clips.
    for index, scene in enumerate(scenes[:OTHER_CLIPS]):
        draw(folder / "unrelated" / f"{index}.mp4", scene)
    probe = recipe_for(folder, concept, seed, **OFF, dataset_name=folder / "unrelated", trigger_word=None)
    probe["trainers"][0]["health_prompts"] = [scene.caption for scene in scenes[:OTHER_CLIPS]]
    probe |= {"output_dir": folder / "probe", "max_train_steps": 1, "optimizer": {"learning_rate": 1e-12}}
    unrelated = last_health(probe | {"lora": probe["lora"] | {"path": config["output_dir"] / LORA_FILE}})
    return score(config, concept, both_kinds(seed), None) | {
        "Video gap": health["guidance_gap"],
        "Audio gap": health["audio_guidance_gap"],
        "Unseen video gap": unrelated["guidance_gap"],
        "Unseen audio gap": unrelated["audio_guidance_gap"],
        "Leak": health["prompt_leak"],
        "Unseen leak": unrelated["prompt_leak"],
    }


def base(folder: Path, seed: int) -> Figures:
    concept = list(CONCEPTS)[seed % len(CONCEPTS)]
    return score(recipe_for(folder, concept, seed), concept, both_kinds(seed), 0)


def relative_flops(folder: Path, seed: int) -> Figures:
    """Count the FLOPs of the recipe's whole run, with encoding and validation, against predicted targets."""

    def count(name: str, trainer: dict[str, Any]) -> int:
        config = given_values({"extends": "miniature"}) | {"memory": {"keep": "all"}, "report_to": [], "seed": seed}
        config |= {"output_dir": folder / name / "run", "cache_dir": folder / name / "cache"}
        config["trainers"][0] |= trainer | {"dataset_name": draw_clips(folder / "clips")[0].parent}
        with Meter(ignore=lambda _: True) as meter:
            train(config)
        print(f"\n{name}: {meter.flops / 1e12:.3f} TFLOP", file=sys.stderr)
        return meter.flops

    return {"FLOPs": count("recipe", {}) / count("predicted", PREDICTED)}


TABLES: dict[str, dict[str, Any]] = {
    "recipe": {concept: partial(learn, concept=concept) for concept in CONCEPTS},
    "base": {"untrained": base},
    "methods": {name: partial(learn, trainer=keys) for name, keys in METHODS.items()}
    | {
        f"class dataset, scale {scale}": partial(learn, trainer=OFF | {"guidance_loss_scale": scale}, with_class=True)
        for scale in (4, 2)
    },
    "cost": {"recipe": relative_flops},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/preservation"))
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[18, 19, 20], help="The recipe was tuned on 0 to 17.")
    args = parser.parse_args()
    tabulate({table: TABLES[table] for table in args.tables}, args.seeds, args.work)


if __name__ == "__main__":
    main()
