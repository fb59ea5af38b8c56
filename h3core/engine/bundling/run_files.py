"""Copy into a bundle the files that its config names, and what its run has written so far."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from h3core.custom_modules.parallel.processes import Processes
from h3core.data.cache.bundled import BUNDLE_FILES
from h3core.engine.config import RunConfig
from h3core.engine.output.checkpoints import Checkpoint, open_whole
from h3core.engine.output.marker import RUN_MARKER
from h3core.engine.output.resuming import CARRIED_OVER
from h3core.engine.output.saved_steps import verdict_on
from h3core.errors import CheckpointError
from h3core.files import copy_file
from h3core.reporting.run_log import LOG_FILE
from h3core.weights.stored_lora import PEFT_CONFIG, PEFT_FILE, lora_file_in

HISTORY = (RUN_MARKER, LOG_FILE, "metrics.jsonl", "validation", "logs")


@dataclass
class NamedFiles:
    """Copies the small files that a config names. Each gets a folder of its own, so it keeps its name."""

    bundle: Path
    originals: dict[str, str] = field(default_factory=dict)  # by their places in the bundle

    def take_all(self, values: dict[str, Any]) -> None:
        """Copy the LoRAs and the likeness models of a config's `values`, and point the values to the copies."""
        for adapter in filter(None, (values["lora"], *values["adapters"].values(), *values["frozen_adapters"])):
            if adapter["path"] and os.path.isabs(adapter["path"]) and (file := lora_file_in(Path(adapter["path"]))):
                files = [file, *[file.with_name(PEFT_CONFIG)] * (file.name == PEFT_FILE)]
                adapter["path"] = self.take(Path(adapter["path"]), files)
        for trainer in values["trainers"]:
            if trainer["likeness_model"] and os.path.isabs(folder := Path(trainer["likeness_model"])):
                trainer["likeness_model"] = self.take(folder, [*folder.glob("*.json"), *folder.glob("*.safetensors")])

    def take(self, path: Path, files: list[Path]) -> str:
        """Copy a file, or these `files` of a folder, and return the copy's name in the config."""
        place = f"{BUNDLE_FILES}/{len(self.originals)}/{path.name}"
        for file in files:
            copy_file(
                file,
                self.bundle / place / file.name if path.is_dir() else self.bundle / Path(place).with_name(file.name),
            )
        self.originals[place] = str(path)
        return f"./{place}"


def copy_run(config: RunConfig, checkpoint: Checkpoint, target: Path) -> None:
    """Copy a checkpoint with its run's curves and samples, and the LoRAs of that step and of the best one so far.

    Of another run, from which this one is to branch off, only the curves come along.
    """
    origin, is_own = checkpoint.folder.parent.parent, checkpoint.folder.is_relative_to(config.output_dir)
    best = verdict_on(config, origin).best if is_own else None
    steps = {checkpoint.step, *[best.step] * (best.step <= checkpoint.step)} if best else {checkpoint.step}
    patterns = [*HISTORY, *(f"loras/step-{step}" for step in steps)] if is_own else CARRIED_OVER
    for path in (path for pattern in patterns for path in origin.glob(pattern)):
        (shutil.copytree if path.is_dir() else copy_file)(path, target / path.relative_to(origin))
    copy = target / "checkpoints" / f"step-{checkpoint.step}"
    shutil.copytree(checkpoint.folder, copy)
    if open_whole(copy, Processes()) is None:
        raise CheckpointError(f"{checkpoint.folder} changed while it was copied. Stop the run, and bundle it again.")
