"""Count the bytes and FLOPs of whatever runs, on real or fake tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from h3core.stock import INT8_PRODUCT, TorchDispatchMode

aten = torch.ops.aten
# Where each has its left factor.
PRODUCTS = {aten.mm.default: 0, aten.bmm.default: 0, INT8_PRODUCT: 0}
PRODUCTS |= dict.fromkeys((aten.addmm.default, aten.addmm_.default, aten.baddbmm.default), 1)


def product_flops(op: Any, args: tuple[Any, ...]) -> int:
    if op not in PRODUCTS:
        return 0
    left, right = args[PRODUCTS[op] : PRODUCTS[op] + 2]
    return int(2 * left.numel() * right.shape[-1])


def attention_flops(op: Any, args: tuple[Any, ...]) -> int:
    """Count the FLOPs of a fused attention kernel. torch's own counter takes attention on the CPU as free."""
    name = str(op)
    if "scaled_dot_product" not in name:
        return 0
    query, key = args[1:3] if "backward" in name else args[:2]  # (batch, heads, rows, head_dim)
    return int((10 if "backward" in name else 4) * query.numel() * key.shape[-2])


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


class Meter(TorchDispatchMode):
    """Counts what runs in its scope.

    `live` and `peak` are the bytes of the tensors made there. `flops` include `attention_flops` and `int8_flops`.
    """

    def __init__(self, ignore: Callable[[torch.Tensor], bool] = lambda _: False) -> None:
        super().__init__()
        self.ignore = ignore
        self.live = self.peak = 0
        self.flops = self.attention_flops = self.int8_flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op.is_view:
            return result
        products, attention = product_flops(op, args), attention_flops(op, args)
        self.flops += products + attention
        self.attention_flops += attention
        if op is INT8_PRODUCT:
            self.int8_flops += products
        known = {id(tensor.untyped_storage()) for tensor in tensors_in([args, list((kwargs or {}).values())])}
        for tensor in tensors_in(result):
            if id(storage := tensor.untyped_storage()) not in known and not self.ignore(tensor):
                known.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size: int) -> None:
        self.live -= size
