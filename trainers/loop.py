"""The training loop."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from h3core.reporting.console import progress
from h3core.trainers.figures import step_figures
from h3core.trainers.parallel import average_gradients, gather
from h3core.trainers.training import Training


@dataclass
class Progress:
    """What a callback gets after each step."""

    step: int
    metrics: Mapping[str, float]  # the step's line in metrics.jsonl
    stop_requested: bool = False

    def save_and_stop(self) -> None:
        self.stop_requested = True


Callback = Callable[[Progress], object]


def run_loop(training: Training, callback: Callback | None) -> None:
    last, interval = training.config.max_train_steps, training.config.checkpointing_steps
    if training.step == 0:
        training.validate()
    with progress("Training", last, initial=training.step) as bar:
        for step in range(training.step + 1, last + 1):
            metrics = train_step(training, step)
            training.step = step
            training.log(metrics)
            bar.set_postfix(loss=f"{metrics['loss']:.4f}", refresh=False)
            bar.update()

            report = Progress(step, metrics)
            if callback:
                callback(report)
            stop = any(gather(report.stop_requested)) and step < last
            if stop or step == last or step % interval == 0:
                training.save()
            if stop:
                return
            training.validate()


def train_step(training: Training, step: int) -> dict[str, float]:
    started, outcomes = time.perf_counter(), []
    for trainer in training.trainers:
        if step % trainer.cfg.training_step_interval == 0 and not trainer.is_train_finished():
            # One scope for forward and backward: a recomputation under other adapters gives wrong gradients.
            with training.transformer.activate(trainer.active_in["training"]):
                outcomes += trainer.next_train_step(step)
    optimization = training.optimization
    average_gradients(list(optimization.masters.values()))
    figures = step_figures(step, training.trainers, outcomes, optimization.clip(), training.device)
    rate = optimization.step(step)
    return {"step": step, "loss": figures["loss"], "lr": rate, "step_time_s": time.perf_counter() - started, **figures}
