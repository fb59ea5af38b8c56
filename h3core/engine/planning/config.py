"""The `memory:` section."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from h3core.config.schema import setting
from h3core.errors import ConfigError

Switch = Literal["auto", True, False]


@dataclass(kw_only=True)
class MemoryConfig:
    budget_gib: float | None = setting(
        None, "The GPU memory that tensors may use. Default: what is free, minus a margin.", above=0
    )
    host_budget_gib: float | None = setting(
        None, "The host memory to use. Default: what is free, minus a margin.", above=0
    )
    pinned_budget_gib: float | None = setting(
        None, "How much host memory may be pinned; 0 turns pinning off. Default: the system's limit.", least=0
    )
    keep: Literal["auto", "inputs", "attention", "all"] = setting(
        "auto", "What each block keeps for the backward pass."
    )
    offload_activations: Switch = setting("auto", "Move kept activations to the host. auto: as many as needed to fit.")
    stream_blocks: Switch = setting("auto", "Keep frozen blocks on the host. auto: as many as needed to fit.")
    offload_optimizer: Switch = setting("auto", "Keep AdamW's state on the host. auto: if nothing else fits.")
    fold_adaln: Switch = setting("auto", "Fold AdaLN into smaller weights. auto: if it is frozen and in bf16.")
    quantize: Literal["int8", "int8_convrot", "fp8", "nf4"] | None = setting(
        None, "The format to quantise the frozen blocks to. It is lossy, so it is never automatic."
    )
    int8_products: Literal["none", "forward", "all", "auto"] = setting(
        "none", "Which passes multiply int8 weights in int8. It is lossy. auto: where it is faster on this GPU."
    )
    compile: bool = setting(False, "Compile the blocks with torch.compile.")

    def __post_init__(self) -> None:
        if self.keep == "all" and self.offload_activations is True:
            raise ConfigError(
                "offload_activations", "needs recomputation. Set memory.keep to inputs, attention or auto."
            )
