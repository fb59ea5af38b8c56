"""What a recomputation can leave out: attention, whose outputs were kept, and the MLP's last product."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from diffusers.models.attention import FeedForward
from peft.tuners import lora

from h3core import stock
from h3core.custom_modules.lora.layer import InPlaceLora
from h3core.custom_modules.memory.quantization import QuantizedLinear
from h3core.custom_modules.passes import Visit

FUSED_ATTENTION = re.compile("scaled_dot_product|flash_att|efficient_attention|cudnn_attention")

Kept = Callable[[], torch.Tensor]  # gives a kept tensor back


@cache
def is_attention(op: Any) -> bool:
    """Whether this is the forward operator of a fused attention kernel: torch's, FlashAttention's or xFormers'."""
    name = str(op)
    return bool(FUSED_ATTENTION.search(name)) and "backward" not in name and "bwd" not in name


class KeptOutput(NamedTuple):
    is_tuple: bool
    parts: list[Any]  # a `Kept` for each tensor, and other values as they are


class KeptAttention(stock.TorchDispatchMode):
    """Records attention's outputs in the forward pass, and gives them back in the recomputation.

    torch's selective checkpointing does the same, but cannot move what it keeps to the host.
    """

    def __init__(self, visit: Visit, keep: Callable[[torch.Tensor], Kept]) -> None:
        super().__init__()
        self.visit, self.keep = visit, keep
        self.outputs: deque[KeptOutput] = deque()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Allow `torch.compile` in this mode. Otherwise only a chunk's recomputation would be fused."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_attention(op):
            return op(*args, **kwargs or {})
        if self.visit.is_repeat and self.outputs:  # a second backward pass finds none, and computes them
            kept = self.outputs.popleft()
            parts = tuple(part() if callable(part) else part for part in kept.parts)
            return parts if kept.is_tuple else parts[0]
        result = op(*args, **kwargs or {})
        if not self.visit.is_repeat:
            is_tuple = not torch.is_tensor(result)
            parts = result if is_tuple else (result,)
            self.outputs.append(KeptOutput(is_tuple, [self.keep(p) if torch.is_tensor(p) else p for p in parts]))
        return result


def keep_on_device(tensor: torch.Tensor) -> Kept:
    return tensor.detach().detach


class SkipProduct(stock.TorchDispatchMode):
    """Gives zeros for the product with this very weight. It acts below autograd, so gradients are untouched."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default:
            inputs, factor = args
            same_memory = factor.untyped_storage() is self.weight.untyped_storage()
            if same_memory and factor.storage_offset() == self.weight.storage_offset():
                return inputs.new_zeros(len(inputs), factor.shape[1])
        return op(*args, **kwargs or {})


def without_down_projection(block: Any, processor: torch.nn.Module) -> AbstractContextManager[Any]:
    """A scope that leaves out the MLP's last product, a fifth of a block's, if nothing can read its value.

    That is known only of the stock MLP with at most plain LoRAs, and with no hook on the value's way out of the block.
    """
    ff, nothing_skipped = block.ff, nullcontext()
    if type(ff) is not FeedForward or len(ff.net) != 3:
        return nothing_skipped
    down = layer = ff.net[2]
    if type(down) in (lora.Linear, InPlaceLora) and not down.lora_variant:  # a variant, such as DoRA, scales the value
        layer = down.base_layer
    if any(map(stock.output_is_watched, (layer, down, ff, processor, block))):
        return nothing_skipped
    if type(layer) is QuantizedLinear:
        return layer.skipped()
    return SkipProduct(layer.weight) if type(layer) is torch.nn.Linear else nothing_skipped
