"""Sample a saved result with the settings that it was trained with, since the config may have changed."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from h3core.config.schema import under
from h3core.custom_modules import AttnConfig
from h3core.custom_modules.attn_config import REGISTERED
from h3core.custom_modules.lora.adapters import lora_path
from h3core.engine.config import RunConfig
from h3core.errors import CheckpointError
from h3core.files import read_json
from h3core.weights.hub import locate
from h3core.weights.shards import read_metadata
from h3core.weights.stored_lora import lora_file_in, peft_config

logger = logging.getLogger(__name__)

KINDS = ("attention", "mlp")  # of the processors that sampling uses
Records = Mapping[str, Mapping[str, Any]]  # each trainer's AttnConfig, as plain values


def adopt_adapters(config: RunConfig, folder: Path | None) -> None:
    """Take the ranks, alphas and layers from the LoRAs in `folder` (None for the base). No starting file is needed."""
    config.frozen_adapters = [adapter for adapter in config.frozen_adapters if adapter.use != "training"]
    for name, lora in config.adapters_in_use().items():
        lora.path = lora.qkv = lora.path_alpha = None
        lora.path_scale = 1.0
        if folder and not lora.helper and (saved := peft_config(path := lora_path(folder, name), read_metadata(path))):
            lora.rank, lora.alpha = saved["r"], saved["lora_alpha"]
            lora.target_modules, lora.blocks = saved["target_modules"], None


def adopt_processors(config: RunConfig, folder: Path | None, loras: list[str]) -> None:
    """Take the processors that change the model from the export in `folder` and from further LoRA files."""
    if folder:
        files = sorted((folder / "attn_configs").glob("*.json"))
        adopt(config, {file.stem: read_json(file) or {} for file in files}, folder, also_exact=True)
    for name in loras:
        with under("--lora"):
            file = lora_file_in(locate(name))
        try:
            records = json.loads(read_metadata(file).get("h3core", "{}")).get("attn_configs", {}) if file else {}
            foreign = foreign_types(records)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CheckpointError(f"The h3core metadata of {name} is damaged ({error!r}). Download it again.") from None
        if foreign:  # a file from elsewhere must not choose what is imported
            logger.warning("%s was trained with %s. Set attn_config to sample with it.", name, ", ".join(foreign))
        else:
            adopt(config, records, name, also_exact=False)


def foreign_types(records: Records) -> list[str]:
    parts = (part for record in records.values() for part in (record, *record.get("overrides", ())))
    named = ((part[kind]["type"], kind) for part in parts for kind in KINDS if part.get(kind))
    return sorted({name for name, kind in named if name not in REGISTERED[kind]})


def adopt(config: RunConfig, records: Records, source: Path | str, *, also_exact: bool) -> None:
    """Give each trainer the record of its name, or else the first. `also_exact` removes processors not in it."""
    for trainer in config.trainers if records else ():
        record, own = records.get(trainer.name, next(iter(records.values()))), trainer.attn_config
        with under(f"the attn_config in {source}"):
            saved = AttnConfig.from_dict({key: record[key] for key in record.keys() & {*KINDS, "overrides"}})
        if changes_model(saved) or (also_exact and changes_model(own)):
            # An exact MLP processor only saves memory, so there the config may choose.
            mlp = own.mlp if own.mlp.create().exact and saved.mlp.create().exact else saved.mlp
            trainer.attn_config = replace(saved, mlp=mlp, adapters=own.adapters)
        if trainer.attn_config != own:
            logger.info("Trainer '%s' samples with the processors that %s was trained with.", trainer.name, source)


def changes_model(attn_config: AttnConfig) -> bool:
    return not all(spec.create().exact for spec in attn_config.specs() if spec.kind in KINDS)
