"""Find where a run goes on from."""

from __future__ import annotations

import logging
from pathlib import Path

from h3core.custom_modules.parallel.processes import Processes
from h3core.engine.base_model import open_transformer
from h3core.engine.config import RunConfig
from h3core.engine.output import checkpoints, folder
from h3core.engine.output.checkpoints import Checkpoint
from h3core.engine.output.home import TRANSFORMER_KEYS
from h3core.engine.output.marker import RUN_MARKER, read_record
from h3core.engine.output.provenance import changes_asked_for, check_changes, check_same_base, fingerprint
from h3core.engine.output.settings import training_settings
from h3core.engine.pace import check_time_is_left
from h3core.engine.stages.blueprint import Blueprint
from h3core.errors import ConfigError
from h3core.evaluation.history import PROBES_FILE
from h3core.files import copy_file, make_output_folder

KEY = "resume_from_checkpoint"
CARRIED_OVER = (
    "metrics.jsonl",
    "validation/metrics.jsonl",
    f"validation/{PROBES_FILE}",
    "validation/*/baseline.safetensors",
)

logger = logging.getLogger(__name__)


def checkpoint_to_resume(config: RunConfig, processes: Processes) -> Checkpoint | None:
    """Find the newest complete checkpoint in the run's folder, or else the one that the config names, or None."""
    output_dir = Path(config.output_dir)
    if config.resume_from_checkpoint and Path(config.resume_from_checkpoint).resolve().is_relative_to(
        output_dir.resolve()
    ):
        raise ConfigError(KEY, "is inside output_dir, whose later steps would be overwritten. Choose a new output_dir.")
    whole = checkpoints.whole_ones(output_dir / "checkpoints", processes)
    checkpoint = next((found for found in whole if not is_given_up(found, config)), None)
    if checkpoint is None:
        folder.check_nothing_is_lost(config)
        if config.resume_from_checkpoint:
            checkpoint = named_checkpoint(Path(config.resume_from_checkpoint), processes)
    if checkpoint:
        folder.check_continues(config, checkpoint)
    return checkpoint


def is_given_up(checkpoint: Checkpoint, config: RunConfig) -> bool:
    """Whether a checkpoint that was saved at a failure is passed over, as if the failure had left none.

    It is if the config cannot continue it, or if a change may be meant to undo what its last steps did: any change of
    an optimizer, and any at all after steps that were not finite.
    """
    is_result = read_record(Path(config.output_dir, RUN_MARKER)).get("result") == checkpoint.step
    if not checkpoint.state.get("rescue") or is_result:
        return False
    changes = changes_asked_for(checkpoint, config, {"settings": training_settings(config)})
    reasons = [text for key, text in changes.items() if checkpoint.state["dropped"] or "optimizer" in key.split(".")]
    fix = " To use it all the same, give it as resume_from_checkpoint with a new output_dir."
    try:
        folder.check_continues(config, checkpoint)
    except ConfigError as error:
        reasons, fix = [f"{error.key} has changed"], ""
    if reasons:
        message = "%s was saved when the run ended early. It is set aside, because %s.%s"
        logger.warning(message, checkpoint.folder, "; ".join(reasons), fix)
    return bool(reasons)


def check_can_resume(blueprint: Blueprint, checkpoint: Checkpoint) -> None:
    """Compare the scanned run with its checkpoint, before any time is spent. A base with another name is read now."""
    config, saved = blueprint.config, checkpoint.state["identity"]
    if not checkpoint.folder.is_relative_to(config.output_dir):
        check_time_is_left(config, checkpoint.state)
    if any(saved.get(key) != getattr(config, key) for key in TRANSFORMER_KEYS):
        check_same_base(config, fingerprint(open_transformer(config, blueprint.model)), checkpoint)
    check_changes(blueprint, checkpoint)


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
    for file in (file for pattern in CARRIED_OVER for file in origin.glob(pattern)):
        target = output_dir / file.relative_to(origin)
        if file.suffix == ".safetensors":
            make_output_folder(target.parent)
        copy_file(file, target)
