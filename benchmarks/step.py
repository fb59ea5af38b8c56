"""Seconds for one forward and backward pass: stock diffusers with a peft LoRA, against ours, interleaved.

On the CPU the model has width 768 and 3 blocks, in float32. On a GPU it has the released width and 3 blocks, in
bf16, on a 480x832x124 clip.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
from diffusers import MiniMaxH3Transformer3DModel
from torch.utils.checkpoint import checkpoint

from h3core import stock
from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.lora.adapters import DEFAULT_ADAPTER, PROJECTIONS, LoraConfig, add_lora, lora_targets
from h3core.geometry import Geometry
from h3core.packing import Text, pack

CPU_MODEL = {"hidden_size": 768, "num_attention_heads": 8, "ffn_dim": 2048, "num_layers": 3, "num_refiner_layers": 1}
CPU_MODEL |= {"text_dim": 256, "time_embed_hidden_dim": 768, "time_embed_dim": 384}
CPU_CLIP, GPU_CLIP = (39, 384, 384), (124, 480, 832)
TEXT_ROWS = 256
BASELINE = "baseline: stock, checkpointed"


class NestedChunks(torch.nn.Module):
    """The usual chunked MLP: a checkpoint for each chunk, inside the block's."""

    def __init__(self, ff: torch.nn.Module) -> None:
        super().__init__()
        self.ff = ff

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([checkpoint(self.ff, chunk, use_reentrant=False) for chunk in rows.split(1024, dim=1)], dim=1)


def inputs_for(clip: tuple[int, int, int], text_dim: int, device: torch.device) -> dict[str, Any]:
    geometry, (frames, height, width) = Geometry(), clip
    shape = (geometry.latent_frames(frames), height // 16, width // 16)
    text = Text(torch.randn(TEXT_ROWS, text_dim), torch.ones(TEXT_ROWS, dtype=torch.long))
    video, audio = (
        torch.randn(shape[0] * shape[1] * shape[2] // 4, 96),
        torch.randn(2 * geometry.audio_latents(frames), 32),
    )
    return pack(
        text, video, audio, latent_shape=shape, patch_size=(1, 2, 2), video_time=0.1, audio_time=0.3, device=device
    )


def with_lora(cls: Any, config: dict[str, int], rank: int, dtype: torch.dtype, device: torch.device) -> Any:
    """The LoRA has the base's dtype, which is the faster choice for the baseline too."""
    with device:
        model = cls(**config).requires_grad_(False)
        for name, module in model.named_children():
            module.to(torch.float32 if stock.stays_float32(name) else dtype)
        if cls is MiniMaxH3Transformer3DModel:
            pattern = rf"transformer_blocks\..*({'|'.join(PROJECTIONS)})"
            model.add_adapter(peft.LoraConfig(r=rank, target_modules=pattern))
    if cls is ConfigurableH3Transformer:  # as a run adds it
        lora = LoraConfig(rank=rank)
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


def timed(step: Callable[[], None], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    started = time.perf_counter()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--compile", action="store_true", help="also time the compiled block")
    args = parser.parse_args()
    on_cpu = args.device.type == "cpu"
    config, clip, rank, dtype = (
        (CPU_MODEL, CPU_CLIP, 8, torch.float32) if on_cpu else ({"num_layers": 3}, GPU_CLIP, 32, torch.bfloat16)
    )

    def theirs(**variant: bool) -> Any:
        return stock_variant(with_lora(MiniMaxH3Transformer3DModel, config, rank, dtype, args.device), **variant)

    def ours(keep: Any, mlp: str, compiled: bool = False) -> Any:
        model = with_lora(ConfigurableH3Transformer, config, rank, dtype, args.device)
        model.set_attn_config(AttnConfig(mlp=mlp))
        model.set_keep(keep)
        if compiled:
            model.compile_repeated_blocks()
        return model

    models = {
        BASELINE: theirs(checkpointed=True),
        "stock, nested chunked MLP": theirs(checkpointed=True, nested=True),
        "stock, no recomputation": theirs(checkpointed=False),
        "ours, keep inputs, chunked": ours("inputs", "chunked"),
        "ours, keep attention, chunked": ours("attention", "chunked"),
        "ours, keep all, plain": ours("all", "plain"),
    }
    if args.compile:
        models["ours, keep attention, compiled"] = ours("attention", "chunked", compiled=True)
    inputs = inputs_for(clip, models[BASELINE].config.text_dim, args.device)
    steps = {name: step_of(model, inputs) for name, model in models.items()}
    _, *rounds = ({name: timed(step, args.device) for name, step in steps.items()} for _ in range(args.rounds + 1))
    print(f"{inputs['layout'].num_rows:,} rows, {dtype} on {args.device}, {torch.get_num_threads()} threads")
    print("| | Seconds | Speed against the baseline: median (range) |\n|---|---|---|")
    for name in steps:
        ratios = [times[BASELINE] / times[name] for times in rounds]
        seconds = statistics.median(times[name] for times in rounds)
        print(f"| {name} | {seconds:.2f} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |")


if __name__ == "__main__":
    main()
