"""Before the first large download, say what a run will need, and stop it if it cannot work."""

from __future__ import annotations

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.data.sources.listing import is_hub_dataset
from h3core.device import GIB, describe_device, require_fused_attention, why_no_gpu
from h3core.engine.base_model import Downloads, list_downloads
from h3core.engine.config import RunConfig
from h3core.engine.planning import demand
from h3core.engine.planning.jobs import plan_from_config, plan_from_samples, plan_run
from h3core.engine.planning.plan import Placement, Plan
from h3core.engine.stages.blueprint import Blueprint, weight_dtype
from h3core.engine.stages.data import EncodedData, ScannedData, scan_data
from h3core.errors import ConfigError
from h3core.reporting.console import loudly
from h3core.trainers.trainer_config import TrainerConfig
from h3core.weights.lora_file import FILE_DTYPES

logger = logging.getLogger(__name__)

LARGE_MODEL = 10**10  # parameters. The released model has 33 billion, and 20 when pruned


def name_device(config: RunConfig, device: torch.device) -> None:
    """Say which device the run has, and refuse a card that cannot run it."""
    logger.info("Device: %s", describe_device(device))
    if weight_dtype(config, device) == torch.bfloat16:
        require_fused_attention(device)


def lacks_gpu(blueprint: Blueprint) -> bool:
    """Whether a model of about the released size would run on the CPU."""
    size = sum(weight.numel() for weight in blueprint.transformer.parameters())
    return blueprint.device.type == "cpu" and size > LARGE_MODEL


def warn_without_gpu(blueprint: Blueprint) -> None:
    if lacks_gpu(blueprint):
        problem = "NO USABLE GPU. A model of this size cannot be trained on the CPU in useful time."
        logger.warning("%s", loudly(problem, why_no_gpu()))


@dataclass(frozen=True)
class DiskUse:
    """What a run will fetch and store, apart from the latent cache."""

    downloads: Downloads
    output_dir: Path
    output_bytes: int

    def __str__(self) -> str:
        lines = ["Nothing to download."]
        if self.downloads:
            lines = ["To download (the encoders are skipped if the latent cache is already complete):"]
            lines += [f"  {download}" for download in self.downloads.items]
        needs = []
        if self.downloads.total_bytes:
            needs.append(describe_need(self.downloads.total_bytes, "downloads", self.downloads.folder))
        if self.output_bytes:
            needs.append(describe_need(self.output_bytes, "checkpoints and results", self.output_dir))
        if needs:
            lines.append(f"Disk: {', and '.join(needs)}. The latent cache needs space too.")
        return "\n".join(lines)


def describe_need(size: int, what: str, folder: Path) -> str:
    return f"{size / GIB:.3g} GiB for {what} in {folder} ({free_disk(folder) / GIB:.0f} GiB free)"


def nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def free_disk(path: Path) -> int:
    return shutil.disk_usage(nearest_folder(path)).free


def disk_use(blueprint: Blueprint) -> DiskUse:
    config = blueprint.config
    output_bytes = stored_bytes(blueprint) + waiting_bytes(blueprint) if blueprint.trains else 0
    return DiskUse(list_downloads(config, blueprint.model), Path(config.output_dir), output_bytes)


def waiting_bytes(blueprint: Blueprint) -> int:
    """The decoded frames of the largest validation, which wait on the disk until it is finished."""

    def frames_of(cfg: TrainerConfig) -> int:
        clips = len(cfg.validation_texts()) * len(cfg.validation_seeds) * len(cfg.validation_guidance_scales)
        height, width = cfg.validation_resolution or cfg.resolution
        return clips * (cfg.validation_num_frames or cfg.num_frames) * height * width * 3

    return max(frames_of(trainer.cfg) for trainer in blueprint.trainers)


def stored_bytes(blueprint: Blueprint) -> int:
    """The most that a run's checkpoints and exports take at once."""
    config, trained = blueprint.config, blueprint.trained_weights(blueprint.stand_in)
    checkpoint = 0.0
    for assignment in blueprint.assignments(blueprint.stand_in):
        per_element = 4 + demand.optimizer_state_per_element(assignment.config) + (4 if config.ema_decay else 0)
        checkpoint += per_element * sum(trained[name].numel() for name in assignment.names)
    saves = -(-config.max_train_steps // config.checkpointing_steps)
    kept = min(saves, (config.checkpoints_total_limit or saves) + 1)  # the oldest goes once the newest is whole
    if config.lora is None:
        return round(kept * checkpoint) + demand.total(blueprint.transformer.parameters())
    last = config.max_train_steps
    intervals = {config.checkpointing_steps, *(trainer.validation_interval for trainer in config.trainers)}
    apart = [interval for interval in intervals if not any(interval % other == 0 for other in intervals - {interval})]
    steps = min(last, sum(-(-last // interval) for interval in apart))
    # Each such step, and the end, leaves both forms in float32. ComfyUI's is half as large again, by its fused Q, K, V.
    per_element = (steps + 1) * 2.5 * 4 + steps * 1.5 * FILE_DTYPES[config.comfyui_dtype].itemsize
    return round(kept * checkpoint + per_element * sum(weight.numel() for weight in trained.values()))


def check_disk(blueprint: Blueprint, use: DiskUse) -> None:
    """Refuse required downloads that do not fit on the disk. Only warn of the encoders, which a full cache skips."""
    folder, free = use.downloads.folder, free_disk(use.downloads.folder)
    fix = "Free some space, set HF_HOME to a folder on a larger disk, or use ComfyUI's files (h3core init --comfyui)."
    shares_disk = nearest_folder(folder).stat().st_dev == nearest_folder(use.output_dir).stat().st_dev
    needed = use.output_bytes + (use.downloads.total_bytes if shares_disk else 0)
    if use.downloads.total_bytes > free:
        if list_downloads(blueprint.config, blueprint.model, encoders=False, vaes=False).total_bytes > free:
            raise ConfigError("", f"{folder} has {free / GIB:.1f} GiB free, too little for the downloads. {fix}")
        logger.warning("%s may fill up during the downloads. %s", folder, fix)
    elif needed > free_disk(use.output_dir):
        logger.warning("The disk of %s may fill up. Free some space, or raise checkpointing_steps.", use.output_dir)


def fixed_plan(blueprint: Blueprint) -> Placement | None:
    """The placement where the config leaves nothing to decide: a small model on the CPU with `keep` set."""
    memory = blueprint.config.memory
    if blueprint.device.type != "cpu" or lacks_gpu(blueprint) or memory.keep == "auto" or memory.budget_gib:
        return None
    plan = BlockPlan(memory.keep, memory.offload_activations is True, memory.stream_blocks is True)
    blocks = [plan] * len(blueprint.transformer.transformer_blocks)
    return Placement(blocks, optimizer_on_host=memory.offload_optimizer is True)


def preflight(blueprint: Blueprint) -> ScannedData:
    """Plan from the config, state the downloads and the disk, and scan the data if the run can fit."""
    warn_without_gpu(blueprint)
    # The clips may be smaller than the config allows. A look at them costs no download, unless they are on the hub.
    can_look = not any(
        trainer.uses_cache and is_hub_dataset(trainer.cfg.dataset_name) for trainer in blueprint.trainers
    )
    plan = None if fixed_plan(blueprint) else plan_from_config(blueprint, advice=not can_look)
    if plan and plan.fits:
        logger.info("By the config: %s", plan)
    use = disk_use(blueprint)
    logger.info("%s", use)
    if plan is None or plan.fits:
        check_disk(blueprint, use)
        return scan_data(blueprint)
    if not can_look:
        raise does_not_fit(blueprint, plan)
    check_disk(blueprint, use)
    logger.info("The sizes in the config do not fit in memory. Checking whether the real clips are smaller.")
    scanned = scan_data(blueprint)
    if not (plan := plan_run(blueprint, "scanned")).fits:
        raise does_not_fit(blueprint, plan)
    return scanned


def final_plan(encoded: EncodedData) -> Placement:
    """The plan that the run follows, now that its samples are known."""
    blueprint = encoded.blueprint
    fixed = fixed_plan(blueprint)
    if fixed:
        return fixed
    plan = plan_from_samples(encoded)
    if not plan.fits:
        raise does_not_fit(blueprint, plan)
    logger.info("By the samples: %s", plan)
    warn_of_time(plan)
    return plan.placement()


def warn_of_time(plan: Plan) -> None:
    if plan.time and plan.time.warning():
        logger.warning("%s", plan.time.warning())


def does_not_fit(blueprint: Blueprint, plan: Plan) -> ConfigError:
    if lacks_gpu(blueprint):
        return ConfigError("memory", f"{plan}\nThere is no usable GPU: {why_no_gpu()}")
    return ConfigError("memory", str(plan))
