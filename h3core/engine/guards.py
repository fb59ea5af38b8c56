"""Stop a run that cannot be learning."""

from __future__ import annotations

import logging

from h3core.engine.training import Training
from h3core.errors import TrainingError
from h3core.trainers.frozen_base import has_learned

logger = logging.getLogger(__name__)

FIRST_STEPS = 5


def drop_step(training: Training, step: int, fault: str) -> None:
    """Every process knows of the fault, so all of them drop the step."""
    training.dropped += 1
    message = f"Step {step} gave {fault}. The weights were not changed."
    if training.dropped >= min(training.config.max_dropped_steps, training.config.max_train_steps):
        mend = "Check those samples, or lower optimizer.learning_rate."
        raise TrainingError(f"{message} That makes {training.dropped} in a row. {mend}")
    logger.warning("%s Training goes on.", message)


def check_adapters_move(training: Training) -> None:
    """A warm-up's first step has a learning rate of 0, so a run of one step proves nothing."""
    for name in training.config.adapters_in_use():
        users = [t.cfg for t in training.trainers if name in (t.cfg.attn_config.adapters or ())]
        before, now, end = (
            max(cfg.steps_taken_by(step) for cfg in users)
            for step in (training.step - 1, training.step, training.config.max_train_steps)
        )
        if before < now == max(2, min(FIRST_STEPS, end)) and not has_learned(training.transformer, name):
            mend = "Check its learning rate, and that the loss depends on the transformer."
            raise TrainingError(f"The adapter '{name}' is still all zero after {now} steps of training. {mend}")
