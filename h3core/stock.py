"""Every use of a private name in diffusers, peft or torch. `tests/test_stock.py` notices when one moves."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch._functorch.config
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.models import attention_dispatch
from diffusers.models.transformers import transformer_minimax_h3
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "INT8_PRODUCT",
    "TorchDispatchMode",
    "active_adapters",
    "apply_rotary",
    "changes_in_place",
    "compiling_backward_at_once",
    "empty_host_cache",
    "flash_attention",
    "has_any_hooks",
    "has_hooks",
    "has_users_hooks",
    "int8_product",
    "mark_dynamic",
    "never_split",
    "output_is_watched",
    "prepare_attention_backend",
    "set_active_adapters",
    "set_allocator_settings",
    "stays_float32",
    "unregister",
    "with_lora_layer",
]

INT8_PRODUCT = torch.ops.aten._int_mm.default  # two int8 matrices to one of int32


def apply_rotary(states: torch.Tensor, rotary_emb: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return transformer_minimax_h3._apply_rotary_emb(states, *rotary_emb)


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Have `torch.compile` treat this size as variable from the first call on."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def compiling_backward_at_once() -> AbstractContextManager[Any]:
    """A scope in which `torch.compile` compiles the backward graph with the forward one, and raises if it cannot."""
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=True)


def output_is_watched(module: torch.nn.Module) -> bool:
    """Whether a hook or a patched `forward` may read the module's output. FSDP2's hooks only pass it on."""
    hooks = [*module._forward_hooks.values(), *torch.nn.modules.module._global_forward_hooks.values()]
    sources = [getattr(hook, "__module__", None) or "" for hook in hooks]
    return "forward" in vars(module) or not all(source.startswith("torch.distributed.fsdp") for source in sources)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook or a patched `forward` may read the module's input or output."""
    before = module._forward_pre_hooks or torch.nn.modules.module._global_forward_pre_hooks
    return bool(before) or output_is_watched(module)


def has_any_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`, in the forward or the backward pass."""
    shared = torch.nn.modules.module
    own_hooks = module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    return has_hooks(module) or bool(own_hooks or shared._global_backward_hooks or shared._global_backward_pre_hooks)


def has_users_hooks(module: torch.nn.Module) -> bool:
    """Whether something other than torch has put a forward hook on this module itself."""
    if not (module._forward_pre_hooks or module._forward_hooks):  # as nearly always
        return False
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all((getattr(hook, "__module__", None) or "").startswith("torch.") for hook in hooks)


def parts_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    """List a module and all that are within it. Every step does that, and torch's `modules` is far slower."""
    parts = [module]
    for part in parts:
        parts += [child for child in part._modules.values() if child is not None]
    return parts


def changes_in_place(tensor: torch.Tensor) -> int | None:
    """Count how often a tensor was changed in place. None under `inference_mode`, where torch does not count."""
    return None if tensor.is_inference() else tensor._version


def flash_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Call torch's fused attention kernel, on any device."""
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]


def int8_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The exact product of two int8 matrices, in int32."""
    return torch._int_mm(left, right)


def set_allocator_settings(settings: str) -> None:
    """Apply settings in the form of PYTORCH_ALLOC_CONF. torch may have read that variable already."""
    torch._C._accelerator_setAllocatorSettings(settings)


def empty_host_cache() -> None:
    """Unpin the host memory that torch keeps and no tensor uses. torch 2.11 has no public name for it."""
    torch._C._host_emptyCache()


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def never_split(model: type[MiniMaxH3Transformer3DModel], block: type[torch.nn.Module]) -> None:
    """Have a `device_map` keep each block of this class on one device."""
    model._no_split_modules = [*model._no_split_modules, block.__name__]


def stays_float32(name: str) -> bool:
    """Whether the transformer's tensor `name` is float32 in a bf16 model."""
    return name.split(".")[0] in MiniMaxH3Transformer3DModel._keep_in_fp32_modules


def prepare_attention_backend(name: str) -> None:
    """Raise if the backend is not installed, and fetch its kernel if it lives on the hub."""
    backend = attention_dispatch.AttentionBackendName(name)
    attention_dispatch._check_attention_backend_requirements(backend)
    attention_dispatch._maybe_download_kernel_for_backend(backend)


def with_lora_layer(config: LoraConfig, layer: type[torch.nn.Module]) -> LoraConfig:
    """Have peft wrap linear layers in this class."""
    config._register_custom_module({torch.nn.Linear: layer})
    return config


def active_adapters(layer: BaseTunerLayer) -> tuple[str, ...]:
    return () if layer.disable_adapters else tuple(layer.active_adapters)


def set_active_adapters(layer: BaseTunerLayer, names: Sequence[str]) -> None:
    """Activate these adapters. peft's switches also change `requires_grad`, and leave disabled adapters off."""
    layer._active_adapter = list(names)
    layer._disable_adapters = False
