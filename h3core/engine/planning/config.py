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
        None, "Device memory for tensors. Default: what is free, less a margin.", above=0
    )
    host_budget_gib: float | None = setting(None, "Host memory. Default: what is free, less a margin.", above=0)
    pinned_budget_gib: float | None = setting(
        None, "How much of that may be pinned; 0 turns pinning off. Default: the system's limit.", least=0
    )
    keep: Literal["auto", "inputs", "attention", "all"] = setting("auto", "What the backward pass keeps of each block.")
    offload_activations: Switch = setting("auto", "Move what is kept to the host. auto: as far as the budget needs.")
    stream_blocks: Switch = setting("auto", "Hold frozen blocks on the host. auto: as far as the budget needs.")
    offload_optimizer: Switch = setting("auto", "Hold AdamW's state on the host. auto: if nothing else fits.")
    fold_adaln: Switch = setting("auto", "auto: when AdaLN is frozen and the run is in bf16.")
    quantize: Literal["int8", "int8_convrot", "fp8", "nf4"] | None = setting(
        None, "Of the frozen blocks. Lossy, so never automatic."
    )
    int8_products: Literal["none", "forward", "all", "auto"] = setting(
        "none", "Multiply in int8 with int8 weights. Lossy. auto: where this GPU is measured to be faster."
    )
    compile: bool = setting(False, "torch.compile the blocks.")

    def __post_init__(self) -> None:
        if self.keep == "all" and self.offload_activations is True:
            raise ConfigError(
                "offload_activations", "needs recomputation. Set memory.keep to inputs, attention or auto."
            )
