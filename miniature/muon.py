"""Muon in float32. torch's own orthogonalises in bf16, which is hundreds of times slower on most CPUs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

NARROWEST_MATRIX = 100  # input and output projections are narrower, and learn better with Adam


def orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    """Push the singular values toward 1 with five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum for hidden matrices and Adam for the rest, scaled to share one learning rate."""

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(self._direction(weight, weight.grad), alpha=group["lr"])

    def _direction(self, weight: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        state = self.state[weight]
        if not state:
            state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        state["step"] += 1
        mean = state["mean"].lerp_(grad, 0.1)
        if weight.ndim == 2 and min(weight.shape) >= NARROWEST_MATRIX:
            return orthogonalise(grad.lerp(mean, 0.9)) * 0.2 * max(weight.shape) ** 0.5
        square = state["square"].lerp_(grad.square(), 0.01) / (1 - 0.99 ** state["step"])
        return mean / (1 - 0.9 ** state["step"]) / (square.sqrt() + 1e-10)
