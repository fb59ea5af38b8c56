"""Load a checkpoint's VAEs, schedulers and text encoder as their stock classes."""

from __future__ import annotations

import warnings
from typing import Any

import diffusers
import torch
from safetensors import SafetensorError

from h3core.errors import CheckpointError
from h3core.weights.comfyui.files import open_vae_file
from h3core.weights.comfyui.vaes import Track, fold_weight_norms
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


def load_vae(
    model: Pretrained,
    dtype: torch.dtype = torch.float32,
    track: Track = iter,
    *,
    decoder: bool = True,
    device: torch.device | None = None,
) -> Any:
    """Load the video VAE straight onto `device`. `dtype` is the decoder's; the encoder stays float32."""
    if "vae" in model.single_files:
        return open_vae_file(model, "vae").load(dtype, track, decoder=decoder, device=device)
    for component in track(["vae"]):
        vae = load_model(diffusers.AutoencoderKLMiniMaxH3, model, component, dtype=dtype, device_map=device)
    if not decoder:
        vae.decoder = None
    return vae


def load_audio_vae(model: Pretrained, track: Track = iter, *, device: torch.device | None = None) -> Any:
    """Load the audio VAE and fold its weight norms, which would leave tensors on the GPU after `to("cpu")`."""
    if "audio_vae" in model.single_files:
        return open_vae_file(model, "audio_vae").load(torch.float32, track, device=device)
    for component in track(["audio_vae"]):
        cls = diffusers.AutoencoderKLMiniMaxH3Audio
        vae = load_model(cls, model, component, dtype=torch.float32, device_map=device)
    fold_weight_norms(vae)
    return vae.requires_grad_(False)


def load_scheduler(model: Pretrained, component: str) -> Any:
    config = model.config(component, "scheduler_config.json") or {"shift": RELEASED_SHIFTS[component]}
    return diffusers.MiniMaxH3Scheduler.from_config(config)
