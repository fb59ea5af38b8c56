"""A step's line in `metrics.jsonl`, from the outcomes of all samples on all processes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from h3core.custom_modules.parallel.processes import gather
from h3core.device import peak_memory_gib, peak_reserved_gib
from h3core.engine.optim.scheduled import ScheduledOptimizer
from h3core.trainers.basic import BasicTrainer, Outcome


class StepReport(NamedTuple):
    """The same on every process."""

    metrics: dict[str, float]
    fault: str | None  # what was not finite


def report_step(
    trainers: Sequence[BasicTrainer],
    outcomes: list[Outcome],
    norms: Mapping[ScheduledOptimizer, torch.Tensor],
    device: torch.device,
) -> StepReport:
    """Average the outcomes of all processes. This is the step's only wait for the device."""
    tensors = [value for outcome in outcomes for value in outcome.figures.values() if torch.is_tensor(value)]
    tensors = [tensor.to(device, torch.float32).mean() for tensor in (*norms.values(), *tensors)]
    numbers = iter(torch.stack(tensors).tolist() if tensors else ())
    norm_by_owner = {optimizer.owner: next(numbers) for optimizer in norms}
    own = [
        outcome._replace(figures={k: next(numbers) if torch.is_tensor(v) else v for k, v in outcome.figures.items()})
        for outcome in outcomes
    ]
    shares, allocated, reserved = zip(*gather((own, peak_memory_gib(device), peak_reserved_gib(device))), strict=True)
    outcomes = [outcome for share in shares for outcome in share]

    values = defaultdict(list)
    for outcome in outcomes:
        for name, value in outcome.figures.items():
            values[f"{outcome.trainer}/{name}"].append(value)
    means = {name: sum(numbers) / len(numbers) for name, numbers in values.items()}
    metrics = {
        "loss": sum(trainer.cfg.loss_weight * means.get(f"{trainer.log_name}/loss", 0.0) for trainer in trainers),
        "grad_norm": math.hypot(*norm_by_owner.values()),
        "peak_memory_gib": max(allocated),
        "peak_reserved_gib": max(reserved),
        **means,
        **{f"{owner}/grad_norm": norm for owner, norm in norm_by_owner.items() if owner},
    }

    broken = [outcome for outcome in outcomes if not math.isfinite(outcome.figures["loss"])]
    if not broken and math.isfinite(metrics["grad_norm"]):
        return StepReport(metrics, None)
    samples = list(dict.fromkeys(f"trainer '{outcome.trainer}' on {outcome.sample}" for outcome in broken or outcomes))
    fault = f"a {'loss' if broken else 'gradient'} that is not finite, with a peak of {max(allocated):.1f} GiB"
    return StepReport(metrics | {"dropped": 1}, f"{fault}: {'; '.join(samples[:8])}")
