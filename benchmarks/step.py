"""Seconds for one forward and backward pass: stock diffusers with a peft LoRA, against ours, interleaved.

`exact` has the settings that give stock's gradients, on 3 blocks of width 768. `routed` has token routing and a LoRA
on the late blocks, on 10 blocks of width 384. `box` has the first model, on a sample of which all but a box is given.
That is on the CPU, in float32. On a GPU all have the released width, in bf16, on a 480x832x124 clip.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import peft
import torch
from diffusers import MiniMaxH3Transformer3DModel
from torch.utils.checkpoint import checkpoint

from h3core import stock
from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.lora.adapters import DEFAULT_ADAPTER, PROJECTIONS, LoraConfig, add_lora, lora_targets
from h3core.geometry import Geometry
from h3core.packing import Text, pack

TEXT_ROWS = 256


class Job(NamedTuple):
    model: dict[str, int]  # where it differs from the released one
    clip: tuple[int, int, int]  # frames, height, width
    rank: int


SMALL_TEXT = {"num_refiner_layers": 1, "text_dim": 256}
CPU_JOBS = {
    "exact": Job(
        {"hidden_size": 768, "num_attention_heads": 8, "ffn_dim": 2048, "num_layers": 3}
        | {"time_embed_hidden_dim": 768, "time_embed_dim": 384, **SMALL_TEXT},
        (39, 384, 384),
        rank=8,
    ),
    "routed": Job(
        {"hidden_size": 384, "num_attention_heads": 4, "ffn_dim": 1024, "num_layers": 10}
        | {"time_embed_hidden_dim": 384, "time_embed_dim": 192, **SMALL_TEXT},
        (39, 384, 416),
        rank=8,
    ),
}
GPU_JOBS = {
    "exact": Job({"num_layers": 3}, (124, 480, 832), rank=32),
    "routed": Job({"num_layers": 10}, (124, 480, 832), rank=32),
}
for jobs in (CPU_JOBS, GPU_JOBS):
    jobs["box"] = jobs["exact"]
ROUTING = {"type": "random", "share": 0.5, "blocks": [1, 8]}
LATE_BLOCKS = (4, 9)
BASELINE = "baseline: stock, checkpointed"
BOX = "ours, all given but a box"


class NestedChunks(torch.nn.Module):
    """The usual chunked MLP: a checkpoint for each chunk, inside the block's."""

    def __init__(self, ff: torch.nn.Module) -> None:
        super().__init__()
        self.ff = ff

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([checkpoint(self.ff, chunk, use_reentrant=False) for chunk in rows.split(1024, dim=1)], dim=1)


def inputs_for(
    clip: tuple[int, int, int], text_dim: int, device: torch.device, text_rows: int = TEXT_ROWS, box: bool = False
) -> dict[str, Any]:
    geometry, (frames, height, width) = Geometry(), clip
    shape = (geometry.latent_frames(frames), height // 16, width // 16)
    text = Text(torch.randn(text_rows, text_dim), torch.ones(text_rows, dtype=torch.long))
    video, audio = (
        torch.randn(shape[0] * shape[1] * shape[2] // 4, 96),
        torch.randn(2 * geometry.audio_latents(frames), 32),
    )
    times = torch.full((shape[0], height // 32, width // 32), 0.999)
    times[:, 1:-1, width // 128 : -width // 128] = 0.1  # a tall box, which makes the most runs of rows
    options = {"video_time": 0.1, "audio_time": 0.3, "video_row_times": times.flatten() if box else None}
    return pack(text, video, audio, latent_shape=shape, patch_size=(1, 2, 2), device=device, **options)


def with_lora(
    cls: Any,
    config: dict[str, int],
    rank: int,
    dtype: torch.dtype,
    device: torch.device,
    blocks: tuple[int, int] | None = None,
) -> Any:
    """The LoRA has the base's dtype, which is the faster choice for the baseline too."""
    with device:
        model = cls(**config).requires_grad_(False)
        for name, module in model.named_children():
            module.to(torch.float32 if stock.stays_float32(name) else dtype)
        if cls is MiniMaxH3Transformer3DModel:
            pattern = rf"transformer_blocks\..*({'|'.join(PROJECTIONS)})"
            model.add_adapter(peft.LoraConfig(r=rank, target_modules=pattern))
    if cls is ConfigurableH3Transformer:  # as a run adds it
        lora = LoraConfig(rank=rank, blocks=blocks)
        add_lora(model, DEFAULT_ADAPTER, lora, lora_targets(model, lora), seed=0)
    return model


def stock_variant(model: Any, checkpointed: bool, nested: bool = False) -> Any:
    if checkpointed:
        model.enable_gradient_checkpointing()
    for block in model.transformer_blocks if nested else ():
        block.ff = NestedChunks(block.ff)
    return model


def step_of(model: Any, inputs: dict[str, Any]) -> Callable[[], None]:
    if not isinstance(model, ConfigurableH3Transformer):
        inputs = {name: value for name, value in inputs.items() if name != "layout"}

    def step() -> None:
        sum(output.square().mean() for output in model(**inputs, return_dict=False)).backward()
        model.zero_grad()

    return step


def timed(step: Callable[[], None], device: torch.device, clock: Callable[[], float] = time.perf_counter) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    started = clock()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return clock() - started


def build_models(table: str, job: Job, dtype: torch.dtype, device: torch.device, compiles: bool) -> dict[str, Any]:
    def theirs(**variant: bool) -> Any:
        return stock_variant(with_lora(MiniMaxH3Transformer3DModel, job.model, job.rank, dtype, device), **variant)

    def ours(keep: Any, mlp: str, routing: Any = None, blocks: Any = None, compiled: bool = False) -> Any:
        model = with_lora(ConfigurableH3Transformer, job.model, job.rank, dtype, device, blocks)
        model.set_attn_config(AttnConfig(mlp=mlp, routing=routing))
        model.set_keep(keep)
        if compiled:
            model.compile_repeated_blocks()
        return model

    if table == "box":
        return dict.fromkeys(("baseline: ours, a plain sample", BOX), ours("attention", "chunked"))
    models = {BASELINE: theirs(checkpointed=True)}
    if table == "routed":
        models["ours, keep attention, routed"] = ours("attention", "chunked", ROUTING)
        models["the same, LoRA on blocks 4 to 9"] = ours("attention", "chunked", ROUTING, LATE_BLOCKS)
        if compiles:
            models["the same, compiled"] = ours("attention", "chunked", ROUTING, LATE_BLOCKS, compiled=True)
        return models
    models["stock, nested chunked MLP"] = theirs(checkpointed=True, nested=True)
    models["stock, no recomputation"] = theirs(checkpointed=False)
    models["ours, keep inputs, chunked"] = ours("inputs", "chunked")
    models["ours, keep attention, chunked"] = ours("attention", "chunked")
    models["ours, keep all, plain"] = ours("all", "plain")
    if compiles:
        models["ours, keep attention, compiled"] = ours("attention", "chunked", compiled=True)
    return models


def print_table(table: str, args: argparse.Namespace) -> None:
    job, dtype = (CPU_JOBS[table], torch.float32) if args.device.type == "cpu" else (GPU_JOBS[table], torch.bfloat16)
    models = build_models(table, job, dtype, args.device, args.compile)
    baseline = next(iter(models))
    inputs, boxed = (
        inputs_for(job.clip, models[baseline].config.text_dim, args.device, args.text_rows, box)
        for box in (False, True)
    )
    steps = {name: step_of(model, boxed if name == BOX else inputs) for name, model in models.items()}
    clock = time.process_time if args.cpu_time else time.perf_counter
    _, *rounds = (
        {name: timed(step, args.device, clock) for name, step in steps.items()} for _ in range(args.rounds + 1)
    )
    layout, threads = inputs["layout"], torch.get_num_threads()
    print(f"{table}: {layout.num_rows:,} rows, {dtype} on {args.device}, {threads} threads")
    print("| | Seconds | Speed against the baseline: median (range) |\n|---|---|---|")
    for name in steps:
        ratios = [times[baseline] / times[name] for times in rounds]
        seconds = statistics.median(times[name] for times in rounds)
        print(f"| {name} | {seconds:.2f} | {statistics.median(ratios):.3g} ({min(ratios):.2f} to {max(ratios):.2f}) |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(CPU_JOBS), help="one of the tables")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--text-rows", type=int, default=TEXT_ROWS, help="the caption's; they are never routed")
    parser.add_argument("--compile", action="store_true", help="also time the compiled block")
    parser.add_argument("--cpu-time", action="store_true", help="this process's own time, for a busy machine")
    args = parser.parse_args()
    for table in [args.only] if args.only else CPU_JOBS:
        print_table(table, args)


if __name__ == "__main__":
    main()
