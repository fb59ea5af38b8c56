"""Run real code on tensors that have a shape but no memory: torch's `meta` tensors, with a GPU's attention."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from h3core import stock
from h3core.engine.planning.costs.meter import Meter, tensors_in


def fused_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    output: torch.Tensor = stock.flash_attention(query, key, value)
    return output


@contextmanager
def with_fused_attention() -> Iterator[None]:
    """Give `meta` tensors a fused attention kernel, in place of one that takes quadratic memory."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", fused_attention, "AutogradMeta")
    try:
        yield
    finally:
        stock.unregister(library)


def signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(signature, value)) if isinstance(value, list | tuple) else (type(value), value)


class Shape(NamedTuple):
    sizes: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class RememberedShapes(stock.TorchDispatchMode):
    """Answers repeated calls from memory: most `meta` kernels are slow Python, and a step makes thousands."""

    def __init__(self) -> None:
        super().__init__()
        self.in_place: set[Hashable] = set()
        self.shapes: dict[Hashable, Shape] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or not (args and torch.is_tensor(args[0]) and args[0].is_meta):
            return op(*args, **kwargs)
        key, target = (op, signature(args), signature(list(kwargs.items()))), kwargs.get("out", args[0])
        if key in self.in_place:
            return target
        shape = self.shapes.get(key)
        if shape:
            return torch.empty_strided(shape.sizes, shape.strides, dtype=shape.dtype, device="meta")
        result = op(*args, **kwargs)
        if result is target:
            self.in_place.add(key)
        elif torch.is_tensor(result) and is_new(result, args):
            self.shapes[key] = Shape(result.shape, result.stride(), result.dtype)
        return result


def is_new(result: torch.Tensor, args: Any) -> bool:
    return all(result.untyped_storage() is not tensor.untyped_storage() for tensor in tensors_in(args))


@contextmanager
def simulating(model: torch.nn.Module) -> Iterator[Meter]:
    """Meter a model on `meta`, where it stays. The host's own arithmetic (layouts, noise levels) remains real."""
    torch.nn.Module.to(model, "meta")
    trained = (weight for weight in model.parameters() if weight.requires_grad)
    # Gradients are counted with the optimizer's state.
    hooks = [weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", None)) for weight in trained]
    try:
        with with_fused_attention(), RememberedShapes(), Meter(ignore=lambda t: not t.is_meta) as meter:
            yield meter
    finally:
        for hook in hooks:
            hook.remove()
