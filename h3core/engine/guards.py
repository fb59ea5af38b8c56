"""Stop a run that cannot be learning."""

from __future__ import annotations

import logging

from h3core.custom_modules.parallel.agreement import failing_together
from h3core.engine.training import Training
from h3core.errors import TrainingError
from h3core.trainers.frozen_base import has_learned

logger = logging.getLogger(__name__)

FIRST_STEPS = 5


def drop_step(training: Training, step: int, fault: str) -> None:
    """Count a dropped step, and stop the run after too many in a row. All processes call this together."""
    training.dropped += 1
    message = f"Step {step} gave {fault}. The weights were not changed."
    if training.dropped >= min(training.config.max_dropped_steps, training.config.max_train_steps):
        fix = "Check those samples, or lower optimizer.learning_rate."
        with failing_together():
            raise TrainingError(f"{message} This has happened {training.dropped} time(s) in a row. {fix}")
    logger.warning("%s Training goes on.", message)


def check_adapters_move(training: Training) -> None:
    """Stop if an adapter is still zero after its first steps. One is too few: a warm-up starts at a rate of 0."""
    for name in training.config.adapters_in_use():
        users = [t.cfg for t in training.trainers if name in (t.cfg.attn_config.adapters or ())]
        before, now, end = (
            max(cfg.steps_taken_by(step) for cfg in users)
            for step in (training.step - 1, training.step, training.config.max_train_steps)
        )
        if before < now == max(2, min(FIRST_STEPS, end)) and not has_learned(training.transformer, name):
            training.finished_step = None  # nothing is worth saving, and a resumed run would be past this check
            fix = "Check its learning rate, and that the loss depends on the transformer."
            raise TrainingError(f"The adapter '{name}' is still all zero after {now} steps of training. {fix}")
