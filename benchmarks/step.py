"""Time a sample of which all but a box is given, beside a plain one. Its rows have many different noise levels.

The model and the clock are those of `benchmarks.peers`. This file also has what the benchmarks of a step share.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import peft
import torch
from diffusers import MiniMaxH3Transformer3DModel

from h3core import stock
from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.lora.adapters import DEFAULT_ADAPTER, PROJECTIONS, LoraConfig, add_lora, lora_targets
from h3core.geometry import Geometry
from h3core.packing import Text, pack

TEXT_ROWS = 256


class Job(NamedTuple):
    """The size of the step that is measured, and where it runs."""

    model: dict[str, int]  # where it differs from the released one
    clip: tuple[int, int, int]  # frames, height, width
    rank: int
    device: torch.device
    dtype: torch.dtype
    text_rows: int = TEXT_ROWS


# Attention and the MLP have the released model's proportions: 4/3 and 8/3 of the hidden size.
CPU_MODEL = {"num_layers": 10, "hidden_size": 384, "num_attention_heads": 4, "ffn_dim": 1024}
CPU_MODEL |= {"num_refiner_layers": 1, "text_dim": 256, "time_embed_hidden_dim": 384, "time_embed_dim": 192}
JOBS = {
    "cpu": Job(CPU_MODEL, (39, 384, 416), 8, torch.device("cpu"), torch.float32),
    "cuda": Job({"num_layers": 10}, (124, 480, 832), 32, torch.device("cuda", 0), torch.bfloat16),
}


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
    options: dict[str, Any] = {"video_time": 0.1, "audio_time": 0.3}
    options["video_row_times"] = times.flatten() if box else None
    return pack(text, video, audio, latent_shape=shape, patch_size=(1, 2, 2), device=device, **options)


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


def stock_variant(model: Any, checkpointed: bool) -> Any:
    if checkpointed:
        model.enable_gradient_checkpointing()
    return model


def step_of(model: Any, inputs: dict[str, Any]) -> Callable[[], None]:
    if not isinstance(model, ConfigurableH3Transformer):
        inputs = {name: value for name, value in inputs.items() if name != "layout"}

    def step() -> None:
        torch.stack([output.square().mean() for output in model(**inputs, return_dict=False)]).sum().backward()
        model.zero_grad()

    return step


def timed(step: Callable[[], object], device: torch.device, clock: Callable[[], float] = time.perf_counter) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    started = clock()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return clock() - started


def own_seconds(step: Callable[[], object], device: torch.device) -> float:
    """Time a step. On the CPU only this process's own time counts, so the machine may be busy."""
    return timed(step, device, time.process_time if device.type == "cpu" else time.perf_counter)


def speed_against(baseline: Sequence[float], seconds: Sequence[float]) -> str:
    """Compare two steps' seconds round by round, and give the median and the range of the speed."""
    ratios = [theirs / own for theirs, own in zip(baseline, seconds, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def add_timing_options(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=list(JOBS), default=default, help="cuda takes the released width, in bf16")
    parser.add_argument("--rounds", type=positive, default=7, help="how often each step is timed")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_timing_options(parser)
    args = parser.parse_args()
    job = JOBS[args.device]
    torch.set_num_threads(1)
    model = with_lora(ConfigurableH3Transformer, job.model, job.rank, job.dtype, job.device)
    model.set_attn_config(AttnConfig(mlp="chunked"))
    model.set_keep("attention")
    steps = [step_of(model, inputs_for(job.clip, model.config.text_dim, job.device, box=box)) for box in (False, True)]
    _, *rounds = ([own_seconds(step, job.device) for step in steps] for _ in range(args.rounds + 1))  # one warms up
    plain, boxed = zip(*rounds, strict=True)
    print(f"Speed with all but a box given, against a plain sample: {speed_against(plain, boxed)}")


if __name__ == "__main__":
    main()
