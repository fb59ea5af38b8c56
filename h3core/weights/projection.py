"""Fit an update of the full AdaLN layers to layers that read a time table, as pruned and folded ones do.

The full layers read z(t), the SiLU of the time embedding. Least squares gives z(t) = c + V table(t). So a change D of
a full weight equals a change D V of the narrow weight, and D c of its bias. V and c belong to one table alone, so the
result is made again for each loaded model, and is never written to a file.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from h3core.errors import CheckpointError
from h3core.weights import kinds
from h3core.weights.differences import Update, check_differences, is_adaln
from h3core.weights.lora_dialects import check_fits

logger = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]  # of a model's weights and biases, by name


class TimeFit(NamedTuple):
    """z(t) = offset + slopes @ table(t). `residual` is the fit's error, as a share of how much z(t) varies."""

    slopes: torch.Tensor  # (full width, table's width)
    offset: torch.Tensor  # (full width,)
    residual: float


def fit_to_table(curve: torch.Tensor, table: torch.Tensor) -> TimeFit:
    """Fit `curve`, which has z(t) at the time of each of the table's rows."""
    curve, table = curve.double().cpu(), table.double().cpu()
    varying, columns = curve - curve.mean(dim=0), table - table.mean(dim=0)
    slopes = (torch.linalg.pinv(columns) @ varying).T
    residual = (varying - columns @ slopes.T).norm() / varying.norm().clamp(min=1e-30)
    return TimeFit(slopes, curve.mean(dim=0) - slopes @ table.mean(dim=0), residual.item())


def project(update: Update, fits: Mapping[str, TimeFit]) -> Update:
    """Replace the changes of the layers in `fits` by differences of their narrow weights and their biases."""
    lora, differences = dict(update.lora), dict(update.differences)
    for layer, fit in fits.items():
        basis = torch.cat([fit.slopes, fit.offset[:, None]], dim=1).float()
        parts = [pair.up @ (pair.scale * pair.down @ basis)] if (pair := lora.pop(layer, None)) else []
        if (whole := differences.get(f"{layer}.weight")) is not None:
            parts.append(whole @ basis)
        change = torch.stack(parts).sum(dim=0)
        differences[f"{layer}.weight"] = change[:, :-1]
        differences[f"{layer}.bias"] = change[:, -1] + differences.get(f"{layer}.bias", 0)
    return Update(lora, differences)


def adaln_widths(update: Update) -> dict[str, int]:
    """Find the layers that read the time and whose matrix the update changes, with the width that it expects."""
    layers = (layer for layer in update.layers if layer.endswith((".adaln_proj.linear", "norm_out.linear")))
    return {layer: width for layer in layers if (width := update.input_width(layer))}


def check_update(update: Update, shapes: Shapes, path: Path | str, full_width: int | None = None) -> None:
    """Raise unless the update fits a model. With `full_width`, it must fit once its AdaLN keys are projected."""
    widened = {f"{layer}.weight" for layer in adaln_widths(update)} if full_width else set()
    shapes = {name: (shape[0], full_width or 0) if name in widened else shape for name, shape in shapes.items()}
    is_pruned = not any(name.startswith("time_embedder") for name in shapes)
    if is_pruned and any(layer.startswith("time_embedder") for layer in update.layers):
        raise CheckpointError(f"{path} changes the time embedder, and a pruned file has none. Use an unpruned base.")
    linears = {name.removesuffix(".weight"): shape for name, shape in shapes.items() if len(shape) == 2}
    check_fits(update.lora, linears, path)
    check_differences(update.differences, shapes, path)


def check_same_table(update: Update, about: Mapping[str, Any], path: Path | str, partition: str | None) -> None:
    """Look at AdaLN keys that were made for a pruned file, before they are used on one of this `partition`.

    No file says which table its keys are for. But the partitions' tables differ, so that much can be refused.
    """
    if not adaln_widths(update):
        return
    made_for = about.get("partition") or kinds.partition_named(Path(path).name)
    problem = f"The AdaLN keys of {path} are right only for the pruned file that they were made for"
    has_differences = any(map(is_adaln, update.differences))
    if has_differences and made_for and partition and made_for != partition:
        names = kinds.ORIGINAL_FOLDERS
        fix = "Use the version of this LoRA for unpruned models."
        raise CheckpointError(f"{problem}, which is {names[made_for]}, and this one is {names[partition]}. {fix}")
    logger.warning("%s. Make sure that it is this one, or use the version of this LoRA for unpruned models.", problem)
