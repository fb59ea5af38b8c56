"""What the cases measure. Each reports as it goes, so that a case that is stopped leaves what it had."""

from __future__ import annotations

import statistics
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.gpu.runner import Report, Result
from benchmarks.gpu.sizes import Size
from benchmarks.gpu.weights import RandomSource, stock_model
from benchmarks.step import TEXT_ROWS, inputs_for, timed
from h3core import Progress, train
from h3core.custom_modules import AttnConfig
from h3core.custom_modules.loading import Storage, empty_transformer, load_weights, shrink_empty
from h3core.custom_modules.lora.adapters import DEFAULT_ADAPTER, PROJECTIONS, LoraConfig, add_lora, lora_targets
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.custom_modules.tuning import TuningJob, measure_bandwidth, tune
from h3core.data.cache.columns import to_cells
from h3core.device import GIB, configure_allocator, describe_device, peak_memory_gib, peak_reserved_gib, release_memory
from h3core.engine import preflight, run
from h3core.engine.planning.budgets import DEVICE_MARGIN
from h3core.engine.planning.jobs import plan_from_samples
from h3core.engine.planning.plan import Plan
from h3core.engine.stages.data import EncodedData
from h3core.engine.stages.loading import load_model
from h3core.engine.training import Training
from h3core.files import derive_seed, write_json
from h3core.geometry import Geometry

COMPARED_BLOCKS = [BlockPlan("attention", offload=True, stream=True)] * 2 + [BlockPlan("inputs", stream=True)]


class Measured(Exception):
    """Ends a run before it writes gigabytes of checkpoint."""


def start(report: Report) -> tuple[torch.device, torch.dtype]:
    configure_allocator()  # for the baseline too
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    report({"device": describe_device(device), "torch": str(torch.__version__)})
    return device, torch.bfloat16 if device.type == "cuda" else torch.float32


def step_results(seconds: list[float], device: torch.device) -> Result:
    result = {"steps": len(seconds), "first_step_s": seconds[0]}
    if len(seconds) > 1:
        result["step_s"] = statistics.median(seconds[1:])
    return result | {"allocated_gib": peak_memory_gib(device), "reserved_gib": peak_reserved_gib(device)}


def training(report: Report, folder: Path, size: Size, budget_gib: float, overrides: list[str]) -> None:
    """`h3core.train` under a budget, with the allocator held to the card that such a budget stands for."""
    device, _ = start(report)
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device).total_memory
        if budget_gib * GIB > card:
            report({"status": "skipped", "reason": "the budget is more than the card has"})
            return
        torch.cuda.set_per_process_memory_fraction(min(1.0, budget_gib * GIB / (1 - DEVICE_MARGIN) / card), device)
    report({"budget_gib": budget_gib, "overrides": overrides})
    source = RandomSource(size.model, device)
    seconds: list[float] = []

    def note_plan(encoded: EncodedData) -> Plan:
        plan = plan_from_samples(encoded)
        planned = plan.to_dict()
        report({"planned_gib": planned["device_gib"], "planned_host_gib": planned["host_gib"]})
        report({"rows": planned["rows"], "settings": planned["settings"], "planned_step_s": planned["step_seconds"]})
        return plan

    def note_step(progress: Progress) -> None:
        seconds.append(progress.metrics["step_time_s"])
        report(step_results(seconds, device) | {name: progress.metrics[name] for name in ("loss", "grad_norm")})
        if progress.step == size.steps:
            raise Measured

    with (
        mock.patch.object(run, "load_model", partial(load_model, source=source)),
        mock.patch.object(preflight, "plan_from_samples", note_plan),
        mock.patch.object(Training, "rescue"),  # a run that ends early would save its weights
        suppress(Measured),
    ):
        train(write_run(folder, size, source, budget_gib), overrides, callback=note_step)


def write_run(folder: Path, size: Size, source: RandomSource, budget_gib: float) -> dict[str, Any]:
    """The run's config. Its base holds only the transformer's config, and its one sample comes encoded."""
    write_json(folder / "model" / "transformer" / "config.json", size.model)
    geometry, (frames, height, width) = Geometry(), size.clip
    ratio = geometry.spatial_ratio
    shapes = {
        "vae_latent": (geometry.video_channels, geometry.latent_frames(frames), height // ratio, width // ratio),
        "audio_latent": (2, geometry.audio_channels, geometry.audio_latents(frames)),
        "text_embedding": (TEXT_ROWS, source.text_dim),
    }
    row = {}
    for name, shape in shapes.items():
        row |= to_cells(name, torch.randn(shape))
    pq.write_table(pa.Table.from_pylist([row]), folder / "latents.parquet")
    trainer = {
        "trainer_name": "audio_video",
        "dataset_name": folder / "latents.parquet",
        "resolution": [height, width],
        "num_frames": frames,
        "attn_config": {"mlp": "chunked"},
        "guidance_loss_scale": 1,
        "health_samples": 0,
    }
    return {
        "pretrained_model_name_or_path": folder / "model",
        "check_base": False,  # its weights are random, and in no file
        "output_dir": folder / "run",
        "cache_dir": folder / "cache",
        "max_train_steps": size.steps,
        "report_to": [],
        "lora": {"rank": size.rank},
        "memory": {"budget_gib": budget_gib},
        "trainers": [trainer],
    }


def tuning(report: Report, _: Path, size: Size) -> None:
    """One block's seconds with each attention kernel and each mode of int8 products, and the bus's speed."""
    device, dtype = start(report)
    report({"host_to_device_gb_s": measure_bandwidth(device) / 1e9})
    model, lora = empty_transformer(size.model, dtype), LoraConfig(rank=size.rank)
    shrink_empty(model, Storage(fold_adaln=True, quantize="int8_convrot"))
    add_lora(model, DEFAULT_ADAPTER, lora, lora_targets(model, lora), seed=0)
    attn_config = AttnConfig(attention={"backend": "auto"}, mlp="chunked")
    model.install(attn_config)
    layout = inputs_for(size.clip, model.config.text_dim, torch.device("meta"))["layout"]
    job = TuningJob(
        model=model,
        attn_config=attn_config,
        device=device,
        layout=layout,
        int8_products="auto",
        lengths=30,
        passes=2000,
    )
    record = tune(job)
    report({"rows": record.rows, "chosen": str(record.chosen), "trials": [str(trial) for trial in record.trials]})


def with_stock_lora(model: Any, rank: int) -> Any:
    pattern = rf"transformer_blocks\..*({'|'.join(PROJECTIONS)})"
    model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern))
    model.enable_gradient_checkpointing()
    return model


def backward(model: Any, inputs: dict[str, Any]) -> None:
    video, audio = model(**inputs, return_dict=False)
    (video.float().square().mean() + audio.float().square().mean()).backward()


def stock_training(report: Report, _: Path, size: Size, shares_weights: bool = False) -> None:
    """The baseline: stock diffusers with a peft LoRA in the base's dtype, every block checkpointed, and AdamW."""
    device, dtype = start(report)
    source = RandomSource(size.model, device)
    model = with_stock_lora(stock_model(source, dtype, shares_weights), size.rank)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    inputs = inputs_for(size.clip, source.text_dim, device)
    report({"rows": inputs.pop("layout").num_rows})

    def step() -> None:
        backward(model, inputs)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    seconds: list[float] = []
    while len(seconds) < size.steps:
        seconds.append(timed(step, device))
        report(step_results(seconds, device))


def lora_gradient(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """All of the LoRA's gradients in one vector, at weights that depend on their names alone."""
    trained = sorted((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    for name, weight in trained:
        values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(derive_seed(name)))
        weight.data.copy_((0.3 * weight.shape[1] ** -0.5 * values).bfloat16())
    backward(model, inputs)
    return torch.cat([weight.grad.flatten().float().cpu() for _, weight in trained])


def gradients(report: Report, _: Path, size: Size) -> None:
    """A LoRA's gradients on a few blocks that are folded, streamed, offloaded and chunked, against the stock model's.

    The errors are shares of the gradient's norm. Stock against itself in float32 shows how much of one is rounding.
    """
    device, dtype = start(report)
    source = RandomSource(size.model | {"num_layers": len(COMPARED_BLOCKS)}, device)
    inputs = inputs_for(size.clip, source.text_dim, device)
    stock_inputs = {name: value for name, value in inputs.items() if name != "layout"}

    def of_ours() -> torch.Tensor:
        model, lora = empty_transformer(source.config, dtype), LoraConfig(rank=size.rank)
        model.block_plans = COMPARED_BLOCKS
        load_weights(model, source, device, Storage(fold_adaln=True))
        add_lora(model, DEFAULT_ADAPTER, lora, lora_targets(model, lora), seed=0)
        model.set_attn_config(AttnConfig(mlp="chunked"))
        return lora_gradient(model, inputs)

    def of_stock(dtype: torch.dtype) -> torch.Tensor:
        release_memory()
        return lora_gradient(with_stock_lora(stock_model(source, dtype), size.rank), stock_inputs)

    def error(found: torch.Tensor, expected: torch.Tensor) -> float:
        return ((found - expected).norm() / expected.norm()).item()

    ours, theirs = of_ours(), of_stock(dtype)
    report({"blocks": len(COMPARED_BLOCKS), "ours_against_stock": error(ours, theirs)})
    exact = of_stock(torch.float32)
    report({"ours_against_float32": error(ours, exact), "stock_against_float32": error(theirs, exact)})
