"""The training loop."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from h3core.custom_modules.parallel.agreement import failing_together
from h3core.custom_modules.parallel.collectives import largest
from h3core.engine.guards import check_adapters_move, drop_step
from h3core.engine.output import requests
from h3core.engine.training import Training
from h3core.reporting.console import progress

logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """What a callback gets after each step."""

    step: int
    metrics: Mapping[str, float]  # the step's line in metrics.jsonl
    stop_requested: bool = False

    def save_and_stop(self) -> None:
        """Have the run write a checkpoint after this step, and return."""
        self.stop_requested = True


Callback = Callable[[Progress], object]


def run_loop(training: Training, callback: Callback | None) -> None:
    config, pace, saved_at = training.config, training.pace, time.monotonic()
    training.live_report.start_clock(training.step)
    with progress("Training", pace.last_step, initial=training.step) as bar:
        while training.step < pace.last_step:
            step = training.step + 1
            with pace.timing("step"):
                metrics = train_step(training, step)
            last = pace.last_step
            if not metrics and step < last and all(trainer.is_train_finished() for trainer in training.trainers):
                logger.info("All trainers have finished after step %d. The result is saved as step %d.", step - 1, last)
                step = last
            if step == last < config.max_train_steps:
                logger.info("max_train_hours ends the run at step %d, with its schedule completed.", step)
            bar.update(step - training.step)
            training.step, report = step, Progress(step, metrics)
            if metrics:
                training.log(metrics)
                check_adapters_move(training)
                bar.set_postfix(loss=f"{metrics['loss']:.4f}", refresh=False)
                with failing_together():
                    if callback:
                        callback(report)
            overdue = time.monotonic() - saved_at > 60 * (config.checkpointing_minutes or math.inf)
            stop, sample = (
                training.writes and requests.take(training.folder, r) for r in (requests.STOP, requests.SAMPLE)
            )
            stop, sample, overdue = map(bool, largest([stop or report.stop_requested, sample, overdue]))
            if sample:
                training.asked_to_validate = step
            # Where processes share passes, a failure within one ends the run, so validation comes after a checkpoint.
            at_risk = training.processes.replica_size > 1 and bool(training.due_for_validation())
            is_due = (overdue or step % config.checkpointing_steps == 0) and pace.has_time_for("save")
            if stop or is_due or at_risk or step == last:
                with pace.timing("save"):
                    training.save()
                saved_at = time.monotonic()
            if stop and step < last:
                return
            if step == last or sample or not training.due_for_validation() or pace.has_time_for("validation"):
                training.validate()
            if training.live_report.is_due():
                training.report()


def train_step(training: Training, step: int) -> dict[str, float]:
    """Let each trainer whose turn it is add its gradients, step the optimizers, and return the step's metrics.

    If all of those trainers have finished, nothing happens, and there are no metrics.
    """
    started, outcomes, optimization = time.perf_counter(), [], training.optimization
    active = [trainer for trainer in training.trainers if trainer.cfg.is_turn(step) and not trainer.is_train_finished()]
    position = training.pace.advance(step)
    if not active:
        return {}
    for runner in training.assembly.blueprint.runners:
        runner.reach(position, training.config.max_train_steps)
    for trainer in active:
        # One scope for forward and backward: a recomputation under other adapters gives wrong gradients.
        with training.transformer.activate(trainer.active_in["training"]):
            outcomes += trainer.next_train_step(step)
    norms = optimization.reduce()
    metrics, fault = training.reporter.report(outcomes, norms)
    if fault:
        drop_step(training, step, fault)
    else:
        training.finished_step = None  # from here on, the weights are no longer that step's
        optimization.step(step, position)
        training.dropped = 0
    optimization.drop_gradients()
    training.note_finished_step(step)
    if not fault:
        for trainer in active:
            with training.transformer.activate(trainer.active_in["training"]):
                trainer.after_optimizer_step(step)
    rates = {f"{optimizer.owner}/lr": optimizer.rate_at(position) for optimizer in norms if optimizer.owner}
    timing = {"lr": optimization.optimizers[0].rate_at(position), "step_time_s": time.perf_counter() - started}
    return {"step": step, "loss": metrics["loss"], **timing, **metrics, **rates}
