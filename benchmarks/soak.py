"""Kill a run of the miniature again and again, and compare its result with an undisturbed one's. Then watch the memory
of a long run. POSIX only: attempts are forked, which spares each the imports.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import random
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import datasets  # noqa: F401  imported before the forks
import psutil
import torch
import transformers.models.qwen3_vl.modeling_qwen3_vl  # noqa: F401

from h3core import train
from h3core.data.cache import Cache
from h3core.engine import training, validation
from h3core.engine.optim.optimization import Optimization
from h3core.engine.output import checkpoints
from h3core.mini import draw_clips
from h3core.reporting.metrics import MetricsFile
from h3core.weights.shards import Shards

INTERVAL = 2  # steps between checkpoints, and between validations
VARYING = ("step_time_s", "peak_memory_gib", "peak_reserved_gib")
FORK = multiprocessing.get_context("fork")


class Phase(NamedTuple):
    """It begins with a call of `owner.name`, and the kill follows within `seconds`."""

    owner: Any
    name: str
    seconds: float


PHASES = {
    "preprocessing": Phase(Cache, "write", 0.02),
    "training": Phase(Optimization, "reduce", 0.02),
    "saving": Phase(checkpoints, "save", 0.05),
    "rotation": Phase(checkpoints, "prune", 0.001),
    "validation": Phase(validation, "validate", 0.2),
    "export": Phase(training, "export", 0.03),
}


def config_for(folder: Path, name: str, steps: int, processes: int = 1, interval: int = INTERVAL) -> dict[str, Any]:
    """Two trainers, each with an optimizer of its own, and an EMA."""
    common = {"dataset_name": folder / "clips", "resolution": 64, "validation_num_inference_steps": 3}
    first = {"trainer_name": "audio_video", "num_frames": 5, "caption_dropout": 0.2, "health_samples": 1}
    first |= {"validation_prompts": ["a zorb"], "validation_interval": interval}
    second = {"trainer_name": "video_only", "num_frames": 1, "training_step_interval": 3, "health_samples": 0}
    second |= {"attn_config": {"adapters": ["stills"]}, "optimizer": {"learning_rate": 3e-3, "lr_scheduler": "linear"}}
    return {
        "pretrained_model_name_or_path": "mini",
        "output_dir": folder / name / "run",
        "cache_dir": folder / name / "cache",
        "max_train_steps": steps,
        "checkpointing_steps": interval,
        "ema_decay": 0.9,
        "lora": {"rank": 8},
        "adapters": {"stills": {"rank": 4}},
        "memory": {"keep": "attention"},
        "parallel": {"shard": processes},
        "optimizer": {"learning_rate": 1e-3, "lr_scheduler": "cosine"},
        "trainers": [common | first, common | second],
    }


def attempt(config: dict[str, Any], environment: dict[str, str], phase: Phase | None, step: int, begun: Any) -> None:
    """Train, and set `begun` when the phase starts once the run has taken `step` steps."""
    os.environ |= environment
    if phase:
        original: Callable[..., Any] = getattr(phase.owner, phase.name)
        metrics = MetricsFile(config["output_dir"] / "metrics.jsonl")

        def announced(*arguments: Any, **options: Any) -> Any:
            if (metrics.last_step() or 0) >= step:
                begun.set()
            return original(*arguments, **options)

        setattr(phase.owner, phase.name, announced)
    with open(os.devnull, "w") as void, contextlib.redirect_stderr(void):
        train(config)


def start(config: dict[str, Any], phase: Phase | None = None, step: int = 0) -> tuple[list[Any], Any]:
    """The run's processes, and the event that the first of them sets when the phase begins."""
    count, begun, processes = config["parallel"]["shard"], FORK.Event(), []
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for rank in range(count):
        environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"WORLD_SIZE": str(count), "RANK": str(rank), "LOCAL_RANK": str(rank)}
        arguments = (config, environment if count > 1 else {}, None if rank else phase, step, begun)
        processes.append(FORK.Process(target=attempt, args=arguments))
        processes[-1].start()
    return processes, begun


def kill_during(name: str, step: int, config: dict[str, Any], rng: random.Random) -> None:
    processes, begun = start(config, PHASES[name], step)
    while not begun.wait(0.5):
        if not all(process.is_alive() for process in processes):
            raise SystemExit(f"The run ended before it could be killed in {name} after step {step}.")
    time.sleep(rng.uniform(0, PHASES[name].seconds))
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def finish(config: dict[str, Any]) -> None:
    for process in start(config)[0]:
        process.join()
        assert process.exitcode == 0


def lasting(config: dict[str, Any]) -> tuple[dict[str, torch.Tensor], list[Any]]:
    """All LoRAs of all steps, the last checkpoint's tensors, and the metrics."""
    run = config["output_dir"]
    loras = (
        file for file in run.rglob("*lora*.safetensors") if not file.relative_to(run).parts[0].startswith("earlier-")
    )
    files = [*loras, *run.glob(f"checkpoints/step-{config['max_train_steps']}/*.safetensors")]
    tensors = {f"{file.relative_to(run)}/{name}": t for file in files for name, t in Shards(run, files=[file]).items()}
    lines = MetricsFile(run / "metrics.jsonl").read() + MetricsFile(run / "validation" / "metrics.jsonl").read()
    return tensors, [{name: value for name, value in line.items() if name not in VARYING} for line in lines]


def kills(folder: Path, count: int, processes: int, rng: random.Random) -> None:
    """One kill in preprocessing, one after each further checkpoint's step, and the last in the final export."""
    steps = INTERVAL * count
    calm, rough = (config_for(folder, f"{name}-{processes}", steps, processes) for name in ("calm", "rough"))
    later = list(PHASES)[1:]
    phases = ["preprocessing", *rng.sample((later * count)[: count - 2], count - 2), "export"]
    for number, name in enumerate(phases):
        kill_during(name, steps if number == count - 1 else INTERVAL * number, rough, rng)
    finish(rough)
    finish(calm)
    (tensors, lines), (expected_tensors, expected_lines) = lasting(rough), lasting(calm)
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
    assert lines == expected_lines
    print(f"{processes} process(es): {count} SIGKILLs over {steps} steps, in {dict(Counter(phases))}.")
    print(f"All {len(tensors)} tensors and {len(lines)} lines of metrics equal the undisturbed run's.", flush=True)


def memory(folder: Path, steps: int) -> None:
    sizes: list[float] = []
    config = config_for(folder, "long", steps, interval=100)
    train(config, callback=lambda _: sizes.append(psutil.Process().memory_info().rss / 2**20))
    quarters = [max(sizes[index * steps // 4 : (index + 1) * steps // 4]) for index in range(4)]
    print(f"Resident MiB, the most in each quarter of {steps} steps:", *(f"{size:.0f}" for size in quarters))
    assert quarters[3] < 1.02 * quarters[1], "memory grows"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=17, help="for each number of processes")
    parser.add_argument("--processes", type=int, nargs="*", default=[1, 2], help="more than one are sharded")
    parser.add_argument("--steps", type=int, default=2000, help="of the long run")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a fresh one")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"Seed {args.seed}")
    with tempfile.TemporaryDirectory() as name:
        draw_clips(Path(name, "clips"), 7)
        for processes in args.processes:
            kills(Path(name), args.kills, processes, random.Random(args.seed))
        if args.steps:
            memory(Path(name), args.steps)


if __name__ == "__main__":
    main()
