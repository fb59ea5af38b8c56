"""Load a checkpoint's VAEs, schedulers and text encoder as their stock classes."""

from __future__ import annotations

import warnings
from typing import Any

import diffusers
import torch
from safetensors import SafetensorError

from h3core.errors import CheckpointError
from h3core.weights.pretrained import Pretrained

RELEASED_SHIFTS = {"scheduler": 12.0, "audio_scheduler": 3.0}


def load_model(cls: Any, model: Pretrained, component: str, **options: Any) -> Any:
    folder = model.weights_folder(component)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # the audio VAE's weight_norm
            loaded, report = cls.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{folder} cannot be read ({error}). Download it again.") from error
    if report["missing_keys"]:  # the libraries only warn, and leave those weights random
        raise CheckpointError(f"{folder} lacks {min(report['missing_keys'])}. Download it again.")
    return loaded.eval().requires_grad_(False)


def load_vae(model: Pretrained, dtype: torch.dtype = torch.float32) -> Any:
    """`dtype` is the decoder's: the stock class keeps its encoder in float32."""
    return load_model(diffusers.AutoencoderKLMiniMaxH3, model, "vae", dtype=dtype)


def load_audio_vae(model: Pretrained) -> Any:
    """With its weight norms applied once: each would leave a tensor on the GPU that `to("cpu")` does not see."""
    vae = load_model(diffusers.AutoencoderKLMiniMaxH3Audio, model, "audio_vae", dtype=torch.float32)
    for layer in [layer for layer in vae.modules() if hasattr(layer, "weight_g")]:
        torch.nn.utils.remove_weight_norm(layer)
    return vae.requires_grad_(False)


def load_scheduler(model: Pretrained, component: str) -> Any:
    config = model.config(component, "scheduler_config.json") or {"shift": RELEASED_SHIFTS[component]}
    return diffusers.MiniMaxH3Scheduler.from_config(config)
