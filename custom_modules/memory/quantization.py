"""Frozen linear layers in int8, fp8 or NF4. Only the weights are quantised; products run in the model's dtype."""

from __future__ import annotations

from typing import Any, Literal

import torch

from h3core.errors import ConfigError

Scheme = Literal["int8", "fp8", "nf4"]
NF4_BLOCK = 64
FP8 = torch.float8_e4m3fn


def bitsandbytes_ops() -> Any:
    try:
        import bitsandbytes  # noqa: F401  registers the operators
    except ImportError:
        raise ConfigError("memory.quantize", "int8 and nf4 need bitsandbytes: pip install bitsandbytes") from None
    return torch.ops.bitsandbytes


def quantize(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """Integer codes, and float32 scales for each row or, in NF4, each 64 weights."""
    if scheme == "nf4":
        codes, scales = bitsandbytes_ops().quantize_4bit(weight.contiguous(), NF4_BLOCK, "nf4", torch.uint8)
        return codes, scales
    if scheme == "int8":
        # The kernel takes float16 only, so each row is brought into its range first.
        largest = weight.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30)
        codes, *_ = bitsandbytes_ops().int8_vectorwise_quant((weight / largest).half())
        return codes, largest / 127
    scales = weight.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / torch.finfo(FP8).max
    return (weight / scales).to(FP8).view(torch.uint8), scales


class QuantizedLinear(torch.nn.Linear):
    """`weight` holds the codes. The layer has no bias, as none of H3's large projections do."""

    def __init__(self, weight: torch.Tensor, scheme: Scheme) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.scheme = scheme
        if weight.is_meta:  # only the shapes, for the planner
            count = weight.numel()
            shapes = (
                ((count // 2, 1), (-(-count // NF4_BLOCK),)) if scheme == "nf4" else (weight.shape, (len(weight), 1))
            )
            codes = weight.new_empty(shapes[0], dtype=torch.int8 if scheme == "int8" else torch.uint8)
            scales = weight.new_empty(shapes[1], dtype=torch.float32)
        else:
            codes, scales = quantize(weight, scheme)
        self.weight, self.scales = (torch.nn.Parameter(tensor, requires_grad=False) for tensor in (codes, scales))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        shape = (self.out_features, self.in_features)
        output: torch.Tensor = QuantizedProduct.apply(inputs, self.weight, self.scales, self.scheme, shape)
        return output


def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype
) -> torch.Tensor:
    if scheme == "nf4":
        weight: torch.Tensor = torch.ops.bitsandbytes.dequantize_4bit(codes, scales, NF4_BLOCK, "nf4", shape, dtype)
        return weight
    return (codes.view(FP8) if scheme == "fp8" else codes).to(dtype).mul_(scales)


class QuantizedProduct(torch.autograd.Function):
    """Dequantises again in the backward pass; plain autograd would keep every dequantised weight."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        scheme: Scheme,
        shape: tuple[int, int],
    ) -> torch.Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.scheme, ctx.shape = scheme, shape
        return torch.nn.functional.linear(inputs, dequantize(codes, scales, scheme, shape, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        return grad @ dequantize(codes, scales, ctx.scheme, ctx.shape, grad.dtype), None, None, None, None
