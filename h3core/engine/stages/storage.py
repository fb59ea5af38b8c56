"""Decide how the transformer's weights are stored: which are trained, folded or quantised."""

from __future__ import annotations

import torch

from h3core.config.schema import under
from h3core.custom_modules import ConfigurableH3Transformer
from h3core.custom_modules.loading import Storage
from h3core.custom_modules.lora.adapters import select
from h3core.custom_modules.memory.quantization import bitsandbytes_ops
from h3core.engine.config import RunConfig
from h3core.engine.stages.adapter_set import AdapterSet
from h3core.errors import ConfigError
from h3core.weights.source import DiffusersSource


def choose_storage(
    config: RunConfig,
    model: ConfigurableH3Transformer,
    source: DiffusersSource | None,
    adapters: AdapterSet,
    dtype: torch.dtype,
    trains: bool,
) -> Storage:
    """Choose the storage and check the memory keys. `model` is empty, and `source` is that of `transformer_path`."""
    memory, names = config.memory, [name for name, _ in model.named_parameters()]
    trained = [] if config.lora else names
    if config.trainable_modules:
        with under("trainable_modules"):
            trained = select(config.trainable_modules, trained)
    if not trains and not memory.quantize:  # any weight may be folded or streamed
        trained = []

    trains_adaln = any("adaln_proj" in name or "time_embedder" in name for name in trained)
    adaln_is_frozen = not (trains_adaln or adapters.prevents_folding)
    is_pruned = model.time_table is not None
    if memory.fold_adaln is True and not (adaln_is_frozen or is_pruned):
        problem = "AdaLN is trained, or the time embedder is trained or adapted, so it cannot be folded."
        raise ConfigError("memory.fold_adaln", f"{problem} Remove this key.")
    folds = memory.fold_adaln is True or (memory.fold_adaln == "auto" and adaln_is_frozen and dtype == torch.bfloat16)
    storage = Storage(folds or is_pruned, memory.quantize, frozenset(trained), source.codings if source else {})

    if memory.quantize and storage.codings:
        raise ConfigError("memory.quantize", "transformer_path is already quantised. Remove this key.")
    if memory.quantize in ("int8", "nf4"):
        bitsandbytes_ops()  # raises if it is not installed
    for key, asked in (("quantize", memory.quantize), ("stream_blocks", memory.stream_blocks is True)):
        if asked and not any(map(storage.is_movable, names)):
            raise ConfigError(f"memory.{key}", "is for frozen weights, but this run has none. Remove it.")
    return storage
