"""Train each recipe of the gaming-PC table for a few steps, and compare the allocator's peaks with the plan."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import hollow_files
from benchmarks.machines import JOBS, Job
from h3core.device import GIB, pinning_limit
from h3core.media.clip import Clip
from h3core.media.write import write_mp4
from tests.simulated_card.build import Card

CLIP_FRAMES = (22, 124, 39, 124, 56)  # a recipe cuts the longer ones to its own length
PLAN_TOLERANCE = 0.1
RUNS = [(job, system) for job in JOBS for system in job.systems]


def write_inputs(folder: Path) -> None:
    """The model's files, clips of several lengths, and photos. Their captions differ in length too."""
    hollow_files.write_base(folder / "base")
    hollow_files.write_pruned_int8(folder / "pruned_int8.safetensors")
    hollow_files.write_nvfp4_encoder(folder / "text_encoder.safetensors", folder / "base")
    hollow_files.write_comfyui_vaes(folder / "vae.safetensors", folder / "audio_vae.safetensors")
    (folder / "photos").mkdir()
    for index, frames in enumerate(CLIP_FRAMES):
        sound = np.random.default_rng(index).normal(0, 0.1, (2, 32_000 * frames // 24 + 800)).astype(np.float32)
        write_mp4(folder / f"clips/{index}.mp4", Clip(np.full((frames, 480, 832, 3), 40 * index, np.uint8), sound))
        Image.new("RGB", (768, 768), (90, 40 * index, 9)).save(folder / f"photos/{index}.png")
        for kind in ("clips", "photos"):
            (folder / f"{kind}/{index}.txt").write_text("m4ren walks" + " on and on" * 6 * index)
    for name in ("source", "target"):
        shutil.copytree(folder / "clips", folder / "pairs" / name)


def dry_run(job: Job, system: str, folder: Path) -> dict[str, float] | None:
    """The figures of one run, in a process of its own. None if it failed."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    for part in (folder / "cache").glob("*/*"):
        if part.name != "digests":  # each run encodes, tunes and generates for itself; only the hashing is spared
            shutil.rmtree(part)
    pinned = min(job.ram * GIB, pinning_limit(job.ram * GIB, system))
    card = Card(mib=job.free_on_card * 1024, pinned_mib=int(pinned) >> 20, values=False, process_mib=14 * 1024)
    command = [sys.executable, "-m", "benchmarks.dry_run.one_run", job.recipe, system]
    with (folder / f"{job.recipe}-{system}.log").open("w") as log:
        ended = subprocess.run(command, cwd=folder, env=card.environment(), stdout=subprocess.PIPE, stderr=log)
    if ended.returncode:
        print(Path(log.name).read_text()[-4000:], file=sys.stderr)
        return None
    return json.loads(ended.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="recipes and systems to keep to")
    parser.add_argument("--folder", type=Path, help="keep the files and each run's log there")
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).absolute()
        if not (folder / "photos").exists():
            write_inputs(folder)
        print("| Recipe | System | Card | Planned | Allocated | Reserved | Host, planned | Pinned |")
        print("|---" * 8 + "|")
        for job, system in RUNS:
            if not set(args.only) <= {job.recipe, system}:
                continue
            found = dry_run(job, system, folder)
            cells = [f"{size / GIB:.1f}" for size in found.values()] if found else ["failed"]
            print("", job.recipe, system, job.free_on_card, *cells, "", sep=" | ", flush=True)
            failed |= not found or abs(found["planned"] - found["allocated"]) > PLAN_TOLERANCE * found["allocated"]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
