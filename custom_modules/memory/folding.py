"""Fold a frozen AdaLN. Its input depends on the scalar time alone, so a few basis vectors describe it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from h3core.errors import CheckpointError

TABLE_ROWS = 1025
WIDTHS = (8, 12, 16, 24, 32, 48, 64)
USUAL_WIDTH = 16  # what the planner counts on
ROWS_AT_ONCE = 8192


def look_up(table: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
    """Interpolate linearly in a table over [0, 1], to (times, width)."""
    position = times.float().clamp(0, 1) * (len(table) - 1)
    below = position.floor().clamp(max=len(table) - 2)
    return table[below.long()].lerp(table[below.long() + 1], (position - below)[:, None])


class FoldedAdaLN(torch.nn.Module):
    """Stands in for the stock `adaln_proj`. It reads a row of the time table, in float32 and with no SiLU."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(weight.shape[1], len(weight), device="meta")
        self.linear.weight = torch.nn.Parameter(weight.float(), requires_grad=False)
        self.linear.bias = torch.nn.Parameter(bias.float(), requires_grad=False)
        self.output_dtype = dtype

    def values(self, coordinates: torch.Tensor) -> torch.Tensor:
        values: torch.Tensor = self.linear(coordinates[:, : self.linear.in_features])
        return values.to(self.output_dtype)

    def forward(self, coordinates: torch.Tensor) -> Any:
        return self.values(coordinates).view(3 * len(coordinates), -1).chunk(6, dim=-1)


class FoldedNormOut(FoldedAdaLN):
    """Stands in for the stock `norm_out` of a pruned file, which has no time embedder to feed it."""

    def __init__(self, norm_out: Any) -> None:
        super().__init__(norm_out.linear.weight, norm_out.linear.bias, norm_out.norm.weight.dtype)
        self.norm = norm_out.norm

    def forward(self, rows: torch.Tensor, coordinates: torch.Tensor, time_indices: torch.Tensor) -> Any:  # type: ignore[override]
        shift, scale = self.values(coordinates)[time_indices].chunk(2, dim=-1)
        return torch.addcmul(shift, self.norm(rows), 1 + scale)


class TimeBasis:
    """The principal directions of `embed`, the curve from a time to AdaLN's input."""

    def __init__(self, embed: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> None:
        curve = embed(torch.linspace(0, 1, TABLE_ROWS, device=device)).double()
        self.mean = curve.mean(dim=0)
        self.vectors = torch.linalg.svd(curve - self.mean, full_matrices=False).Vh[: WIDTHS[-1]].T  # (dim, width)
        self.table = ((curve - self.mean) @ self.vectors).float()
        # Half-way between the table's rows, where interpolation is worst, and the conditions' times.
        between = (torch.linspace(0, TABLE_ROWS - 2, 61).round() + 0.5) / (TABLE_ROWS - 1)
        probes = torch.cat([between, torch.tensor([0.0, 0.999, 1.0])]).to(device)
        self.probe_inputs, self.probe_coordinates = embed(probes), look_up(self.table, probes)

    def fold(self, weight: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype) -> tuple[FoldedAdaLN, float]:
        """The narrowest fold whose error, at every probed time, is below that of rounding the exact values to bf16.

        Also returns that error, as a share of the rounding's.
        """
        device = self.table.device
        inputs = torch.cat([self.probe_inputs, self.mean[None].float(), self.vectors.T.float()])
        products = torch.cat([inputs @ part.to(device).float().T for part in weight.split(ROWS_AT_ONCE)], dim=1)
        exact, at_mean, slopes = products.split([len(self.probe_inputs), 1, self.vectors.shape[1]])
        exact, at_mean = exact + bias.to(device).float(), at_mean[0] + bias.to(device).float()
        rounding = (exact.bfloat16().float() - exact).norm(dim=1).clamp(min=1e-30)
        for width in WIDTHS:
            folded = self.probe_coordinates[:, :width] @ slopes[:width] + at_mean
            error = ((folded - exact).norm(dim=1) / rounding).max().item()
            if error < 1:
                return FoldedAdaLN(slopes[:width].T.clone(memory_format=torch.contiguous_format), at_mean, dtype), error
        raise CheckpointError(
            f"AdaLN cannot be folded: with {WIDTHS[-1]} basis vectors its error is {error:.1f} times bf16's rounding. "
            "Set memory.fold_adaln to false."
        )
