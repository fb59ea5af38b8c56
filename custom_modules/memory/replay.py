"""What a recomputation can leave out: attention, whose outputs were kept, and the MLP's last product."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from h3core.stock import TorchDispatchMode

RECOMPUTING: ContextVar[bool] = ContextVar("recomputing", default=False)


@contextmanager
def recomputing() -> Iterator[None]:
    token = RECOMPUTING.set(True)
    try:
        yield
    finally:
        RECOMPUTING.reset(token)


def is_attention(op: Any) -> bool:
    """The forward operator of torch's fused kernels or of FlashAttention."""
    name = str(op)
    return ("scaled_dot_product" in name or "flash_attn" in name) and "backward" not in name


class KeptAttention(TorchDispatchMode):
    """Records attention's outputs in the forward pass, and gives them back in the recomputation.

    torch's selective checkpointing does the same, but cannot move what it keeps to the host.
    """

    def __init__(self, keep: Callable[[torch.Tensor], Callable[[], torch.Tensor]]) -> None:
        super().__init__()
        self.keep = keep
        self.outputs: deque[tuple[bool, list[Any]]] = deque()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_attention(op):
            return op(*args, **kwargs or {})
        if RECOMPUTING.get() and self.outputs:  # a second backward pass finds none, and computes them
            single, kept = self.outputs.popleft()
            parts = tuple(part() if callable(part) else part for part in kept)
            return parts[0] if single else parts
        result = op(*args, **kwargs or {})
        if not RECOMPUTING.get():
            single = torch.is_tensor(result)
            self.outputs.append(
                (single, [self.keep(p) if torch.is_tensor(p) else p for p in ([result] if single else result)])
            )
        return result


def keep_on_device(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    return tensor.detach().detach


class SkipProduct(TorchDispatchMode):
    """Gives zeros for the product with any weight of this shape. It acts below autograd, so gradients are untouched."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.transposed = shape[::-1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default and args[1].shape == self.transposed:
            return args[0].new_zeros(len(args[0]), self.transposed[1])
        return op(*args, **kwargs or {})


def without_down_projection(ff: Any) -> Any:
    """For a recomputation in which only the gradients of the MLP's output matter: a fifth of a block's products."""
    down = ff.net[2]
    shape = (down.out_features, down.in_features)
    alike = [m for m in ff.modules() if isinstance(m, torch.nn.Linear) and (m.out_features, m.in_features) == shape]
    needs_value = getattr(down, "lora_variant", None) or len(alike) != 1  # DoRA scales the value
    return nullcontext() if needs_value else SkipProduct(shape)
