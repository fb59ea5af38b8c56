"""Check h3core against a checkpoint on this machine, with clips that it draws itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from h3core.custom_modules.checks.comparison import compare_blocks
from h3core.custom_modules.parallel.processes import start_accelerator
from h3core.device import GIB, own_randomness, peak_of_tensors, release_memory
from h3core.engine.assembly import Assembly
from h3core.engine.config import RunConfig, load_config
from h3core.engine.loop import train_step
from h3core.engine.output.export import load_export, lora_path
from h3core.engine.planning.jobs import plan_run
from h3core.engine.training import Training
from h3core.mini import draw_clips
from h3core.reporting.console import progress
from h3core.weights.lora_dialects import read_lora
from h3core.weights.lora_file import COMFYUI_FILE
from h3core.weights.pretrained import Pretrained
from h3core.weights.source import open_source

STEPS = 3
TOLERANCE = 1e-3  # in float32; a wrong formula is off by far more
PLAN_TOLERANCE = 0.1


class Finding(NamedTuple):
    check: str
    passed: bool | None  # None: it does not apply
    detail: str


def verify(model: str, folder: Path, overrides: Sequence[str] = ()) -> list[Finding]:
    """`folder` takes the clips, the cache and a run. A check that raises has failed, and the others go on."""
    side = max(256, Pretrained(model).geometry.canvas_short_edge * 2 // 3)
    trainer = {"trainer_name": "audio_video", "dataset_name": folder / "clips", "resolution": side, "num_frames": 22}
    trainer |= {"aspect_buckets": False, "attn_config": {"mlp": "chunked"}}
    values = {"pretrained_model_name_or_path": model, "output_dir": folder / "run", "cache_dir": folder / "cache"}
    config = load_config({**values, "max_train_steps": STEPS, "report_to": [], "trainers": [trainer]}, overrides)
    draw_clips(folder / "clips", 2, num_frames=config.trainers[0].num_frames)
    prepared(config).encode()

    findings: list[Finding] = []
    for name, check in (("blocks", against_stock), ("training", train_and_reload)):
        try:
            with own_randomness(start_accelerator().device, 0):
                findings.extend(check(config))
        except Exception as error:  # whatever it is, it belongs in the report
            findings.append(Finding(name, False, f"{type(error).__name__}: {error}"))
        release_memory()
    return findings


def prepared(config: RunConfig) -> Assembly:
    assembly = Assembly(config, start_accelerator())
    assembly.survey_data()
    return assembly


def first_inputs(assembly: Assembly) -> dict[str, Any]:
    trainer: Any = assembly.trainers[0]
    inputs: dict[str, Any] = trainer.pack(trainer.add_noise(trainer.load_dataset()[0], level=0.5))
    return inputs


def against_stock(config: RunConfig) -> Iterator[Finding]:
    assembly = prepared(config)
    source = assembly.source or open_source(assembly.model.weights_folder(config.partition))
    if source.time_table is not None:
        yield Finding("blocks", None, "the stock class cannot hold a pruned file")
        yield Finding("fold", None, "a pruned file is folded already")
        return
    assembly.transformer.proj_in.to_empty(device=assembly.device)  # where the inputs go
    errors, dimensions = [], assembly.transformer.config
    with progress("Comparing blocks", dimensions.num_layers) as bar:
        for block in compare_blocks(source, dimensions, first_inputs(assembly), assembly.device):
            errors.append(block)
            bar.update()
    output, gradient, fold, width = torch.tensor(errors).max(dim=0).values.tolist()
    worst = torch.tensor(errors)[:, :2].sum(dim=1).argmax()
    detail = f"{len(errors)} against stock: outputs off by {output:.1e}, gradients by {gradient:.1e}; worst is {worst}"
    yield Finding("blocks", output < TOLERANCE and gradient < TOLERANCE, detail)
    yield Finding("fold", fold < 1, f"AdaLN on {width:.0f} basis vectors: {fold:.2f} of bf16's rounding")


def train_and_reload(config: RunConfig) -> Iterator[Finding]:
    assembly, folder = prepared(config), Path(config.output_dir)
    plan = plan_run(assembly)
    if not plan.fits:
        yield Finding("training", False, str(plan))
        return
    with peak_of_tensors(assembly.device) as peak:
        assembly.load(plan.blocks)
        training = Training(assembly, None)
        lines = [train_step(training, step) for step in range(1, config.max_train_steps + 1)]
    sound = all(math.isfinite(line["loss"]) and 0 < line["grad_norm"] < math.inf for line in lines)
    losses = ", ".join(f"{line['loss']:.3f}" for line in lines)
    dtype = str(assembly.dtype).removeprefix("torch.")
    yield Finding("training", sound, f"losses {losses} in {dtype}; {lines[-1]['step_time_s']:.2f} s a step")
    planned = plan.demand.device(plan.blocks)
    detail = f"{planned / GIB:.3g} GiB planned, {peak[0] / GIB:.3g} real. {str(plan).splitlines()[0]}"
    yield Finding("memory", abs(planned / peak[0] - 1) <= PLAN_TOLERANCE, detail)

    training.export(folder)
    trained, base = predictions(assembly), predictions(assembly, base=True)
    del assembly, training
    release_memory()
    assembly = prepared(config)
    assembly.load(plan.blocks)
    load_export(assembly, folder)
    error, change = ((trained - other).norm().item() for other in (predictions(assembly), base))
    head_dim, path = assembly.transformer.config.attention_head_dim, lora_path(folder, "default")
    ours, comfy = (read_lora(file, None, head_dim)[0] for file in (path, path.with_name(COMFYUI_FILE)))
    probes = {name: torch.randn(pair.down.shape[1]) for name, pair in ours.items()}
    first, second = (
        torch.cat([lora[name].scale * lora[name].up @ (lora[name].down @ probe) for name, probe in probes.items()])
        for lora in (ours, comfy)
    )
    between = ((first - second).norm() / first.norm()).item()
    detail = (
        f"reloaded, it is off by {error:.1e} where training moved it by {change:.1e}; the two files by {between:.1e}"
    )
    yield Finding("export", error < change / 10 and between < TOLERANCE, detail)


@torch.no_grad()
def predictions(assembly: Assembly, base: bool = False) -> torch.Tensor:
    trainer = assembly.trainers[0]
    with assembly.transformer.activate(trainer.active_in["training"]), trainer.frozen_base() if base else nullcontext():
        outputs = assembly.transformer(**first_inputs(assembly), return_dict=False)
    return torch.cat([output.flatten() for output in outputs]).float().cpu()
