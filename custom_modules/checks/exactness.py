"""Test the processors that claim to be exact, on a tiny model, before hours are spent on them."""

from __future__ import annotations

from typing import Any

import torch

from h3core.custom_modules.attn_config import AttnConfig, ProcessorSpec
from h3core.custom_modules.transformer import ConfigurableH3Transformer
from h3core.device import own_randomness
from h3core.errors import ProcessorError
from h3core.packing import Text, pack

TINY = {
    **{"num_layers": 1, "num_refiner_layers": 1, "hidden_size": 24, "ffn_dim": 40, "text_dim": 12},
    **{"num_attention_heads": 2, "attention_head_dim": 16, "rope_freq_dim": 2, "in_channels": 3},
    **{"audio_in_channels": 5, "freq_dim": 8, "time_embed_hidden_dim": 10, "time_embed_dim": 6},
}
KERNEL_HEAD_DIM = 128
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.bfloat16: 6e-2}
MOST_ROWS = 8192
CPU = torch.device("cpu")


def check_processors(attn_config: AttnConfig, device: torch.device = CPU, dtype: torch.dtype = torch.float32) -> None:
    """Raise ProcessorError if an exact processor's outputs or gradients differ from the plain one's.

    The comparison is in float64 on the CPU; only kernels that cannot do that use `device` and `dtype`.
    """
    for spec in dict.fromkeys(attn_config.specs()):
        processor = spec.create()
        if processor.exact and spec.kind == "routing":
            raise ProcessorError(f"The routing processor {spec.type} cannot be exact. Remove `exact` from its class.")
        if processor.exact and spec not in set(AttnConfig().specs()):
            sizes = [value for value in vars(processor).values() if type(value) is int and 1 < value <= MOST_ROWS]
            test_device, test_dtype = (CPU, torch.float64) if processor.supports_float64 else (device, dtype)
            with own_randomness(test_device, seed=0), torch.enable_grad():
                compare(spec, sizes, test_device, test_dtype)


def compare(spec: ProcessorSpec, sizes: list[int], device: torch.device, dtype: torch.dtype) -> None:
    """Compare one processor with the plain one under every `keep`. `sizes` are its integer attributes."""
    head_dim = {} if dtype == torch.float64 else {"attention_head_dim": KERNEL_HEAD_DIM}
    model = ConfigurableH3Transformer(**TINY | head_dim)
    torch.nn.Module.to(model, device, dtype)
    # More rows than any of the processor's sizes, and no multiple of one: the last chunk is a partial one.
    frames, text_rows = max(sizes, default=0) // 6 + 3, 5
    while any((text_rows + 14 + 6 * frames) % size == 0 for size in sizes):
        text_rows += 1
    text = Text(torch.randn(text_rows, 12), torch.ones(text_rows, dtype=torch.long))
    shapes: dict[str, Any] = {"latent_shape": (frames, 4, 6), "patch_size": (1, 2, 2)}
    inputs = pack(
        text, torch.randn(6 * frames, 12), torch.randn(14, 5), **shapes, video_time=0.3, audio_time=0.6, device=device
    )
    leaves = {}
    for name in ("hidden_states", "audio_hidden_states", "encoder_hidden_states"):
        inputs[name] = leaves[f"the gradient of the input {name}"] = inputs[name].to(dtype).requires_grad_()
    leaves |= {f"the gradient of {name}": weight for name, weight in model.named_parameters()}

    def results(config: AttnConfig) -> dict[str, torch.Tensor]:
        with model.activate(config):
            video, audio = model(**inputs, return_dict=False)
            grads = torch.autograd.grad(
                video.sin().sum() + audio.sin().sum(), list(leaves.values()), materialize_grads=True
            )
        return {"the video output": video, "the audio output": audio, **dict(zip(leaves, grads, strict=True))}

    expected, title = results(AttnConfig()), f"The {spec.kind} processor {spec.to_plain()}"
    for keep in ("all", "attention", "inputs"):
        model.set_keep(keep)
        try:
            actual = results(AttnConfig.from_dict({spec.kind: spec}))
        except Exception as error:  # the user's code, or a kernel without a backward pass
            raise ProcessorError(f"{title} failed its test in {dtype} on {device}: {error!r}") from error
        for name, value in expected.items():
            difference = ((actual[name] - value).norm() / value.norm().clamp(min=1e-12)).item()
            if not difference <= TOLERANCES[dtype]:
                raise ProcessorError(
                    f"{title} claims to be exact, but {name} is off by {difference:.1e} of its size. "
                    "Fix it, or set `exact = False` on its class if it is meant to change the model."
                )
