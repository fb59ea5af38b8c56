"""DiffSynth-Studio's step: its own transformer, LoRA setup, noising and loss, with checkpointing.

It has MiniMax's names for the layers, and keeps Q, K and V in one matrix, head by head.
"""

from __future__ import annotations

import importlib.util
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu.weights import RandomSource
from benchmarks.peers.contender import Contender, after_backward
from benchmarks.peers.inputs import AUDIO_SHIFT, LEVEL, VIDEO_SHIFT, Inputs
from benchmarks.peers.lora import Gradients, adapters_of, gradient_of, shared_adapter
from h3core.custom_modules.loading import empty_transformer
from h3core.weights import native

TARGETS = r"blocks\.\d+\.(attn\.(qkv|out)_proj|mlp\.fc[12])"
TIMESTEPS = 1000
UNUSED_PACKAGES = ("modelscope", "torchaudio")  # it imports them to download models and to read sound


def joined(name: str, parts: list[torch.Tensor], head_dim: int) -> torch.Tensor:
    """Join the rows of diffusers' tensors into DiffSynth-Studio's tensor `name`."""
    if len(parts) == 1:
        return native.join_rows(parts, name)
    return torch.stack([part.unflatten(0, (-1, head_dim)) for part in parts], dim=1).flatten(0, 2)


def make_transformer(source: RandomSource, config: Any) -> Any:
    """Build its transformer, given diffusers' config, with the shared weights."""
    from diffsynth.models.minimax_h3_dit import MiniMaxH3DiT

    model = MiniMaxH3DiT(
        num_layers=config.num_layers,
        token_refiner_num_layers=config.num_refiner_layers,
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        attention_head_dim=config.attention_head_dim,
        ffn_hidden_size=config.ffn_dim,
        text_dim=config.text_dim,
        time_embed_hidden_size=config.time_embed_hidden_dim,
        time_embed_dim=config.time_embed_dim,
        adaln_out_features=18 * config.hidden_size,
        final_adaln_out_features=2 * config.hidden_size,
    )
    weights = {
        name: joined(name, list(map(source.weight, native.diffusers_names(name))), config.attention_head_dim)
        for name in native.by_native_name(source.meta_tensors)
    }
    model.load_state_dict(model.state_dict() | weights)  # it stores the rotary frequencies too
    return model


@torch.no_grad()
def share_lora(model: Any, source: RandomSource, head_dim: int) -> None:
    for name, (down, up) in adapters_of(model).items():
        parts = [shared_adapter(own, len(down), source.meta_tensors[own].shape) for own in native.diffusers_names(name)]
        down.copy_(parts[0].down)
        up.copy_(joined(name, [part.up for part in parts], head_dim))


def lora_gradients(model: Any, head_dim: int) -> Gradients:
    gradients: Gradients = {}
    for name, (down, up) in adapters_of(model).items():
        parts = [
            native.take_rows(gradient_of(up), own, "interleaved", head_dim) for own in native.diffusers_names(name)
        ]
        gradients |= {f"{name} down": gradient_of(down), f"{name} up": native.join_rows(parts, name)}
    return gradients


def build(inputs: Inputs, folder: Path) -> Contender:
    for name in UNUSED_PACKAGES:
        if importlib.util.find_spec(name) is None:
            sys.modules[name] = mock.Mock(__spec__=ModuleSpec(name, None))
    from diffsynth.diffusion import DiffusionTrainingModule, FlowMatchSFTMiniMaxH3AudioVideoLoss
    from diffsynth.pipelines.minimax_h3_audio_video import MiniMaxH3Pipeline, MiniMaxH3Unit_PackedSequenceBuilder

    job, config = inputs.job, empty_transformer(inputs.job.model, inputs.job.dtype).config
    pipe = MiniMaxH3Pipeline(device=job.device, torch_dtype=job.dtype)
    pipe.dit = make_transformer(inputs.source, config).to(job.device, job.dtype)
    DiffusionTrainingModule().switch_pipe_to_training_mode(
        pipe, lora_base_model="dit", lora_target_modules=TARGETS, lora_rank=job.rank
    )
    share_lora(pipe.dit, inputs.source, config.attention_head_dim)

    # Its defaults shift the noise less than inference does, and weight the loss by the level.
    for scheduler, shift in ((pipe.scheduler, VIDEO_SHIFT), (pipe.scheduler_audio, AUDIO_SHIFT)):
        scheduler.set_timesteps(TIMESTEPS, training=True, shift=shift)
        scheduler.linear_timesteps_weights = torch.ones(TIMESTEPS)
    place = round((1 - LEVEL) * TIMESTEPS)  # it draws a place between two bounds, so they leave only this one
    bounds = {"min_timestep_boundary": (place + 0.5) / TIMESTEPS, "max_timestep_boundary": (place + 1.5) / TIMESTEPS}
    video, audio, text = (
        part.to(job.device, job.dtype) for part in (inputs.video[None], inputs.audio, inputs.text.embeds)
    )
    packed = MiniMaxH3Unit_PackedSequenceBuilder().process(pipe, text, video, audio, inputs.text.tags.to(job.device))
    arguments = {"input_latents": video, "audio_input_latents": audio, "prompt_embeds": text, **bounds, **packed}

    def step() -> torch.Tensor:
        return after_backward(FlowMatchSFTMiniMaxH3AudioVideoLoss(pipe, use_gradient_checkpointing=True, **arguments))

    return Contender(pipe.dit, step, partial(lora_gradients, head_dim=config.attention_head_dim))
