"""A run's adapters: the ones it trains, which may start from a file, and frozen ones from files."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import torch

from h3core.config.schema import under
from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.lora.adapters import (
    DEFAULT_ADAPTER,
    LoraConfig,
    add_lora,
    fill_lora,
    lora_targets,
    lora_weights,
)
from h3core.custom_modules.lora.switching import FROZEN_PREFIX
from h3core.engine.config import RunConfig
from h3core.errors import ConfigError
from h3core.weights.hub import locate
from h3core.weights.lora_dialects import Strength, check_fits, is_adaln, read_lora
from h3core.weights.lora_file import Lora
from h3core.weights.native import Qkv

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapter:
    name: str
    config: LoraConfig
    targets: list[str]
    start: Lora
    frozen_for: str | None = None  # training, validation or both


class AdapterSet:
    """A run's adapters, checked against a transformer that has no weights and no adapters yet."""

    def __init__(self, config: RunConfig, model: ConfigurableH3Transformer) -> None:
        self.seed, self.adapters = config.seed, []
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
        for index, frozen in enumerate(config.frozen_adapters):
            with under(f"frozen_adapters.{index}"):
                strength = Strength(frozen.scale, frozen.alpha)
                start = read_for(model, frozen.path, frozen.qkv, strength, config.partition)
            lora = LoraConfig(rank=largest_rank(start))
            self.adapters.append(Adapter(f"{FROZEN_PREFIX}{index}", lora, list(start), start, frozen.use))

    @property
    def targets(self) -> set[str]:
        return {target for adapter in self.adapters for target in adapter.targets}

    def add_to(self, model: ConfigurableH3Transformer) -> None:
        for adapter in self.adapters:
            add_lora(model, adapter.name, adapter.config, adapter.targets, self.seed)
            fill_lora(model, adapter.name, adapter.start)
            if adapter.frozen_for:
                for weight in lora_weights(model, adapter.name).values():
                    weight.requires_grad_(False)

    def active(self, attn_config: AttnConfig, phase: str) -> AttnConfig:
        """Return a trainer's AttnConfig, with the frozen adapters for `training` or `validation`."""
        frozen = [adapter.name for adapter in self.adapters if adapter.frozen_for in (phase, "both")]
        return replace(attn_config, adapters=(*(attn_config.adapters or ()), *frozen))


def largest_rank(lora: Lora) -> int:
    return max((len(pair.down) for pair in lora.values()), default=0)


def read_for(model: ConfigurableH3Transformer, path: str, qkv: Qkv | None, strength: Strength, partition: str) -> Lora:
    with under("path"):
        lora, about = read_lora(locate(path), qkv, model.config.attention_head_dim, strength)
    linears = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear))
    check_fits(lora, {name: (layer.out_features, layer.in_features) for name, layer in linears}, path)
    if about.get("partition", partition) != partition:
        logger.warning("%s was trained on %s, and this run uses %s.", path, about["partition"], partition)
    return lora
