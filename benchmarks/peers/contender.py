"""The form in which each trainer offers its step."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.peers.lora import Gradients, lora_gradients


class Contender(NamedTuple):
    """A trainer that is ready to take steps on the shared inputs."""

    model: torch.nn.Module
    step: Callable[[], torch.Tensor]  # noising, forward, loss and backward. It returns the loss
    gradients: Callable[[torch.nn.Module], Gradients] = lora_gradients


def after_backward(loss: torch.Tensor) -> torch.Tensor:
    loss.backward()
    return loss.detach()
