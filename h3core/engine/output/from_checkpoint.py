"""Export a full fine-tune from any of its checkpoints, without loading the model."""

from __future__ import annotations

import logging
from pathlib import Path

import torch

from h3core import stock
from h3core.custom_modules.loading import empty_transformer
from h3core.custom_modules.lora.adapters import base_name
from h3core.custom_modules.parallel.processes import Processes
from h3core.engine.base_model import open_base, open_transformer
from h3core.engine.config import RunConfig
from h3core.engine.output import checkpoints
from h3core.engine.output.about import describe
from h3core.engine.output.commits import using_recorded_commits
from h3core.engine.output.export import write_transformer
from h3core.engine.output.provenance import DTYPE, check_same_base, fingerprint
from h3core.errors import CheckpointError
from h3core.files import atomic, write_json
from h3core.weights.lora_file import EXTRA_FILE
from h3core.weights.lora_metadata import own_metadata
from h3core.weights.shards import write_tensors

logger = logging.getLogger(__name__)


def export_checkpoint(config: RunConfig, folder: Path, destination: Path) -> None:
    """Write what the run would have exported at the checkpoint in `folder`, except the files of `save_model`."""
    checkpoint = checkpoints.open_whole(folder, Processes())
    if checkpoint is None:
        raise CheckpointError(f"{folder} is damaged. Choose another step.")
    with using_recorded_commits(config, folder.parent.parent):
        model = open_base(config)
        source, dimensions = open_transformer(config, model), model.transformer_config
    check_same_base(config, fingerprint(source), checkpoint)
    names = [key.removeprefix("weights/") for key in checkpoint.parts[0] if key.startswith("weights/")]
    ran_in = checkpoint.state.get("provenance", {}).get("settings", {}).get(DTYPE)  # version 1 does not say

    def dtype_of(name: str) -> torch.dtype:
        if stock.stays_float32(name):
            return torch.float32
        dtype: torch.dtype = getattr(torch, ran_in) if ran_in else source.meta_tensors[base_name(name)].dtype
        return dtype

    logger.info("Exporting %s.", folder)
    with atomic(destination) as partial:
        dtypes = {name: dtype_of(name) for name in names if base_name(name) in source.meta_tensors}
        shape = empty_transformer(dimensions, torch.float32)
        write_transformer(partial / config.partition, source, shape, dtypes, checkpoint.evaluated, checkpoint.step)
        extra = {name: checkpoint.evaluated(name) for name in names if name not in dtypes}
        if extra:
            write_tensors(partial / EXTRA_FILE, extra, own_metadata(describe(config, checkpoint.step)))
        for trainer in config.trainers:
            record = {"format_version": 1, **trainer.attn_config.to_dict()}
            write_json(partial / "attn_configs" / f"{trainer.name}.json", record)
