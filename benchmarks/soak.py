"""Kill a run of the miniature at random moments, and compare its result with an undisturbed one's. Then watch the
memory of a long run. POSIX only: attempts are forked, which spares each the imports.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import datasets  # noqa: F401  imported before the forks
import psutil
import torch
import transformers.models.qwen3_vl.modeling_qwen3_vl  # noqa: F401

from h3core import train
from h3core.files import PARTIAL
from h3core.mini import draw_clips
from h3core.reporting.metrics import MetricsFile
from h3core.weights.shards import Shards

PHASES = ("preprocessing", "training", "saving")


def config_for(folder: Path, name: str, steps: int, interval: int) -> dict[str, Any]:
    common = {"dataset_name": folder / "clips", "resolution": 64, "validation_num_inference_steps": 4}
    first = {"trainer_name": "audio_video", "num_frames": 5, "caption_dropout": 0.2, "health_samples": 1}
    first |= {"validation_prompts": ["a zorb"], "validation_interval": 10 * interval}
    second = {"trainer_name": "video_only", "num_frames": 1, "training_step_interval": 3, "health_samples": 0}
    return {
        "pretrained_model_name_or_path": "mini",
        "output_dir": folder / name / "run",
        "cache_dir": folder / name / "cache",
        "max_train_steps": steps,
        "checkpointing_steps": interval,
        "ema_decay": 0.9,
        "lora": {"rank": 8},
        "memory": {"keep": "attention"},
        "optimizer": {"learning_rate": 1e-3, "lr_scheduler": "cosine"},
        "trainers": [common | first, common | second],
    }


def quietly(config: dict[str, Any]) -> None:
    with open(os.devnull, "w") as void, contextlib.redirect_stderr(void):
        train(config)


def start(config: dict[str, Any]) -> Any:
    process = multiprocessing.get_context("fork").Process(target=quietly, args=(config,))
    process.start()
    return process


def signs(config: dict[str, Any]) -> dict[str, int]:
    """For each phase, a number that grows while it is under way."""
    run, metrics = config["output_dir"], config["output_dir"] / "metrics.jsonl"
    with contextlib.suppress(FileNotFoundError):
        return {
            "preprocessing": len(list(config["cache_dir"].glob("v*/[va]*/*/*.parquet"))),
            "training": metrics.stat().st_size if metrics.exists() else 0,
            "saving": len([*run.glob(f"checkpoints/.*{PARTIAL}"), *run.glob(f"loras/*/.*{PARTIAL}")]),
        }
    return signs(config)  # a file went while it was being looked at


def kill_during(phase: str, config: dict[str, Any], rng: random.Random) -> None:
    process, lowest = start(config), signs(config)[phase]
    while (now := signs(config)[phase]) <= lowest:
        if not process.is_alive():
            raise SystemExit(f"The run ended with code {process.exitcode} before it could be killed in {phase}.")
        lowest = min(lowest, now)  # a resumed run first clears what it will do again
        time.sleep(0.002)
    time.sleep(rng.uniform(0, {"preprocessing": 0.05, "training": 1.0, "saving": 0.02}[phase]))
    process.kill()
    process.join()


def lasting(config: dict[str, Any]) -> tuple[Any, ...]:
    run = config["output_dir"]
    lines = MetricsFile(run / "metrics.jsonl").read() + MetricsFile(run / "validation" / "metrics.jsonl").read()
    files = [
        run / "pytorch_lora_weights.safetensors",
        *run.glob(f"checkpoints/step-{config['max_train_steps']}/*.saf*"),
    ]
    figures = [
        {k: v for k, v in line.items() if k not in ("step_time_s", "peak_memory_gib", "peak_reserved_gib")}
        for line in lines
    ]
    return dict(Shards(run, files=files)), figures


def kills(folder: Path, count: int, seed: int) -> None:
    rng = random.Random(seed)
    phases = [PHASES[0]] * (count // 5) + rng.choices(PHASES[1:], k=count - count // 5)
    calm, rough = (config_for(folder, name, steps=6 * count, interval=3) for name in ("calm", "rough"))
    for phase in phases:
        kill_during(phase, rough, rng)
    reached = len(MetricsFile(rough["output_dir"] / "metrics.jsonl").read())
    for config in (rough, calm):
        (process := start(config)).join()
        assert process.exitcode == 0
    (weights, lines), (expected_weights, expected_lines) = lasting(rough), lasting(calm)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert lines == expected_lines
    print(f"Seed {seed}: {count} SIGKILLs {dict(Counter(phases))}, the last at step {reached} of {6 * count}.")
    print(f"All {len(weights)} tensors and {len(lines)} lines of figures equal the undisturbed run's.", flush=True)


def memory(folder: Path, steps: int) -> None:
    sizes: list[float] = []
    config = config_for(folder, "long", steps, interval=25)
    train(config, callback=lambda _: sizes.append(psutil.Process().memory_info().rss / 2**20))
    quarters = [max(sizes[index * steps // 4 : (index + 1) * steps // 4]) for index in range(4)]
    print(f"Resident MiB, the most in each quarter of {steps} steps:", *(f"{size:.0f}" for size in quarters))
    assert quarters[3] < 1.02 * quarters[1], "memory grows"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--steps", type=int, default=2000, help="of the long run")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a fresh one")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        draw_clips(Path(name, "clips"), 14)
        if args.kills:
            kills(Path(name), args.kills, args.seed)
        if args.steps:
            memory(Path(name), args.steps)


if __name__ == "__main__":
    main()
