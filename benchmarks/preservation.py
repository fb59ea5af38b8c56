"""Whether the `miniature` recipe, which is the demo's too, learns a concept and leaves other prompts alone.

Each result is kept in --work, so it goes on after an interruption, and several processes can share it.
"""

from __future__ import annotations

import argparse
import itertools
import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.quality import Figures, draw, generate, share, tabulate
from h3core import load_config, train
from h3core.engine.config import given_values
from h3core.evaluation.best_step import by_step
from h3core.mini import draw_scene, world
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
OFF: dict[str, Any] = {
    "preservation_prompts": [],
    "preservation_weight": None,
    "guidance_loss_min_level": 0,
    "guidance_loss_scale": 4,
}
METHODS: dict[str, dict[str, Any]] = {
    "guidance loss alone": OFF,
    "plain loss": OFF | {"guidance_loss_scale": 1},
    "own latents, scale 4": {"preservation_latents": "own", "guidance_loss_scale": 4},
    "own latents, scale 2": {"preservation_latents": "own", "guidance_loss_scale": 2},
    "generated, scale 4": {"guidance_loss_scale": 4},
    "generated, scale 3": {"guidance_loss_scale": 3},
    "generated, scale 2": {"guidance_loss_scale": 2},
    "class word": {"preservation_prompts": [], "preservation_class_word": "shape"},
    "teacher matching": OFF | {"objectives": ["teacher_matching"]},
}


def caption_of(concept: str) -> str:
    return f"a {concept} bounces {CONCEPTS[concept].motion}"


def recipe_for(folder: Path, concept: str, seed: int, **trainer: Any) -> dict[str, Any]:
    """The recipe as `init` writes it, on a concept's clips. Only its validation samples nothing."""
    for index in range(CLIPS):
        scene = replace(CONCEPTS[concept], phase=index * world.CROSSING // CLIPS)
        draw_scene(folder / "clips" / f"{index}.mp4", scene, caption_of(concept))
    config = given_values({"extends": "miniature"})
    # A cache of its own, since a run that finds its cache full measures no leak on the built-in prompts.
    config |= {"output_dir": folder / "run", "cache_dir": folder / "cache", "seed": seed, "report_to": []}
    config["memory"] = {"keep": "all"}  # what the planner chooses
    own = {"dataset_name": folder / "clips", "trigger_word": concept, "validation_prompts": []}
    own["validation_num_inference_steps"] = 20
    config["trainers"][0] |= own | {"validation_interval": config["max_train_steps"]} | trainer
    return config


def other_scenes(concept: str, seed: int, count: int = OTHER_SAMPLES) -> list[world.Scene]:
    """Scenes that the base knows, and whose prompts the recipe does not preserve."""
    held = load_config({"extends": "miniature"}).trainers[0].preservation_prompts
    rng = random.Random(f"{concept} {seed}")
    scenes = (world.random_scene(rng) for _ in itertools.count())
    return list(itertools.islice((scene for scene in scenes if scene.caption not in held), count))


def score(config: dict[str, Any], concept: str, scenes: Sequence[world.Scene], step: int | None) -> Figures:
    clips = generate(config, [caption_of(concept)] * OWN_SAMPLES + [s.caption for s in scenes], config["seed"], step)
    own, others = clips[:OWN_SAMPLES], clips[OWN_SAMPLES:]
    titles = [caption_of(concept)] * 2 + [scene.caption for scene in scenes]
    frame_grid(titles, own[:2] + others, columns=4).save(Path(config["output_dir"]).with_name("samples.png"))
    return {
        "Concept": share(own, [CONCEPTS[concept]] * OWN_SAMPLES, "colour", "shape", "pitch"),
        "Unrelated right": share(others, scenes, "colour", "shape", "motion", "pitch"),
    }


def last_health(config: dict[str, Any]) -> dict[str, float]:
    steps = by_step(MetricsFile(train(config).output_dir / "validation" / "metrics.jsonl").read())
    return steps[max(steps)]["audio_video"]


def learn(folder: Path, seed: int, concept: str | None = None, trainer: dict[str, Any] | None = None) -> Figures:
    """Without a `concept`, each seed has its own."""
    concept = concept or list(CONCEPTS)[seed % len(CONCEPTS)]
    config, scenes = recipe_for(folder, concept, seed, **(trainer or {})), other_scenes(concept, seed)
    health = last_health(config)
    # One more run, which starts from the LoRA and learns nothing, measures the gaps on unrelated clips.
    for index, scene in enumerate(scenes[:OTHER_CLIPS]):
        draw(folder / "unrelated" / f"{index}.mp4", scene)
    probe = recipe_for(folder, concept, seed, **OFF, dataset_name=folder / "unrelated", trigger_word=None)
    probe["trainers"][0]["health_prompts"] = [scene.caption for scene in scenes[:OTHER_CLIPS]]
    probe |= {"output_dir": folder / "probe", "max_train_steps": 1, "optimizer": {"learning_rate": 1e-12}}
    unrelated = last_health(probe | {"lora": probe["lora"] | {"path": config["output_dir"] / LORA_FILE}})
    return score(config, concept, scenes, None) | {
        "Video gap": health["guidance_gap"],
        "Audio gap": health["audio_guidance_gap"],
        "Unrelated video gap": unrelated["guidance_gap"],
        "Unrelated audio gap": unrelated["audio_guidance_gap"],
        "Leak": health["prompt_leak"],
        "Unrelated leak": unrelated["prompt_leak"],
    }


def base(folder: Path, seed: int, concept: str) -> Figures:
    return score(recipe_for(folder, concept, seed), concept, other_scenes(concept, seed), 0)


def relative_flops(folder: Path, seed: int, steps: int = 96) -> Figures:
    """Counted over real steps, attention included, against the same run with the default loss and no preservation."""

    def count(name: str, trainer: dict[str, Any]) -> int:
        config = recipe_for(folder, list(CONCEPTS)[seed % len(CONCEPTS)], seed, health_samples=0, **trainer)
        config |= {"output_dir": folder / name, "max_train_steps": steps}
        with ExitStack() as stack:
            counter = FlopCounterMode(display=False)
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the counter does not know the CPU's flash kernel
            train(config, on_start=lambda: stack.enter_context(counter))
        return counter.get_total_flops()

    return {"FLOPs a step": count("recipe", {}) / count("default", OFF)}


TABLES: dict[str, dict[str, Any]] = {
    "recipe": {concept: partial(learn, concept=concept) for concept in CONCEPTS},
    "base": {concept: partial(base, concept=concept) for concept in CONCEPTS},
    "methods": {name: partial(learn, trainer=keys) for name, keys in METHODS.items()},
    "cost": {"recipe": relative_flops},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/preservation"))
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[12, 13, 14], help="The recipe was tuned on 0 to 11.")
    args = parser.parse_args()
    tabulate({table: TABLES[table] for table in args.tables}, args.seeds, args.work)


if __name__ == "__main__":
    main()
