"""What a run needs: its weights and optimizer state by their shapes, and its steps by tracing them."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, get_args

import diffusers
import torch

from h3core.custom_modules import AttnConfig, ConfigurableH3Transformer
from h3core.custom_modules.loading import Storage
from h3core.custom_modules.lora.adapters import base_name
from h3core.custom_modules.memory.recompute import Keep
from h3core.engine.planning.meter import tensors_in
from h3core.engine.planning.tracing import Step, StepCosts, trace
from h3core.trainers.optimizer_config import OptimizerConfig
from h3core.weights.pretrained import Pretrained

logger = logging.getLogger(__name__)

KEEPS: tuple[Keep, ...] = get_args(Keep)
DECODING_COPIES = 4  # of the float32 video, at once, in the stock decoding step


@dataclass(frozen=True)
class Job:
    """One trainer's work on its largest sample."""

    attn_config: AttnConfig
    step: Step
    rows: int
    samples: int  # in one optimizer step, on this process
    extra_passes: int = 0  # for each sample, without gradient
    forward: Step | None = None  # one of those
    predict: Step | None = None  # a forward pass at the validation's size, if that is the larger
    decoded_pixels: int = 0


def trace_job(model: ConfigurableH3Transformer, job: Job) -> tuple[StepCosts, bool]:
    """Also says whether the job's own processors could be traced. If not, the plain ones stand in for them."""
    try:
        return trace(model, job.attn_config, job.step, KEEPS), True
    except Exception as error:  # a user's code that needs real values
        plain = AttnConfig(adapters=job.attn_config.adapters)
        if plain == job.attn_config:
            raise
        names = ", ".join(dict.fromkeys(spec.type for spec in job.attn_config.specs()))
        logger.warning("The processors (%s) cannot be traced (%.200r). Falling back to keep: inputs.", names, error)
        return trace(model, plain, job.step, KEEPS), False


def total(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def training_state(weights: Iterable[torch.Tensor], optimizer: OptimizerConfig, ema: bool = False) -> int:
    """Gradients, float32 copies, the EMA and the optimizer's state. The last is measured, on one matrix."""
    probe = torch.zeros(256, 256, requires_grad=True)
    probe.grad = torch.ones_like(probe)
    (stepped := optimizer.create([{"params": [probe]}])).step()
    per_element = total(tensors_in(list(stepped.state[probe].values()))) / probe.numel() + 4 * ema
    return round(sum(w.numel() * (per_element + (4 if w.element_size() >= 4 else 8)) for w in weights))


def saved_by_sharding(model: ConfigurableH3Transformer, sharded: Container[str], shards: int) -> int:
    """Each process holds its share, and two whole blocks: one in use and one on its way. A trained block also has
    its whole gradient, and that again in float32 while it is reduced.
    """
    first = [w for name, w in model.transformer_blocks[0].named_parameters("transformer_blocks.0") if name in sharded]
    in_flight = 2 * total(first) + sum(w.numel() * (w.element_size() + 4) for w in first if w.requires_grad)
    return total(w for name, w in model.named_parameters() if name in sharded) * (shards - 1) // shards - in_flight


def movable_bytes(model: ConfigurableH3Transformer, storage: Storage) -> list[int]:
    return [
        total(
            w
            for name, w in block.named_parameters(f"transformer_blocks.{block.index}")
            if storage.is_movable(base_name(name))
        )
        for block in model.transformer_blocks
    ]


def vae_bytes(model: Pretrained, dtype: torch.dtype) -> int:
    """Both VAEs. Only the video decoder leaves float32."""
    classes: dict[str, Any] = {
        "vae": diffusers.AutoencoderKLMiniMaxH3,
        "audio_vae": diffusers.AutoencoderKLMiniMaxH3Audio,
    }
    with torch.device("meta"), warnings.catch_warnings(action="ignore", category=FutureWarning):
        video, audio = (cls.from_config(model.config(name) or {}) for name, cls in classes.items())
    video.decoder.to(dtype)
    return total(video.parameters()) + total(audio.parameters())


def decoding_bytes(pixels: int) -> int:
    return DECODING_COPIES * 3 * 4 * pixels
