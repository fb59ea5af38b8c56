"""A run's adapters: the ones it trains, which may start from a file, and frozen ones from files."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from h3core.config.schema import under
from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.lora.adapters import (
    DEFAULT_ADAPTER,
    LoraConfig,
    add_lora,
    fill_lora,
    lora_path,
    lora_targets,
)
from h3core.custom_modules.lora.frozen import add_frozen
from h3core.custom_modules.lora.switching import FROZEN_PREFIX
from h3core.engine.config import RunConfig
from h3core.engine.stages.frozen_adapters import FrozenAdapter
from h3core.errors import ConfigError
from h3core.reporting.gallery import Variant
from h3core.reporting.samples import Record
from h3core.weights.differences import is_adaln
from h3core.weights.hub import locate
from h3core.weights.lora_dialects import check_fits, read_lora
from h3core.weights.lora_file import Lora
from h3core.weights.native import Qkv
from h3core.weights.pretrained import Pretrained
from h3core.weights.projection import check_same_table
from h3core.weights.source import DiffusersSource
from h3core.weights.stored_lora import Strength
from h3core.weights.time_embedder import NAMES, TimeEmbedder, open_time_embedder, read_time_embedder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapter:
    name: str
    config: LoraConfig
    targets: list[str]
    start: Lora


class AdapterSet:
    """A run's adapters, checked against a transformer that has no weights and no adapters yet."""

    def __init__(self, config: RunConfig, model: ConfigurableH3Transformer, base: Pretrained) -> None:
        self.seed, self.base, self.output_dir = config.seed, base, Path(config.output_dir)
        self.adapters: list[Adapter] = []  # that are trained
        self.frozen: list[FrozenAdapter] = []
        for name, lora in config.adapters_in_use().items():
            with under("lora" if name == DEFAULT_ADAPTER else f"adapters.{name}"):
                strength = Strength(lora.path_scale, lora.path_alpha)
                start = read_for(model, lora.path, lora.qkv, strength, config.partition) if lora.path else {}
                if (rank := largest_rank(start)) > lora.rank:
                    raise ConfigError("rank", f"is {lora.rank}, but {lora.path} has rank {rank}. Set it to {rank}.")
                targets = list(dict.fromkeys([*lora_targets(model, lora), *start]))
            self.adapters.append(Adapter(name, lora, targets, start))
            if adaln := next(filter(is_adaln, targets), None):
                logger.warning(
                    "The adapter '%s' trains %s. "
                    "Pruned bases, which most ComfyUI users have, and unpruned ones do not share such layers.",
                    name,
                    adaln,
                )
        for index, entry in enumerate(config.frozen_adapters):
            with under(f"frozen_adapters.{index}"):
                self.frozen.append(frozen := FrozenAdapter.read(entry, model))
            if frozen.is_for_one_pruned_file:
                check_same_table(frozen.update, frozen.about, entry.path, config.partition)
            warn_of_partition(entry.path, frozen.about, config.partition)
            if frozen.full_width and model.time_table is not None:
                try:
                    with naming(index, frozen):
                        open_time_embedder(base, frozen.full_width)
                except ConfigError as error:  # `check` and `plan` can do without it
                    logger.warning("%s The run cannot start like this.", error)

    @property
    def prevents_folding(self) -> bool:
        """Whether an adapter trains AdaLN or changes the time embedder. Frozen AdaLN keys can be projected."""
        trained = [target for adapter in self.adapters for target in adapter.targets]
        layers = [*trained, *(layer for frozen in self.frozen for layer in frozen.update.layers)]
        return any("adaln_proj" in name for name in trained) or any("time_embedder" in name for name in layers)

    def read_time_embedder(self, source: DiffusersSource) -> TimeEmbedder | None:
        """Read the time embedder, if a frozen adapter may need it. A pruned `source` has none, so the base gives it."""
        tensors = None
        for index, frozen in enumerate(self.frozen):
            if frozen.full_width and source.time_table is None:
                return {name: source.weight(name) for name in NAMES}
            if frozen.full_width:
                with naming(index, frozen):
                    tensors = read_time_embedder(self.base, frozen.full_width)
        return tensors

    def add_to(self, model: ConfigurableH3Transformer, time_embedder: TimeEmbedder | None = None) -> None:
        """Add all adapters. A model with weights needs what `read_time_embedder` returned."""
        for adapter in self.adapters:
            add_lora(model, adapter.name, adapter.config, adapter.targets, self.seed)
            fill_lora(model, adapter.name, adapter.start)
        for index, frozen in enumerate(self.frozen):
            add_frozen(model, f"{FROZEN_PREFIX}{index}", frozen.fitted_to(model, time_embedder))

    def active(self, attn_config: AttnConfig, phase: str) -> AttnConfig:
        """Return a trainer's AttnConfig, with the frozen adapters for `training` or `validation`."""
        uses = (frozen.config.use for frozen in self.frozen)
        frozen = [f"{FROZEN_PREFIX}{index}" for index, use in enumerate(uses) if use in (phase, "both")]
        return replace(attn_config, adapters=(*(attn_config.adapters or ()), *frozen))

    def describe(self, names: Sequence[str], step: int, variant: Variant) -> list[Record]:
        """List the files and strengths of the adapters with these names. At step 0 a new adapter has no effect."""
        folder, loras = variant.saved or self.output_dir / "loras" / f"step-{step}", list[Record]()
        for adapter in (adapter for adapter in self.adapters if adapter.name in names):
            if step:
                path = None if adapter.config.helper else str(lora_path(folder, adapter.name))
                loras.append({"path": path, "scale": variant.scale, "adapter": adapter.name, "step": step})
            elif adapter.config.path:
                loras.append({"path": adapter.config.path, "scale": adapter.config.path_scale})
        frozen = (own.config for index, own in enumerate(self.frozen) if f"{FROZEN_PREFIX}{index}" in names)
        return loras + [{"path": config.path, "scale": config.scale} for config in frozen]


@contextmanager
def naming(index: int, frozen: FrozenAdapter) -> Iterator[None]:
    """Put a frozen adapter's key and file in front of any ConfigError."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"frozen_adapters.{index}.path", f"{frozen.config.path}: {error}") from None


def largest_rank(lora: Lora) -> int:
    return max((len(pair.down) for pair in lora.values()), default=0)


def read_for(model: ConfigurableH3Transformer, path: str, qkv: Qkv | None, strength: Strength, partition: str) -> Lora:
    with under("path"):
        lora, about = read_lora(locate(path), qkv, model.config.attention_head_dim, strength)
    linears = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear))
    check_fits(lora, {name: (layer.out_features, layer.in_features) for name, layer in linears}, path)
    warn_of_partition(path, about, partition)
    return lora


def warn_of_partition(path: str, about: Mapping[str, Any], partition: str) -> None:
    if about.get("partition", partition) != partition:
        logger.warning("%s was trained on %s, and this run uses %s.", path, about["partition"], partition)
