"""RMSNorm, the rotary turn and SwiGLU with few temporaries.

The stock forms of the first two add 1.4 GiB to a block at 15,100 rows.
"""

from __future__ import annotations

from typing import Any

import torch
from diffusers.models.activations import SwiGLU
from diffusers.models.attention import FeedForward

from h3core import stock

Rotary = tuple[torch.Tensor, torch.Tensor]  # cos and sin: (rows, turned channels), each half a copy of the other


def normalise(norm: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Apply an RMSNorm. CUDA and the compiler fuse it; elsewhere torch's keeps two float32 copies of the input."""
    fused = inputs.is_cuda or torch.compiler.is_compiling() or type(norm) is not torch.nn.RMSNorm
    return norm(inputs) if fused else LeanNorm.apply(inputs, norm.weight, norm.eps)


def rotate(states: torch.Tensor, rotary_emb: Rotary) -> torch.Tensor:
    """Apply the rotary embedding to (batch, rows, heads, head_dim)."""
    if torch.compiler.is_compiling():
        return stock.apply_rotary(states, rotary_emb)
    cos, sin = (part[:, None, : part.shape[1] // 2].to(states.dtype) for part in rotary_emb)
    return Rotation.apply(states, cos, sin)


def feed_forward(ff: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Apply a block's MLP. The stock one runs with `LeanSwiGLU`, unless a hook would be passed over."""
    if torch.compiler.is_compiling() or type(ff) is not FeedForward or type(ff.net[0]) is not SwiGLU:
        return ff(inputs)
    swiglu, *later_layers = ff.net
    if type(swiglu.activation) is not torch.nn.SiLU or any(map(stock.has_any_hooks, (ff, swiglu, swiglu.activation))):
        return ff(inputs)
    rows: torch.Tensor = LeanSwiGLU.apply(swiglu.proj(inputs))
    for layer in later_layers:
        rows = layer(rows)
    return rows


class LeanSwiGLU(torch.autograd.Function):
    """`values * silu(gate)` of a tensor's two halves. It keeps only that tensor, and writes one gradient for both."""

    @staticmethod
    def forward(ctx: Any, both: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(both)
        values, gate = both.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate).mul_(values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        (both,) = ctx.saved_tensors
        both_grad = both.new_empty(both.shape)
        (values, gate), (values_grad, gate_grad) = both.chunk(2, dim=-1), both_grad.chunk(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=values_grad).mul_(grad)
        torch.mul(grad, values, out=gate_grad)
        torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
        return both_grad


class LeanNorm(torch.autograd.Function):
    """RMSNorm that keeps only its input and each row's scale."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        precise = torch.promote_types(inputs.dtype, torch.float32)
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=precise)
        scale = (length.square() / inputs.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(inputs, weight, scale)
        return torch.mul(inputs, scale, out=torch.empty_like(inputs)).mul_(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        buffer = (grad * inputs).mul_(scale)  # the gradient times the normalised input
        weight_grad = buffer.flatten(0, -2).sum(dim=0) if ctx.needs_input_grad[1] else None
        along = buffer.mul_(weight).mean(dim=-1, keepdim=True, dtype=scale.dtype) * scale
        return torch.mul(grad, weight, out=buffer).addcmul_(inputs, along, value=-1).mul_(scale), weight_grad, None


def turn(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: int) -> torch.Tensor:
    half = cos.shape[-1]
    sizes = [half, half, states.shape[-1] - 2 * half]
    output = states.clone(memory_format=torch.contiguous_format)
    (first, second, _), (new_first, new_second, _) = states.split(sizes, dim=-1), output.split(sizes, dim=-1)
    new_first.mul_(cos).addcmul_(second, sin, value=-direction)
    new_second.mul_(cos).addcmul_(first, sin, value=direction)
    return output


class Rotation(torch.autograd.Function):
    """A rotation's gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return turn(states, cos, sin, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return turn(grad, cos, sin, -1), None, None
