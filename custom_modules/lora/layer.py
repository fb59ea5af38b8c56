"""peft's LoRA layer, with the update added in place."""

from __future__ import annotations

from typing import Any

import torch
from peft.tuners import lora


class InPlaceLora(lora.Linear):
    """Adds the update in place. peft makes three tensors of the output's size: the update, its multiple, the sum."""

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        names = [name for name in self.active_adapters if name in self.lora_A]
        plain = not (args or kwargs or self.disable_adapters or self.merged or self.lora_variant)
        plain = plain and all(self.lora_A[name].weight.dtype == x.dtype and not self.lora_bias[name] for name in names)
        if not plain or torch.compiler.is_compiling():  # the compiler fuses them itself
            return super().forward(x, *args, **kwargs)
        rows = x.reshape(-1, x.shape[-1])  # so that the output is no view, which autograd would copy
        output = self.base_layer(rows)
        for name in names:
            down, up = self.lora_A[name](self.lora_dropout[name](rows)), self.lora_B[name].weight
            # Cast by hand: autocast passes over operators that work in place.
            output.addmm_(down.to(output.dtype), up.T.to(output.dtype), alpha=self.scaling[name])
        return output.view(*x.shape[:-1], output.shape[-1])
