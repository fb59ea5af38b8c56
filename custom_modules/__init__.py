"""The configurable transformer and the processors that it swaps."""

if __name__ != "h3core.custom_modules":  # a second name would load every class twice
    raise ImportError("Import this package as h3core.custom_modules, not as custom_modules.")

from h3core.custom_modules.attn_config import AttnConfig, BlockOverride, ProcessorSpec, register_processor
from h3core.custom_modules.checks.exactness import check_processors
from h3core.custom_modules.passes import ForwardPass
from h3core.custom_modules.processors.attention import AttentionProcessor, DenseAttention
from h3core.custom_modules.processors.base import Processor
from h3core.custom_modules.processors.frames import FrameAttention
from h3core.custom_modules.processors.mlp import ChunkedMLP, MLPProcessor, PlainMLP
from h3core.custom_modules.processors.routing import RandomRouting, RoutingProcessor
from h3core.custom_modules.rows import PackedSequence
from h3core.custom_modules.transformer import ConfigurableH3Transformer
from h3core.packing import PackedLayout

__all__ = [
    "AttentionProcessor",
    "AttnConfig",
    "BlockOverride",
    "ChunkedMLP",
    "ConfigurableH3Transformer",
    "DenseAttention",
    "ForwardPass",
    "FrameAttention",
    "MLPProcessor",
    "PackedLayout",
    "PackedSequence",
    "PlainMLP",
    "Processor",
    "ProcessorSpec",
    "RandomRouting",
    "RoutingProcessor",
    "check_processors",
    "register_processor",
]
