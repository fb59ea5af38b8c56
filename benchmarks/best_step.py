"""Whether the report's best step is the scorer's, on miniature runs that go on too long.

It needs facebook/dinov2-small. Each result is kept in --work, so it goes on after an interruption.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.preservation import CONCEPTS, OFF, OTHER_SAMPLES, caption_of, other_scenes, recipe_for, score
from benchmarks.quality import Figures, tabulate
from h3core import export, train
from h3core.mini import draw_scene

SEEDS = 6
OTHER_PROMPTS = 2


def too_long(folder: Path, seed: int, steps: int, interval: int, trainer: dict[str, Any]) -> Figures:
    """At a constant learning rate. A step's score is the mean of the concept's share and the other prompts'."""
    concept = list(CONCEPTS)[seed % len(CONCEPTS)]
    scene, drawn = CONCEPTS[concept], other_scenes(seed, OTHER_PROMPTS + OTHER_SAMPLES)
    others, unseen = drawn[:OTHER_PROMPTS], drawn[OTHER_PROMPTS:]
    for phase in (3, 9):
        draw_scene(folder / "held-out" / f"{phase}.mp4", replace(scene, phase=phase), caption_of(concept))
    config = recipe_for(folder, concept, seed, **trainer) | {"max_train_steps": steps}
    config["optimizer"]["lr_scheduler"] = "constant"
    config["trainers"][0] |= {
        "holdout_dataset_name": folder / "held-out",
        "likeness_model": "facebook/dinov2-small",
        "validation_prompts": [caption_of(concept), *(other.caption for other in others)],
        "validation_seeds": list(range(SEEDS)),
        "validation_interval": interval,
        "validation_num_inference_steps": 12,
    }
    run = train(config).output_dir
    learned, scores = {}, {}
    for step in range(interval, steps + 1, interval):
        shares = score(config, concept, {"Unseen": unseen}, step)  # on samples that the pick has not seen
        learned[step], scores[step] = shares["Concept"], fmean(shares.values())
    pick = int(export(run, "best").name.removeprefix("step-"))
    print(f"\nThe pick is {pick}. The concept: {learned}. The scores: {scores}", file=sys.stderr)
    return {
        "Scorer's best": max(scores.values()),
        "The pick": scores[pick],
        "Behind by": max(scores.values()) - scores[pick],
        "Last step": scores[steps],
        "Concept at the pick": learned[pick],
    }


TABLES: dict[str, dict[str, Any]] = {
    "too long": {
        "no preservation": partial(too_long, steps=800, interval=80, trainer=OFF),
        "preservation": partial(too_long, steps=1500, interval=150, trainer={}),
    }
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/best-step"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5], help="The rule was tuned on 0 to 2.")
    args = parser.parse_args()
    tabulate(TABLES, args.seeds, args.work)


if __name__ == "__main__":
    main()
