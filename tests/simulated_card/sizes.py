"""Run on the simulated card without the values of large tensors, which is fast enough for the released size.

The allocator and torch's checks work as always. Indices, positions and small tensors keep their values, since the code
needs them. Any other result that the code can look at is 0.5, or true.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from tests.simulated_card.values import Values, on_host, tensors_in

SMALL = 32  # elements
INDICES_AND_POSITIONS = (torch.int64, torch.bool, torch.float64)


def has_values(tensor):
    return tensor.numel() <= SMALL or tensor.dtype in INDICES_AND_POSITIONS


def on_meta(value):
    return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value


class Sizes(Values):
    def off_the_card(self, operator, args, kwargs):
        # Streamed weights are copied to the host as bytes. Left untouched, their pages take no RAM.
        if operator is torch.ops.aten.copy_.default and args[0].dtype == torch.uint8 and args[0].numel() >= 2**20:
            return args[0]
        return operator(*args, **kwargs)

    def on_the_card(self, call):
        if call.name == "convolution":  # cuDNN's workspace is not counted
            call.check_devices()
            return torch.empty_like(call.operator(*tree_map(on_meta, call.args)), device="cuda")
        inputs_have_values = all(map(has_values, tensors_in(call.named)))
        if call.needs_cpu_alone() or (inputs_have_values and call.written):
            return super().on_the_card(call)
        result = call.run()
        outputs = tensors_in((result, call.written))
        if inputs_have_values and all(map(has_values, outputs)):
            del result, outputs
            return super().on_the_card(call)
        for output in outputs:
            if (output.is_floating_point() or output.dtype == torch.bool) and (has_values(output) or output.is_cpu):
                on_host(output).fill_(0.5)
        return result


@contextmanager
def without_values():
    """Within `with_values`, a scope that leaves the large values out."""
    with _disable_current_modes(), Sizes():
        yield
