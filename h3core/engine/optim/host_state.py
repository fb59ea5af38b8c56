"""Step an optimizer whose state waits in host memory. The same kernel runs on the same values, so nothing changes."""

from __future__ import annotations

from collections.abc import Iterator

import torch

BUCKET_BYTES = 2**30  # of state on the device at once
STATE_PER_ELEMENT = 8  # AdamW's two float32 moments


def step_with_state_on_host(optimizer: torch.optim.Optimizer) -> None:
    """Step the weights a bucket at a time. An optimizer passes over those whose gradient is None."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    gradients = {weight: weight.grad for weight in weights}
    for weight in weights:
        weight.grad = None
    for bucket in buckets_of(weights):
        on_host = {}
        for weight in bucket:
            weight.grad, on_host[weight] = gradients[weight], dict(optimizer.state[weight])
            optimizer.state[weight] = {
                key: value.to(weight.device, copy=True) for key, value in on_host[weight].items()
            }
        optimizer.step()
        for weight in bucket:
            weight.grad = None
            for key, value in optimizer.state[weight].items():
                if key in on_host[weight]:
                    on_host[weight][key].copy_(value)
                else:  # the first step has just made it
                    on_host[weight][key] = value.to("cpu", copy=True)
            optimizer.state[weight] = on_host[weight]
    for weight in weights:
        weight.grad = gradients[weight]


def buckets_of(weights: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for weight in weights:
        bucket.append(weight)
        size += STATE_PER_ELEMENT * weight.numel()
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
