"""What each way of doing less costs in quality: the miniature's concept and guidance gap against the FLOPs spent.

Each result is kept in --work, so it goes on after an interruption.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from benchmarks.int8_error import emulated_int8
from benchmarks.quality import FRAMES, cell, draw, scenes_for, unprotected
from h3core import load_config, sample, train
from h3core.cli import demo
from h3core.engine.planning.jobs import plan_from_samples
from h3core.engine.stages.blueprint import make_blueprint
from h3core.engine.stages.data import encode_data, scan_data
from h3core.files import read_json, write_json
from h3core.mini import draw_clips, scorer, world
from h3core.mini.clips import CAPTION
from h3core.reporting.metrics import MetricsFile

STEPS = (150, 300)
SAMPLES, SAMPLING_STEPS = 12, 12
ROUTED = "trainers.0.attn_config.routing={type: random, share: 0.5, blocks: [1, 2]}"
SHARED_GUIDANCE = "trainers.0.guidance_loss_share=0.25"
VARIANTS = {
    "dense": [],
    "routed": [ROUTED],
    "late blocks only": ["lora.blocks=[2, 3]", "lora.target_modules=[attn, ff, proj_out]"],
    "int8 products": ["memory.quantize=int8_convrot", "memory.int8_products=all"],
    "guidance pass on a quarter": [SHARED_GUIDANCE],
}


def config_for(work: Path, name: str, seed: int) -> Any:
    """The unprotected run, with one sample a step. The gap is measured on unrelated clips."""
    draw_clips(work / "clips", demo.CLIPS, num_frames=FRAMES)
    for index, scene in enumerate([] if (work / "unrelated").exists() else scenes_for(0)[:4]):
        draw(work / "unrelated" / f"{index}.mp4", scene)
    values = unprotected(work) | {"output_dir": work / f"{name.replace(' ', '-')}-{seed}", "seed": seed}
    values |= {
        "max_train_steps": STEPS[-1],
        "checkpointing_steps": STEPS[0],
        "report_to": [],
        "memory": {"keep": "all"},
    }
    values["trainers"][0] |= {
        "train_batch_size": 1,
        "holdout_dataset_name": work / "unrelated",
        "validation_prompts": [],
        "validation_interval": STEPS[0],
        "validation_seeds": [1000 * seed + index for index in range(SAMPLES)],
        "validation_num_inference_steps": SAMPLING_STEPS,
    }
    return load_config(values, VARIANTS[name])


def measure(config: Any) -> dict[str, dict[str, float]]:
    as_on_a_card = make_blueprint(load_config(config, ["memory.keep=attention"]))
    flops = plan_from_samples(encode_data(scan_data(as_on_a_card))).to_dict()["step_flops"]
    with emulated_int8():
        folder = train(config).output_dir
    gaps = {
        line["step"]: line["audio_video/guidance_gap"]
        for line in MetricsFile(folder / "validation/metrics.jsonl").read()
    }
    results = {}
    for step in STEPS:  # on the unchanged base, where a LoRA is played
        files = sample(config, ["memory.quantize=null", "memory.int8_products=none"], prompts=[CAPTION], step=step)
        shown = [scorer.read_file(file).shows(**world.CONCEPT) for file in files if file.suffix == ".mp4"]
        results[str(step)] = {"flops": step * flops, "concept": sum(shown) / len(shown), "gap": gaps[step] or 0.0}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/time-to-quality"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    results: dict[str, list[Any]] = {name: [] for name in VARIANTS}
    for seed in args.seeds:
        for name in VARIANTS:
            config = config_for(args.work.absolute(), name, seed)
            path = Path(config.output_dir, "result.json")
            if not path.exists():
                write_json(path, measure(config))
            results[name].append(read_json(path))
    print("| Variant | Steps | TFLOP | Concept | Guidance gap |\n|---|---|---|---|---|")
    for name, runs in results.items():
        for step in map(str, STEPS):
            concept, gap = (cell(key, [run[step][key] for run in runs]) for key in ("concept", "gap"))
            print(f"| {name} | {step} | {runs[0][step]['flops'] / 1e12:.2f} | {concept} | {gap} |")


if __name__ == "__main__":
    main()
