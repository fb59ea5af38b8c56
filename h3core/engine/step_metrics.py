"""A step's line in `metrics.jsonl`, from the outcomes of all samples on all processes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from h3core.custom_modules.parallel.collectives import gather_texts, largest, summed
from h3core.device import peak_memory_gib, peak_reserved_gib
from h3core.engine.optim.scheduled import ScheduledOptimizer
from h3core.trainers.basic import BasicTrainer, Outcome

MOST_NAMED = 8  # samples, in a message


class StepReporter:
    """Averages the outcomes of all processes. They agree on the metrics' names once, and then send numbers only."""

    def __init__(self, trainers: Sequence[BasicTrainer], device: torch.device) -> None:
        self.trainers, self.device = trainers, device
        self.names: list[str] = []

    def report(
        self, outcomes: list[Outcome], norms: Mapping[ScheduledOptimizer, torch.Tensor]
    ) -> tuple[dict[str, float], str | None]:
        """Return the step's metrics, and what was not finite, if anything. Every process gets the same answer."""
        outcomes, norm_by_owner = self.read_from_device(outcomes, norms)
        values = defaultdict(list)
        for outcome in outcomes:
            for name, value in outcome.figures.items():
                values[f"{outcome.trainer}/{name}"].append(value)
        new_names = [name for name in values if name not in self.names]
        broken = [outcome for outcome in outcomes if not math.isfinite(outcome.figures["loss"])]
        own = [len(new_names), len(broken), peak_memory_gib(self.device), peak_reserved_gib(self.device)]
        any_new, any_broken, allocated, reserved = largest(own)
        if any_new:
            self.names += dict.fromkeys(gather_texts(new_names))
        totals = summed([number for name in self.names for number in (sum(values[name]), len(values[name]))])
        pairs = zip(self.names, totals[::2], totals[1::2], strict=True)
        means = {name: total / count for name, total, count in pairs if count}

        metrics = {
            "loss": sum(
                trainer.cfg.loss_weight * means.get(f"{trainer.log_name}/loss", 0) for trainer in self.trainers
            ),
            "grad_norm": math.hypot(*norm_by_owner.values()),
            "peak_memory_gib": allocated,
            "peak_reserved_gib": reserved,
            **means,
            **{f"{owner}/grad_norm": norm for owner, norm in norm_by_owner.items() if owner},
        }
        if not any_broken and math.isfinite(metrics["grad_norm"]):
            return metrics, None
        suspects = [f"trainer '{part.trainer}' on {part.sample}" for part in (broken if any_broken else outcomes)]
        samples = list(dict.fromkeys(gather_texts(suspects)))[:MOST_NAMED]
        fault = f"a {'loss' if any_broken else 'gradient'} that is not finite, with a peak of {allocated:.1f} GiB"
        return metrics | {"dropped": 1}, f"{fault}: {'; '.join(samples)}"

    def read_from_device(
        self, outcomes: list[Outcome], norms: Mapping[ScheduledOptimizer, torch.Tensor]
    ) -> tuple[list[Outcome], dict[str | None, float]]:
        """Turn the outcomes and the gradients' norms into numbers. On one process this is the step's only wait."""
        tensors = [value for outcome in outcomes for value in outcome.figures.values() if torch.is_tensor(value)]
        tensors = [tensor.to(self.device, torch.float32).mean() for tensor in (*norms.values(), *tensors)]
        numbers = iter(torch.stack(tensors).tolist() if tensors else ())
        norm_by_owner = {optimizer.owner: next(numbers) for optimizer in norms}
        read = []
        for outcome in outcomes:
            metrics = {
                name: next(numbers) if torch.is_tensor(value) else value for name, value in outcome.figures.items()
            }
            read.append(outcome._replace(figures=metrics))
        return read, norm_by_owner
