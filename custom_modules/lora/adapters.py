"""LoRA adapters, and the patterns that pick modules."""

from __future__ import annotations

import fnmatch
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import peft
import torch

from h3core import stock
from h3core.config.schema import REQUIRED, setting, under
from h3core.custom_modules.attn_config import check_blocks, parse_blocks
from h3core.custom_modules.lora.layer import InPlaceLora
from h3core.custom_modules.transformer import ConfigurableH3Transformer
from h3core.errors import ConfigError, suggest
from h3core.files import derive_seed
from h3core.weights.lora_file import LORA_FILE, Lora
from h3core.weights.native import Qkv

DEFAULT_ADAPTER = "default"
MAIN_BLOCKS = "transformer_blocks."
PROJECTIONS = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")


@dataclass(kw_only=True)
class LoraConfig:
    rank: int = setting(32, "The adapter's rank.", least=1, most=8192)
    alpha: float | None = setting(None, "The update is scaled by alpha / rank. Default: the rank.", above=0)
    target_modules: list[str] = setting(lambda: list(PROJECTIONS), "Patterns of the linear layers to adapt.")
    blocks: tuple[int, int] | None = setting(None, "The first and the last block to adapt.", parse=parse_blocks)

    path: str | None = setting(None, "A LoRA to continue from, in any supported format, local or on the hub.")
    qkv: Qkv | None = setting(None, "The QKV order of the `path` file, if it is not the usual one for its format.")
    path_alpha: float | None = setting(None, "The alpha of the `path` file, if it has none or a wrong one.", above=0)
    path_scale: float = setting(1.0, "The strength at which the `path` file is loaded.")
    helper: bool = setting(False, "Use the adapter only in training, like a critic. It is checkpointed, not exported.")

    def __post_init__(self) -> None:
        if not self.target_modules:
            raise ConfigError("target_modules", "is empty. Name a layer, such as to_q.")
        if not self.path and (self.path_alpha or self.path_scale != 1):
            raise ConfigError("path", "is required when path_alpha or path_scale is set.")


@dataclass(kw_only=True)
class FrozenAdapterConfig:
    path: str = setting(REQUIRED, "The LoRA file, in any supported format, local or on the hub.")
    use: Literal["training", "validation", "both"] = setting(REQUIRED, "When it is active. It is never exported.")
    scale: float = setting(1.0, "The strength of the adapter.")
    qkv: Qkv | None = setting(None, "The file's QKV order, if it is not the usual one for its format.")
    alpha: float | None = setting(None, "The file's alpha, if it has none or a wrong one.", above=0)


def lora_path(folder: Path, adapter: str) -> Path:
    """Find an adapter's file in the folder of a result."""
    return (folder if adapter == DEFAULT_ADAPTER else folder / "adapters" / adapter) / LORA_FILE


def matches(pattern: str, name: str) -> bool:
    """Whether whole parts of the dotted `name` match: `.to_q`, `attn`, `transformer_blocks.1?.ff`."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def select(patterns: Sequence[str], names: Iterable[str], *, main_blocks_first: bool = True) -> list[str]:
    """Select the names that match a pattern. If it matches in the main blocks, it skips the refiner's layers."""
    names, chosen = list(names), set()
    for index, pattern in enumerate(patterns):
        found = [name for name in names if matches(pattern, name)]
        if not found:
            parts = {part for name in names for part in name.split(".") if not part.isdecimal()}
            raise ConfigError(str(index), f"{pattern!r} matches nothing. {suggest(pattern.strip('.'), parts)}")
        in_blocks = [name for name in found if name.startswith(MAIN_BLOCKS)]
        chosen.update(in_blocks if in_blocks and main_blocks_first else found)
    return [name for name in names if name in chosen]


def lora_targets(model: ConfigurableH3Transformer, config: LoraConfig) -> list[str]:
    """List the layers that a LoRA adapts. Call it before any adapter or processor is added."""
    check_blocks(config.blocks, len(model.transformer_blocks))
    with under("target_modules"):
        linears = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
        targets = select(config.target_modules, linears)
    first, last = config.blocks or (0, math.inf)
    targets = [name for name in targets if not name.startswith(MAIN_BLOCKS) or first <= int(name.split(".")[1]) <= last]
    if not targets:
        raise ConfigError("blocks", f"{[first, last]} contains none of the target_modules. Change one of the two.")
    return targets


def add_lora(model: ConfigurableH3Transformer, name: str, config: LoraConfig, targets: list[str], seed: int) -> None:
    """Add a new adapter, in the dtype of the layers it adapts. The optimizer also keeps it in float32."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Already found a `peft_config`")
        adapter = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha or config.rank, target_modules=list(targets))
        with torch.device("meta"):
            model.add_adapter(stock.with_lora_layer(adapter, InPlaceLora), name)
    for weight in trainable:  # peft froze all but the newest
        weight.requires_grad_()
    # peft takes the device and dtype from the layer's weight, which may be quantised or away on the host.
    device, dtype = model.proj_in.weight.device, model.context_embedder.weight.dtype
    for target in targets:
        layer = model.get_submodule(target)
        down = torch.empty(config.rank, layer.in_features, device=device)
        up = torch.zeros(layer.out_features, config.rank, device=device)
        if not down.is_meta:
            generator = torch.Generator().manual_seed(derive_seed(seed, name, target))
            values = (2 * torch.rand(down.shape, generator=generator) - 1) / math.sqrt(layer.in_features)
            down.copy_(values.bfloat16())  # exact in every dtype, so the values depend on the seed alone
        layer_dtype = layer.weight.dtype if layer.weight.is_floating_point() else dtype
        layer.lora_A[name].weight = torch.nn.Parameter(down.to(layer_dtype))
        layer.lora_B[name].weight = torch.nn.Parameter(up.to(layer_dtype))


@torch.no_grad()
def fill_lora(model: ConfigurableH3Transformer, name: str, lora: Lora) -> None:
    """Make a fresh adapter compute `lora`. Ranks beyond the file's stay fresh: they add nothing yet, and can learn."""
    for target, (down, up, scale) in lora.items():
        layer = model.get_submodule(target)
        layer.lora_A[name].weight[: len(down)].copy_(down)
        layer.lora_B[name].weight[:, : len(down)].copy_(up * (scale / layer.scaling[name]))


def base_name(name: str) -> str:
    """A weight's name before peft wrapped its layer."""
    return name.replace(".base_layer", "")


def lora_weights(model: torch.nn.Module, name: str) -> dict[str, torch.nn.Parameter]:
    """An adapter's weights, under their names in a diffusers LoRA file less the `transformer.` prefix."""
    endings = (f".lora_A.{name}.weight", f".lora_B.{name}.weight")
    return {
        key.removesuffix(f"{name}.weight") + "weight": w for key, w in model.named_parameters() if key.endswith(endings)
    }
