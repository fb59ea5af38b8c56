"""Run real code on tensors that have a shape but no memory: torch's `meta` tensors, with a GPU's attention."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from h3core import stock
from h3core.engine.planning.meter import Meter, tensors_in


def fused_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    output: torch.Tensor = stock.flash_attention(query, key, value)
    return output


@contextmanager
def with_fused_attention() -> Iterator[None]:
    """On `meta`, torch would spell attention out, in quadratic memory. Real devices are not affected."""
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


class RememberedShapes(stock.TorchDispatchMode):
    """Most `meta` kernels are slow Python, and a step repeats the same few calls thousands of times."""

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[Hashable, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or not (args and torch.is_tensor(args[0]) and args[0].is_meta):
            return op(*args, **kwargs)
        key = (op, signature(args), signature(list(kwargs.items())))
        if (form := self.known.get(key)) is not None:
            return (
                kwargs.get("out", args[0])
                if form == "in place"
                else torch.empty_strided(*form[:2], dtype=form[2], device="meta")
            )
        result = op(*args, **kwargs)
        if result is kwargs.get("out", args[0]):
            self.known[key] = "in place"
        elif torch.is_tensor(result) and all(
            result.untyped_storage() is not t.untyped_storage() for t in tensors_in(args)
        ):
            self.known[key] = signature(result)
        return result


@contextmanager
def simulating(model: torch.nn.Module) -> Iterator[Meter]:
    """Moves the model to `meta` for good. The host's own arithmetic (layouts, noise levels) stays real."""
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
