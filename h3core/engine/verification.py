"""Check h3core against a checkpoint on this machine, with clips that it draws itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from h3core.custom_modules.checks.comparison import compare_blocks
from h3core.custom_modules.lora.adapters import lora_path
from h3core.device import GIB, own_randomness, peak_of_tensors, peak_reserved_gib, release_memory
from h3core.engine.base_model import open_base, open_transformer
from h3core.engine.config import RunConfig, load_config
from h3core.engine.launch import start_accelerator
from h3core.engine.loop import train_step
from h3core.engine.output.export import load_export
from h3core.engine.planning.budgets import DEVICE_MARGIN, LEAST_MARGIN
from h3core.engine.planning.jobs import plan_from_samples
from h3core.engine.planning.plan import Plan
from h3core.engine.preflight import name_device, preflight
from h3core.engine.stages.blueprint import Blueprint, make_blueprint
from h3core.engine.stages.data import EncodedData, encode_data, scan_data
from h3core.engine.stages.loading import Assembly, assemble, holding_memory, load_model
from h3core.engine.stages.start import start_training
from h3core.mini import draw_clips
from h3core.reporting.console import progress
from h3core.weights.lora_dialects import read_lora
from h3core.weights.lora_file import COMFYUI_FILE

STEPS = 3
# For one block in float32, handed the stock block's input. A wrong formula is off by far more. No such tolerance holds
# end to end: on the released weights, 50 blocks in bf16 turn any rounding into about 5% of the output.
TOLERANCE = 1e-3
PLAN_TOLERANCE = 0.1
WORKSPACES = 2**27  # bytes that cuBLAS and cuDNN take through the allocator, and that no plan counts


class Finding(NamedTuple):
    check: str
    passed: bool | None  # None: it does not apply
    detail: str


def verify(model: str, folder: Path, overrides: Sequence[str] = ()) -> list[Finding]:
    """Run the checks, with their clips, cache and run in `folder`. A check that raises fails, and the others go on."""
    trainer = {"trainer_name": "audio_video", "dataset_name": folder / "clips", "num_frames": 22}
    trainer |= {"aspect_buckets": False, "attn_config": {"mlp": "chunked"}}
    values = {"pretrained_model_name_or_path": model, "output_dir": folder / "run", "cache_dir": folder / "cache"}
    values |= {"max_train_steps": STEPS, "report_to": [], "trainers": [trainer]}
    trainer["resolution"] = max(256, open_base(load_config(values, overrides)).geometry.canvas_short_edge * 2 // 3)
    config = load_config(values, overrides)
    draw_clips(folder / "clips", 2, num_frames=config.trainers[0].num_frames)
    name_device(config, start_accelerator().device)
    encode_data(preflight(make_blueprint(config)))

    findings: list[Finding] = []
    for name, check in (("blocks", against_stock), ("training", train_and_reload)):
        try:
            with own_randomness(start_accelerator().device, 0):
                findings.extend(check(config))
        except Exception as error:  # whatever it is, it belongs in the report
            findings.append(Finding(name, False, f"{type(error).__name__}: {error}"))
        release_memory()
    return findings


def prepared(config: RunConfig) -> tuple[Blueprint, EncodedData]:
    blueprint = make_blueprint(config)
    return blueprint, encode_data(scan_data(blueprint))


def first_inputs(blueprint: Blueprint) -> dict[str, Any]:
    trainer = blueprint.trainers[0]
    return trainer.pack(trainer.add_noise(trainer.load_dataset()[0], level=0.5))


def against_stock(config: RunConfig) -> Iterator[Finding]:
    blueprint, _ = prepared(config)
    source = open_transformer(config, blueprint.model)
    if source.time_table is not None:
        yield Finding("blocks", None, "the stock class cannot load a pruned file")
        yield Finding("fold", None, "a pruned file is folded already")
        return
    blueprint.transformer.proj_in.to_empty(device=blueprint.device)  # where the inputs go
    errors, dimensions = [], blueprint.transformer.config
    with progress("Comparing blocks", dimensions.num_layers) as bar:
        for block in compare_blocks(source, dimensions, first_inputs(blueprint), blueprint.device):
            errors.append(block)
            bar.update()
    output, gradient, fold, width = torch.tensor(errors).max(dim=0).values.tolist()
    worst = torch.tensor(errors)[:, :2].sum(dim=1).argmax()
    detail = f"{len(errors)} against stock: outputs off by {output:.1e}, gradients by {gradient:.1e}; worst is {worst}"
    yield Finding("blocks", output < TOLERANCE and gradient < TOLERANCE, detail)
    yield Finding("fold", fold < 1, f"AdaLN on {width:.0f} basis vectors: {fold:.2f} of bf16's rounding")


def train_and_reload(config: RunConfig) -> Iterator[Finding]:
    blueprint, encoded = prepared(config)
    plan, folder = plan_from_samples(encoded), Path(config.output_dir)
    if not plan.fits:
        yield Finding("training", False, str(plan))
        return
    with holding_memory(blueprint):
        with peak_of_tensors(blueprint.device) as peak:
            training = start_training(assemble(load_model(blueprint, plan.placement()), encoded))
            lines = [train_step(training, step) for step in range(1, config.max_train_steps + 1)]
        sound = all(math.isfinite(line["loss"]) and 0 < line["grad_norm"] < math.inf for line in lines)
        losses, dtype = ", ".join(f"{line['loss']:.3f}" for line in lines), str(blueprint.dtype).removeprefix("torch.")
        yield Finding("training", sound, f"losses {losses} in {dtype}; {lines[-1]['step_time_s']:.2f} s a step")
        yield judge_memory(plan, peak[0], blueprint.device)
        training.export(folder)
        trained, again = snapshot(training.assembly), predictions(blueprint)
        base = predictions(blueprint, base=True)
    del blueprint, encoded, training
    release_memory()

    blueprint, encoded = prepared(config)
    with holding_memory(blueprint):
        assembly = assemble(load_model(blueprint, plan.placement()), encoded)
        load_export(assembly, folder)
        reloaded = snapshot(assembly)
    same_weights = all(torch.equal(trained.weights[name], weight) for name, weight in reloaded.weights.items())
    error, noise, change = (
        (trained.predictions - other).norm().item() for other in (reloaded.predictions, again, base)
    )
    between = difference_of_files(folder, blueprint.transformer.config.attention_head_dim)
    detail = (
        f"reloaded, its weights {'are equal' if same_weights else 'differ'} and its output is off by {error:.1e}; "
        f"a repeat is off by {noise:.1e} and training moved it by {change:.1e}; the two files differ by {between:.1e}"
    )
    # A kernel that is not deterministic can move the output as far as three steps do.
    yield Finding("export", same_weights and error <= max(change / 10, 3 * noise) and between < TOLERANCE, detail)


def judge_memory(plan: Plan, allocated: int, device: torch.device) -> Finding:
    """Compare the plan with the tensors' real peak, and on a GPU the allocator's fragments with the margin."""
    allowed = PLAN_TOLERANCE * allocated + (WORKSPACES if device.type == "cuda" else 0)
    passed = abs(plan.device_bytes - allocated) <= allowed
    reserved = peak_reserved_gib(device) * GIB
    if device.type == "cuda":
        card = plan.budgets.device + max(LEAST_MARGIN, plan.budgets.device * DEVICE_MARGIN / (1 - DEVICE_MARGIN))
        passed = passed and reserved <= card
    sizes = f"{plan.device_bytes / GIB:.3g} GiB planned, {allocated / GIB:.3g} allocated, {reserved / GIB:.3g} reserved"
    return Finding("memory", passed, f"{sizes}. Plan for {plan.rows:,} rows: {plan.choices()}")


class Snapshot(NamedTuple):
    weights: dict[str, torch.Tensor]
    predictions: torch.Tensor


def snapshot(assembly: Assembly) -> Snapshot:
    weights = {name: weight.detach().to("cpu", copy=True) for name, weight in assembly.trained_weights().items()}
    return Snapshot(weights, predictions(assembly.blueprint))


@torch.no_grad()
def predictions(blueprint: Blueprint, base: bool = False) -> torch.Tensor:
    trainer, transformer = blueprint.trainers[0], blueprint.transformer
    with transformer.activate(trainer.active_in["training"]), trainer.frozen_base() if base else nullcontext():
        outputs = transformer(**first_inputs(blueprint), return_dict=False)
    return torch.cat([output.flatten() for output in outputs]).float().cpu()


def difference_of_files(folder: Path, head_dim: int) -> float:
    """Measure the relative difference between what diffusers' and ComfyUI's LoRA file do to random inputs."""
    path = lora_path(folder, "default")
    ours, comfyui = (read_lora(file, None, head_dim)[0] for file in (path, path.with_name(COMFYUI_FILE)))
    probes = {name: torch.randn(pair.down.shape[1]) for name, pair in ours.items()}
    first, second = (
        torch.cat([lora[name].scale * lora[name].up @ (lora[name].down @ probe) for name, probe in probes.items()])
        for lora in (ours, comfyui)
    )
    return float((first - second).norm() / first.norm())
