"""Frozen linear layers in int8, fp8 or NF4. Only the weights are quantised; products run in the model's dtype."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch

from h3core.errors import ConfigError
from h3core.weights.codes import Coding, rotate_groups, rotation_matrix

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
    """`weight` holds the codes."""

    rotation: torch.Tensor | None

    def __init__(self, layer: Any, coding: Coding, stored: tuple[torch.Tensor, torch.Tensor] | None = None) -> None:
        """Replaces `layer`, with `stored` codes and scales, or else by quantising its weight."""
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.scheme, self.bias = coding.scheme, layer.bias
        codes, scales = stored or (empty_codes if layer.weight.is_meta else quantize)(layer.weight.data, coding.scheme)
        self.weight, self.scales = (torch.nn.Parameter(tensor, requires_grad=False) for tensor in (codes, scales))
        rotation = rotation_matrix(coding.group).to(scales.device) if coding.group else None
        self.register_buffer("rotation", rotation, persistent=False)
        self.skips = False

    @contextmanager
    def skipped(self) -> Iterator[None]:
        """A scope in which the product is zeros, with the true one's gradients."""
        self.skips = True
        try:
            yield
        finally:
            self.skips = False

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.rotation is not None:  # turning the input instead of the weight back gives the same product
            inputs = rotate_groups(inputs, self.rotation)
        shape = (self.out_features, self.in_features)
        output: torch.Tensor = QuantizedProduct.apply(inputs, self.weight, self.scales, self.scheme, shape, self.skips)
        return output if self.bias is None else output + self.bias


def empty_codes(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """The shapes that `quantize` gives, for the planner."""
    count = weight.numel()
    codes, scales = (
        ((count // 2, 1), (-(-count // NF4_BLOCK),)) if scheme == "nf4" else (weight.shape, (len(weight), 1))
    )
    return weight.new_empty(codes, dtype=torch.int8 if scheme == "int8" else torch.uint8), weight.new_empty(
        scales, dtype=torch.float32
    )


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
        skips: bool,
    ) -> torch.Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.scheme, ctx.shape = scheme, shape
        if skips:
            return inputs.new_zeros(*inputs.shape[:-1], shape[0])
        return torch.nn.functional.linear(inputs, dequantize(codes, scales, scheme, shape, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        return grad @ dequantize(codes, scales, ctx.scheme, ctx.shape, grad.dtype), None, None, None, None, None
