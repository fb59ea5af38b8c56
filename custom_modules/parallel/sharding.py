"""Shard the blocks' large weights with FSDP2. Adapters, norms and the float32 modules stay whole on every process."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from h3core.custom_modules.lora.adapters import base_name
from h3core.reporting.console import progress

if TYPE_CHECKING:
    from h3core.custom_modules.loading import Storage
    from h3core.custom_modules.transformer import ConfigurableH3Transformer
    from h3core.weights.source import DiffusersSource

IN_REFINER = re.compile(r"token_refiner\.refiner_blocks\.\d+\.(attn\.to_([qkv]|out\.0)|ff\.net\.(0\.proj|2))\.weight")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This process's rows of a weight, without gradient."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def is_shardable(name: str, storage: Storage) -> bool:
    return storage.is_large(base_name(name)) or bool(IN_REFINER.fullmatch(base_name(name)))


def load_sharded(
    model: ConfigurableH3Transformer, source: DiffusersSource, storage: Storage, mesh: DeviceMesh, device: torch.device
) -> None:
    """Fill in the shardable weights, which are still empty. One block is whole at a time."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
    whole = {weight for name, weight in model.named_parameters() if not is_shardable(name, storage)}
    blocks = {*model.token_refiner.refiner_blocks, *model.transformer_blocks}
    named_blocks = [(name, module) for name, module in model.named_modules() if module in blocks]
    with progress("Loading and sharding blocks", len(named_blocks)) as bar:
        for prefix, block in named_blocks:
            for name, like in list(block.named_parameters(prefix)):
                if like not in whole:
                    weight = source.weight(base_name(name)).to(device, like.dtype, copy=True)
                    layer = model.get_submodule(name.removesuffix(".weight"))
                    layer.weight = torch.nn.Parameter(weight, like.requires_grad)
            fully_shard(block, mesh=mesh, mp_policy=policy, ignored_params=whole, reshard_after_forward=True)
            bar.update()
    fully_shard(model, mesh=mesh, mp_policy=policy, ignored_params=whole)  # so that blocks prefetch one another
