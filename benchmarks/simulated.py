"""Memory and FLOPs of the released model, simulated on fake tensors: the stock baseline, and the planner's plans."""

from __future__ import annotations

import torch
from diffusers import MiniMaxH3Transformer3DModel

from benchmarks.step import inputs_for, step_of, stock_variant, with_lora
from h3core.cli import plan
from h3core.cli.main import build_parser
from h3core.device import GIB
from h3core.engine.planning.costs.fake import simulating
from h3core.engine.planning.demand import total

META = torch.device("meta")
SHORTHANDS = {
    "routed": "trainers.0.attn_config.routing={type: random, share: 0.5, blocks: [2, 46]}",
    "late": "lora.blocks=[20, 49]",
    "guided": "trainers.0.guidance_loss_scale=3",
    "int8": "memory.quantize=int8_convrot",
}
CASES = {
    (480, 832): [
        *("80", "80 --keep attention", "80 --keep inputs", "24", "24 memory.quantize=nf4", "16", "16 guided"),
        *("22 routed", "22 routed late", "22 routed late guided", "22 routed late int8 memory.int8_products=all"),
    ],
    (768, 1344): [
        *("80", "80 memory.offload_activations=true", "24", "80 trainers.0.attn_config.attention=frames"),
        "22 routed",
    ],
}


def baseline(height: int, width: int) -> tuple[float, float, int]:
    """All 50 blocks of the stock model: the GiB of its weights and of its activations, and its FLOPs."""
    model = stock_variant(with_lora(MiniMaxH3Transformer3DModel, {}, 32, torch.bfloat16, META), checkpointed=True)
    step = step_of(model, inputs_for((124, height, width), model.config.text_dim, META))
    with simulating(model) as meter:
        step()
    return total(model.parameters()) / GIB, meter.peak / GIB, meter.flops


def main() -> None:
    for word, override in SHORTHANDS.items():
        print(f"{word}: {override}")
    print("| Clip | Budget and settings | Fits | Device GiB | Activations | Host | Copied | FLOPs | Choice |")
    print("|---" * 9 + "|")
    for (height, width), cases in CASES.items():
        weights, activations, flops = baseline(height, width)
        figures = f"{weights + activations:.1f} | {activations:.1f} | 0 | 0 | {flops / 1e15:.2f} PFLOP"
        print(f"| {height}x{width} | baseline, without optimizer state | | {figures} | |", flush=True)
        for case in cases:
            arguments = [SHORTHANDS.get(word, word) for word in case.split()]
            command = ["plan", "--resolution", f"{height}x{width}", "--budget-gib", *arguments]
            _, chosen = plan.make(build_parser().parse_args(command))
            result = chosen.to_dict()
            sizes = " | ".join(f"{result[f'{name}_gib']:.1f}" for name in ("device", "activation", "host", "moved"))
            choice = str(chosen).splitlines()[0].partition(": ")[2]
            print(
                f"| | {case} | {result['fits']} | {sizes} | {result['step_flops'] / flops:.3f} | {choice} |", flush=True
            )


if __name__ == "__main__":
    main()
