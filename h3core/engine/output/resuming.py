"""Find where a run goes on from."""

from __future__ import annotations

import shutil
from pathlib import Path

from h3core.custom_modules.parallel.collectives import gather, run_on_all_ranks
from h3core.custom_modules.parallel.processes import Processes
from h3core.engine.config import RunConfig
from h3core.engine.output import checkpoints, folder
from h3core.engine.output.checkpoints import Checkpoint
from h3core.errors import ConfigError
from h3core.files import make_output_folder

KEY = "resume_from_checkpoint"


def checkpoint_to_resume(config: RunConfig, processes: Processes) -> Checkpoint | None:
    """Find the newest complete checkpoint in the run's folder, or else the one that the config names, or None."""
    output_dir = Path(config.output_dir)
    if config.resume_from_checkpoint and Path(config.resume_from_checkpoint).resolve().is_relative_to(
        output_dir.resolve()
    ):
        raise ConfigError(KEY, "is inside output_dir, whose later steps would be overwritten. Choose a new output_dir.")
    checkpoint = checkpoints.newest_whole(output_dir / "checkpoints", processes)
    if checkpoint is None:
        leftover = folder.check_nothing_is_lost(config)
        gather(None)  # all have looked before the first moves anything
        run_on_all_ranks(lambda: folder.set_aside(leftover) if leftover and processes.rank == 0 else None)
        if config.resume_from_checkpoint:
            checkpoint = named_checkpoint(Path(config.resume_from_checkpoint), processes)
    if checkpoint:
        folder.check_continues(config, checkpoint)
    return checkpoint


def named_checkpoint(path: Path, processes: Processes) -> Checkpoint:
    checkpoint = checkpoints.open_whole(path, processes)
    if checkpoint is None:
        others = checkpoints.numbered(path.parent) or checkpoints.numbered(path / "checkpoints")
        fix = f"Choose from: {', '.join(map(str, others))}." if others else "Give a run's checkpoints/step-N."
        raise ConfigError(KEY, f"{path} is not a complete checkpoint. {fix}")
    return checkpoint


def carry_over(checkpoint: Checkpoint, output_dir: Path) -> None:
    """Copy the curves and health baselines of the run that a new folder branches off."""
    origin = checkpoint.folder.parent.parent
    if origin == output_dir:
        return
    for pattern in ("metrics.jsonl", "validation/metrics.jsonl", "validation/*/baseline.safetensors"):
        for file in origin.glob(pattern):
            target = output_dir / file.relative_to(origin)
            if file.suffix == ".safetensors":
                make_output_folder(target.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
