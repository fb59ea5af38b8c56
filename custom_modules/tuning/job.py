"""What is to be tuned: which block, on how many rows, for how long a run."""

from __future__ import annotations

import importlib.metadata
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from h3core.custom_modules.attn_config import AttnConfig, BlockSpecs
from h3core.custom_modules.block import ConfigurableBlock
from h3core.custom_modules.memory.quantization import Int8Products, QuantizedLinear, int8_layers
from h3core.custom_modules.memory.recompute import Keep
from h3core.custom_modules.processors.attention import is_auto
from h3core.custom_modules.transformer import ConfigurableH3Transformer
from h3core.custom_modules.tuning.record import FORMAT_VERSION
from h3core.device import describe_device
from h3core.files import digest
from h3core.packing import PackedLayout

LIBRARIES = ("torch", "diffusers", "triton", "triton-windows", "flash-attn", "flash-attn-3", "xformers")


@dataclass(frozen=True, kw_only=True)
class TuningJob:
    """A run, as far as the fastest settings depend on it.

    Attributes:
        model: an empty transformer in the run's shapes, with its adapters and processors. It is not changed.
        attn_config: the one that is trained with. Its routing is not applied.
        device: where to measure. One block and its activations must fit.
        layout: that of the sample to time.
        keep: what the timed block keeps.
        int8_products: a fixed mode, or `auto` to compare all three.
        lengths: how many different sequence lengths the run will meet.
        passes: how many passes with gradient it will make.
    """

    model: ConfigurableH3Transformer
    attn_config: AttnConfig
    device: torch.device
    layout: PackedLayout
    keep: Keep = "attention"
    int8_products: Int8Products | Literal["auto"] = "none"
    lengths: int = 1
    passes: int = 1

    @cached_property
    def block(self) -> ConfigurableBlock:
        """The one to time: the last of those whose kernel is to be chosen, and a trained one if there is any."""

        def merit(block: ConfigurableBlock) -> tuple[bool, bool, int]:
            attention = block.processor(self.attn_config.for_block(block.index).attention)
            return is_auto(attention), any(weight.requires_grad for weight in block.parameters()), block.index

        return max(self.model.transformer_blocks, key=merit)

    @property
    def specs(self) -> BlockSpecs:
        return self.attn_config.for_block(self.block.index)

    @property
    def chooses_backend(self) -> bool:
        return is_auto(self.block.processor(self.specs.attention))

    @property
    def chooses_int8(self) -> bool:
        return self.int8_products == "auto" and bool(int8_layers(self.block))

    @property
    def key(self) -> str:
        """A file name for its record. It stands for the card, the libraries, the block's shapes and the rows.

        It also has the passes for each length to the nearest power of two, since the choice depends on that.
        """
        weights = [
            (name, list(weight.shape), str(weight.dtype), weight.requires_grad)
            for name, weight in self.block.named_parameters()
        ]
        rotated = [layer.rotation is not None for layer in self.block.modules() if isinstance(layer, QuantizedLinear)]
        processors = [spec.to_plain() for spec in self.specs]
        settings = (processors, self.attn_config.adapters, self.keep, self.int8_products, self.layout.num_rows)
        block_passes = max(1, self.passes * self.model.config.num_layers)
        reuse = round(math.log2(block_passes / max(1, self.lengths)))
        card = describe_device(self.device)
        return digest(FORMAT_VERSION, card, library_versions(), weights, rotated, settings, reuse)


def library_versions() -> dict[str, str]:
    versions = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    for name in LIBRARIES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions
