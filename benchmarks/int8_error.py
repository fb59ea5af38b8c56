"""The error of a LoRA's gradients with int8 products, against the same int8 weights dequantised.

It is measured on the miniature, and on one block of the released width with random weights. Of that block's hidden
channels, 1 in 200 leaves the norms 30 times as large as the others, as outlier channels do in trained models.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu.weights import RandomSource
from benchmarks.step import inputs_for
from h3core import stock
from h3core.custom_modules.loading import Storage, empty_transformer, load_weights
from h3core.custom_modules.lora.adapters import DEFAULT_ADAPTER, LoraConfig, add_lora, lora_targets, lora_weights
from h3core.custom_modules.memory.quantization import Quantize, set_int8_products
from h3core.files import read_json
from h3core.mini import MINI_FOLDER
from h3core.weights.source import DiffusersSource, open_source

WIDE_BLOCK = {"num_layers": 1, "num_refiner_layers": 0, "text_dim": 64}
WIDE_BLOCK |= {"time_embed_hidden_dim": 64, "time_embed_dim": 16}
OUTLIER_SPACING, OUTLIER_SIZE = 200, 30
CLIP, TEXT_ROWS, RANK = (22, 64, 64), 16, 16


@contextmanager
def emulated_int8() -> Iterator[None]:
    """The same integers through float64, which is 10 times as fast on a CPU without int8 instructions."""

    def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.cat([left.double() @ part.double() for part in right.split(1024, dim=1)], dim=1).int()

    with mock.patch.object(stock, "int8_product", product):
        yield


class WithOutliers(RandomSource):
    """The projections that read the norms are scaled down, so that their outputs keep their size."""

    def weight(self, name: str) -> torch.Tensor:
        weight = super().weight(name)
        if name.endswith((".norm1.weight", ".norm2.weight")):
            weight[::OUTLIER_SPACING] *= OUTLIER_SIZE
        if name.endswith(("to_q.weight", "to_k.weight", "to_v.weight", "ff.net.0.proj.weight")):
            weight /= (1 + OUTLIER_SIZE**2 / OUTLIER_SPACING) ** 0.5
        return weight


def load(config: dict[str, Any], source: DiffusersSource, quantize: Quantize | None, device: torch.device) -> Any:
    """In float32, with a LoRA whose second matrices are not zero, so that both have gradients."""
    model, lora = empty_transformer(config, torch.float32), LoraConfig(rank=RANK)
    load_weights(model, source, device, Storage(quantize=quantize))
    add_lora(model, DEFAULT_ADAPTER, lora, lora_targets(model, lora), seed=0)
    generator = torch.Generator().manual_seed(0)
    for name, weight in lora_weights(model, DEFAULT_ADAPTER).items():
        if ".lora_B." in name:
            weight.data.copy_(0.01 * torch.randn(weight.shape, generator=generator))
    return model


def gradient(model: Any, device: torch.device) -> torch.Tensor:
    """All of the LoRA's gradients in one vector, for random latents and a random target."""
    torch.manual_seed(0)
    model.zero_grad()
    outputs = model(**inputs_for(CLIP, model.config.text_dim, device, TEXT_ROWS), return_dict=False)
    torch.stack([(output - torch.randn_like(output)).square().mean() for output in outputs]).sum().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def error(found: torch.Tensor, expected: torch.Tensor) -> str:
    return f"{(found - expected).norm() / expected.norm():.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    device, folder = parser.parse_args().device, MINI_FOLDER / "transformer"
    models = {
        "miniature": (read_json(folder / "config.json"), open_source(folder)),
        "one wide block": (WIDE_BLOCK, WithOutliers(WIDE_BLOCK, device)),
    }
    print("| Model | Weights | Dequantised, against float32 weights | `forward`, against dequantised | `all` |")
    print("|---" * 5 + "|")
    for name, (config, source) in models.items():
        exact = gradient(load(config, source, None, device), device)
        schemes: tuple[Quantize, ...] = ("int8_convrot", "int8")
        for quantize in schemes:
            model = load(config, source, quantize, device)
            dequantised = gradient(model, device)
            errors = [error(dequantised, exact)]
            for mode in ("forward", "all"):
                set_int8_products(model, mode)
                with emulated_int8() if device.type == "cpu" else nullcontext():
                    errors.append(error(gradient(model, device), dequantised))
            print(f"| {name} | {quantize} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
