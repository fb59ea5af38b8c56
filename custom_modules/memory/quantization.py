"""Frozen linear layers in int8, fp8 or NF4. Their products run in the model's dtype, or on request in int8."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, get_args

import torch

from h3core.custom_modules.memory import int8
from h3core.errors import ConfigError, suggest
from h3core.weights.codes import CONVROT_GROUP, Coding, fitting_group, rotate_groups, rotation_matrix

Scheme = Literal["int8", "fp8", "nf4"]
Quantize = Literal["int8", "int8_convrot", "fp8", "nf4"]
Int8Products = Literal["none", "forward", "all"]
NF4_BLOCK = 64
FP8 = torch.float8_e4m3fn
ROWS_AT_ONCE = 4096


def coding_for(choice: Quantize) -> Coding:
    return Coding("int8", CONVROT_GROUP) if choice == "int8_convrot" else Coding(choice)


def bitsandbytes_ops() -> Any:
    try:
        import bitsandbytes  # noqa: F401  registers the operators
    except ImportError:
        raise ConfigError("memory.quantize", "int8 and nf4 need bitsandbytes: pip install bitsandbytes") from None
    return torch.ops.bitsandbytes


def quantize(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """Return integer codes, and float32 scales for each row or, in NF4, each 64 weights."""
    if scheme == "nf4":
        codes, scales = bitsandbytes_ops().quantize_4bit(weight.contiguous(), NF4_BLOCK, "nf4", torch.uint8)
        return codes, scales
    largest = weight.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30)
    if scheme == "int8":  # the kernel takes float16 only, so each row is brought into its range first
        codes, *_ = bitsandbytes_ops().int8_vectorwise_quant((weight / largest).half())
        return codes, largest / 127
    scales = largest / torch.finfo(FP8).max
    return (weight / scales).to(FP8).view(torch.uint8), scales


def quantize_rotated(weight: torch.Tensor, rotation: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """ConvRot: int8 codes and row scales of the weight with its groups of columns rotated, which spreads outliers."""
    codes, scales = empty_codes(weight, "int8")
    for start in range(0, len(weight), ROWS_AT_ONCE):
        span = slice(start, start + ROWS_AT_ONCE)
        padded, scales[span] = int8.round_rows(rotate_groups(weight[span].float(), rotation), None)
        codes[span] = padded[: len(weight[span])]
    return codes, scales


def empty_codes(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """Tensors of the shapes and dtypes that `quantize` gives."""
    if scheme == "nf4":
        blocks = (weight.numel() + NF4_BLOCK - 1) // NF4_BLOCK
        codes = weight.new_empty(weight.numel() // 2, 1, dtype=torch.uint8)
        return codes, weight.new_empty(blocks, dtype=torch.float32)
    codes = weight.new_empty(weight.shape, dtype=torch.int8 if scheme == "int8" else torch.uint8)
    return codes, weight.new_empty(len(weight), 1, dtype=torch.float32)


def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, scheme: Scheme, shape: tuple[int, int], dtype: torch.dtype
) -> torch.Tensor:
    if scheme == "nf4":
        return torch.ops.bitsandbytes.dequantize_4bit(codes, scales, NF4_BLOCK, "nf4", shape, dtype)
    return (codes.view(FP8) if scheme == "fp8" else codes).to(dtype).mul_(scales)


class Method(NamedTuple):
    """How a layer's product is computed."""

    scheme: Scheme
    shape: tuple[int, int]  # of the weight
    int8_products: Int8Products = "none"
    fused: bool = False
    skipped: bool = False


class QuantizedLinear(torch.nn.Linear):
    """Replaces a frozen `layer`, with `stored` codes and scales or else by quantising it. `weight` has the codes."""

    rotation: torch.Tensor | None

    def __init__(self, layer: Any, coding: Coding, stored: tuple[torch.Tensor, torch.Tensor] | None = None) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.scheme, self.bias = coding.scheme, layer.bias
        self.method = Method(coding.scheme, (layer.out_features, layer.in_features))
        group, weight = fitting_group(coding.group, layer.in_features), layer.weight.data
        rotation = rotation_matrix(group) if group > 1 else None
        if stored:
            codes, scales = stored
        elif weight.is_meta:
            codes, scales = empty_codes(weight, coding.scheme)
        elif rotation is not None:
            codes, scales = quantize_rotated(weight, rotation.to(weight.device))
        else:
            codes, scales = quantize(weight, coding.scheme)
        self.weight, self.scales = (torch.nn.Parameter(tensor, requires_grad=False) for tensor in (codes, scales))
        self.register_buffer("rotation", None if rotation is None else rotation.to(scales.device), persistent=False)

    @contextmanager
    def skipped(self) -> Iterator[None]:
        """A scope in which the product is zeros, with the true one's gradients."""
        method, self.method = self.method, self.method._replace(skipped=True)
        try:
            yield
        finally:
            self.method = method

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = QuantizedProduct.apply(inputs, self.weight, self.scales, self.rotation, self.method)
        return output if self.bias is None else output + self.bias


class QuantizedProduct(torch.autograd.Function):
    """Multiplies by a quantised weight, and saves only the codes. Autograd would save the dequantised weight."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        rotation: torch.Tensor | None,
        method: Method,
    ) -> torch.Tensor:
        ctx.save_for_backward(codes, scales, rotation)
        ctx.method = method
        if method.skipped:
            return inputs.new_zeros(*inputs.shape[:-1], method.shape[0])
        if rotation is not None:  # turning the input instead of the weight back gives the same product
            inputs = rotate_groups(inputs, rotation)
        if method.int8_products != "none":
            return int8.forward_product(inputs, codes, scales, method.fused)
        return torch.nn.functional.linear(inputs, dequantize(codes, scales, method.scheme, method.shape, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (codes, scales, rotation), method = ctx.saved_tensors, ctx.method
        if method.int8_products == "all":
            grad = int8.backward_product(grad, codes, scales, method.fused)
        else:
            grad = grad @ dequantize(codes, scales, method.scheme, method.shape, grad.dtype)
        return grad if rotation is None else rotate_groups(grad, rotation), None, None, None, None


def int8_layers(model: torch.nn.Module) -> dict[str, QuantizedLinear]:
    """The layers that can multiply in int8. AdaLN is left out: it has few rows, and all others depend on them."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, QuantizedLinear) and layer.scheme == "int8" and "adaln_proj" not in name
    }


def set_int8_products(model: torch.nn.Module, mode: Int8Products) -> None:
    """Have the int8 layers multiply in int8: never, in the `forward` pass and its recomputation, or in `all` passes.

    The model may be loaded or empty. On a GPU the steps around each product are fused, if `torch.compile` works.
    """
    key, layers = "memory.int8_products", int8_layers(model)
    if mode not in get_args(Int8Products):
        raise ConfigError(key, f"{mode!r} is not a choice. {suggest(str(mode), get_args(Int8Products))}")
    if mode != "none":
        if not layers:
            fix = "Set memory.quantize to int8_convrot, or transformer_path to one of ComfyUI's int8 files."
            raise ConfigError(key, f"needs frozen int8 weights. {fix}")
        for name, layer in layers.items():
            if any(size % int8.SIZE_MULTIPLE for size in layer.method.shape):
                sizes = f"{name} is {list(layer.method.shape)}"
                raise ConfigError(key, f"needs sizes that are multiples of {int8.SIZE_MULTIPLE}, but {sizes}.")
    for layer in layers.values():
        layer.method = layer.method._replace(int8_products=mode, fused=layer.scales.is_cuda)
