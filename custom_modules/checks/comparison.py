"""Compare our transformer with the stock one on a checkpoint's own weights, loading one block at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from diffusers import MiniMaxH3Transformer3DModel

from h3core.custom_modules.attn_config import AttnConfig
from h3core.custom_modules.memory.folding import TimeBasis
from h3core.custom_modules.transformer import ConfigurableH3Transformer
from h3core.errors import CheckpointError
from h3core.weights.source import DiffusersSource

FIRST_BLOCK = "transformer_blocks.0."


class BlockErrors(NamedTuple):
    """How far one block is from the stock one, in float32, as shares of the stock values' size."""

    output: float  # of what the block adds to its input, and of the model's outputs after it
    gradient: float  # of its input
    fold: float  # as a share of bf16's rounding; infinite if AdaLN does not fold
    fold_width: int


def compare_blocks(
    source: DiffusersSource, config: Mapping[str, Any], inputs: dict[str, Any], device: torch.device
) -> Iterator[BlockErrors]:
    """Yield each block's errors.

    Two models of one block share their tensors. Each block in turn is read into them, and is handed what the stock
    one made of the block before.
    """
    with torch.device("meta"):
        stock, ours = (
            cls.from_config({**config, "num_layers": 1})
            for cls in (MiniMaxH3Transformer3DModel, ConfigurableH3Transformer)
        )
    weights = {name: source.weight(name).to(device, torch.float32, copy=True) for name in stock.state_dict()}
    for model in (stock, ours):
        model.load_state_dict(weights, assign=True)
        model.rope = type(model.rope)(model.config.rope_freq_dim, model.config.rope_theta).to(device)
        model.requires_grad_(False)
    ours.set_attn_config(AttnConfig(mlp={"type": "chunked", "chunk_size": inputs["layout"].num_rows // 3 + 1}))
    ours.set_keep("attention")
    basis = TimeBasis(lambda times: torch.nn.functional.silu(stock.time_embedder(stock.time_proj(times))), device)

    rows = None
    for index in range(config["num_layers"]):
        for name in (name for name in weights if name.startswith(FIRST_BLOCK)):
            weights[name].copy_(source.weight(name.replace(".0.", f".{index}.", 1)))
        actual, _ = run_with(ours, inputs, rows)
        expected, rows = run_with(stock, {name: value for name, value in inputs.items() if name != "layout"}, rows)
        pairs = zip(actual, expected, strict=True)
        *outputs, gradient = ((a - e).norm() / e.norm().clamp(min=1e-30) for a, e in pairs)
        linear = stock.transformer_blocks[0].adaln_proj.linear
        try:
            folded, error = basis.fold(linear.weight, linear.bias, torch.bfloat16)
            fold = (error, folded.linear.in_features)
        except CheckpointError:
            fold = (float("inf"), 0)
        yield BlockErrors(torch.stack(outputs).max().item(), gradient.item(), *fold)


def run_with(model: Any, inputs: dict[str, Any], rows: torch.Tensor | None) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Return what is compared, and the block's output. `rows` replace the block's input, unless None."""
    block, seen = model.transformer_blocks[0], []

    def before(_: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return ((arguments[0] if rows is None else rows).clone().requires_grad_(), *arguments[1:])

    with (
        block.register_forward_pre_hook(before),
        block.register_forward_hook(lambda _, arguments, output: seen.append((arguments[0], output))),
    ):
        video, audio = model(**inputs, return_dict=False)
        entered, left = seen[0]
        (gradient,) = torch.autograd.grad(video.square().mean() + audio.square().mean(), entered)
    return [part.detach() for part in (left - entered, video, audio, gradient)], left.detach()
