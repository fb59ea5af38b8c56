"""A step's line in `metrics.jsonl`, from the outcomes of all samples on all processes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from h3core.custom_modules.parallel.processes import gather
from h3core.device import peak_memory_gib
from h3core.trainers.basic import BasicTrainer, Outcome


def step_figures(
    trainers: Sequence[BasicTrainer], outcomes: list[Outcome], grad_norm: torch.Tensor, device: torch.device
) -> tuple[dict[str, float], str | None]:
    """The step's only wait for the device. Also says, the same on every process, what was not finite."""
    tensors = [value for outcome in outcomes for value in outcome.figures.values() if torch.is_tensor(value)]
    numbers = iter(torch.stack([t.to(device, torch.float32).mean() for t in (grad_norm, *tensors)]).tolist())
    norm = next(numbers)
    mine = [
        outcome._replace(figures={k: next(numbers) if torch.is_tensor(v) else v for k, v in outcome.figures.items()})
        for outcome in outcomes
    ]
    shares, peaks = zip(*gather((mine, peak_memory_gib(device))), strict=True)
    everyone = [outcome for share in shares for outcome in share]

    values = defaultdict(list)
    for outcome in everyone:
        for name, value in outcome.figures.items():
            values[f"{outcome.trainer}/{name}"].append(value)
    means = {name: sum(numbers) / len(numbers) for name, numbers in values.items()}
    loss = sum(trainer.cfg.loss_weight * means.get(f"{trainer.log_name}/loss", 0.0) for trainer in trainers)
    figures = {"loss": loss, "grad_norm": norm, "peak_memory_gib": max(peaks), **means}

    broken = [outcome for outcome in everyone if not math.isfinite(outcome.figures["loss"])]
    if not broken and math.isfinite(norm):
        return figures, None
    samples = list(dict.fromkeys(f"trainer '{outcome.trainer}' on {outcome.sample}" for outcome in broken or everyone))
    fault = f"a {'loss' if broken else 'gradient'} that is not finite, with a peak of {max(peaks):.1f} GiB"
    return figures | {"dropped": 1}, f"{fault}: {'; '.join(samples[:8])}"
