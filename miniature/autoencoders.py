"""Train the miniature's two VAEs, which keep H3's compression: 16x, 24 channels, and 800 samples a latent."""

from __future__ import annotations

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
from safetensors.torch import load_file, save_file

from h3core.mini import world
from miniature.muon import Muon

PIXEL_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1, 1)
PIXEL_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1, 1)
LOG_STD = -6.0  # the posterior is all but a point: noise in the latents would only slow the transformer down


def new_video_vae() -> Any:
    # No residual blocks: 3D convolutions at full size would take most of the time, and the decoder needs it more.
    return AutoencoderKLMiniMaxH3(
        block_out_channels=(24, 24, 24),
        layers_per_block=0,
        spatial_downsample_factors=(4, 2, 2),
        temporal_downsample_factors=(2, 2, 1),
        norm_num_groups=1,
        spatial_padding_mode="constant",
        decoder_num_layers=2,
        decoder_num_attention_heads=4,
        decoder_attention_head_dim=64,
        decoder_num_register_tokens=1,
        decoder_ffn_mult=2,
    )


def new_audio_vae() -> Any:
    return AutoencoderKLMiniMaxH3Audio(
        encoder_dim=4,
        encoder_rates=(8, 10, 10),
        latent_dim=64,
        num_attention_heads=2,
        decoder_dim=64,
        decoder_rates=(10, 10, 8),
        decoder_kernel_sizes=(20, 20, 16),
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        latents_mean=[0.0] * 32,
        latents_std=[1.0] * 32,
    )


def fit(model: Any, loss_at: Callable[[int], torch.Tensor], steps: int, lr: float, progress: Path) -> None:
    """Minimise `loss_at(step)`, going on from the weights in `progress` if an earlier run was cut off."""
    start = 0
    if progress.exists():
        saved = load_file(progress)
        start = int(saved.pop("step"))
        model.load_state_dict(saved)
    optimizer = Muon([weight for weight in model.parameters() if weight.requires_grad], lr)
    for step in range(start, steps):
        optimizer.param_groups[0]["lr"] = lr * min((step - start + 1) / 50, 1.0, 2 * (1 - step / steps))
        torch.manual_seed(step)
        loss = loss_at(step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % 100 == 0:
            print(f"{progress.stem} {step + 1}/{steps}: loss {loss.item():.5f}", flush=True)
            save_file({**model.state_dict(), "step": torch.tensor(step + 1)}, progress.with_suffix(".part"))
            progress.with_suffix(".part").replace(progress)


def jitter(latents: torch.Tensor, most: float) -> torch.Tensor:
    """Add noise of up to `most` deviations, so that the decoder forgives a small transformer's errors."""
    other_dims = [dim for dim in range(latents.ndim) if dim != 1]
    level = most * torch.rand(len(latents), *[1] * (latents.ndim - 1))
    return latents + level * latents.std(other_dims, keepdim=True) * torch.randn_like(latents)


def save_with_statistics(vae: Any, latents: torch.Tensor, folder: Path) -> None:
    by_channel = latents.transpose(0, 1).flatten(1)
    vae.register_to_config(latents_mean=by_channel.mean(1).tolist(), latents_std=by_channel.std(1).tolist())
    vae.save_pretrained(folder)


def pixel_batch(seed: int, size: int) -> torch.Tensor:
    """(size, 3, 22, 64, 64). A quarter of the clips have an arbitrary colour, so that users can teach new ones."""
    rng = random.Random(seed)
    colours = [tuple(rng.randrange(40, 256) for _ in "rgb") if rng.random() < 0.25 else None for _ in range(size)]
    clips = np.stack([world.draw_frames(world.random_scene(rng, with_concept=True), 22, rgb) for rgb in colours])
    return (torch.from_numpy(clips).permute(0, 4, 1, 2, 3) / 255 - PIXEL_MEAN) / PIXEL_STD


@torch.no_grad()
def start_from_background(vae: Any) -> None:
    """Make the empty picture encode to zero and decode from anything, so that all learning goes to the shapes."""
    background = (torch.tensor(world.BACKGROUND).view(3, 1, 1, 1) / 255 - PIXEL_MEAN) / PIXEL_STD
    for layer in (*vae.encoder.modules(), vae.quant_conv, vae.post_quant_conv):
        if isinstance(layer, torch.nn.Conv3d) and layer.bias is not None:
            torch.nn.init.orthogonal_(layer.weight)
            layer.bias.zero_()
    vae.encoder.conv_in.bias.copy_(-(vae.encoder.conv_in.weight * background).sum((1, 2, 3, 4)))
    vae.decoder.proj_out.weight.zero_()
    vae.decoder.proj_out.bias.copy_(background.expand(3, 4, 16, 16).flatten())


def redundancy(latents: torch.Tensor) -> torch.Tensor:
    """The channels' mean squared correlation. Unchecked, they all come to carry brightness, and colour is lost."""
    correlation = torch.corrcoef(latents.transpose(0, 1).flatten(1))
    return (correlation - torch.eye(len(correlation))).square().mean()


def train_video_vae(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    vae = new_video_vae()
    for block in vae.decoder.transformer_blocks:  # the stock zeros would keep the blocks shut for long
        torch.nn.init.constant_(block.scale1, 0.3)
        torch.nn.init.constant_(block.scale2, 1.0)
    start_from_background(vae)

    def encode(pixels: torch.Tensor) -> torch.Tensor:
        # As `vae.encode`, which pads the last 5 frames to 17 and drops the result: the encoder is causal.
        chunks = [vae.quant_conv(vae.encoder(chunk)) for chunk in pixels.split(17, dim=2)]
        return torch.cat(chunks, dim=2)[:, :24]

    def loss_at(step: int) -> torch.Tensor:
        pixels = pixel_batch(step, 6)
        with torch.set_grad_enabled(step < steps // 5):  # the encoder settles early
            latents = encode(pixels)
        error = torch.nn.functional.mse_loss(vae.decode(jitter(latents, 0.4)).sample, pixels)
        return error + 0.5 * redundancy(latents) if latents.requires_grad else error

    fit(vae, loss_at, steps, 2.5e-3, folder.with_suffix(".progress"))
    with torch.no_grad():
        vae.quant_conv.weight[24:] = 0
        vae.quant_conv.bias[24:] = 2 * LOG_STD
        save_with_statistics(vae, torch.cat([encode(pixel_batch(-seed, 8)) for seed in range(1, 33)]), folder)


def sound_batch(seed: int, size: int, latents: int) -> torch.Tensor:
    """(size, 1, 800 * latents), cut on the latent grid."""
    rng = random.Random(seed)
    starts = [800 * rng.randrange(5) for _ in range(size)]
    sounds = [world.draw_sound(world.random_scene(rng, with_concept=True), 3 + latents)[:1] for _ in starts]
    return torch.from_numpy(
        np.stack([sound[:, at : at + 800 * latents] for sound, at in zip(sounds, starts, strict=True)])
    )


def train_audio_vae(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    vae = new_audio_vae()
    # Without the causal attention a latent does not depend on the clip's length, so short excerpts suffice.
    for layer in (vae.pre_block.attn.proj, vae.logs_proj):
        torch.nn.init.zeros_(layer.weight).requires_grad_(False)
        torch.nn.init.zeros_(layer.bias).requires_grad_(False)
    vae.logs_proj.bias.fill_(LOG_STD)
    for name, weight in vae.encoder.named_parameters():  # random biases would drown the signal
        if name.endswith("bias"):
            torch.nn.init.zeros_(weight)

    def loss_at(step: int) -> torch.Tensor:
        sound = sound_batch(step, 8, 8)
        decoded = vae.decode(jitter(vae.encode(sound).latent_dist.mode(), 0.5)).sample
        return 10 * torch.nn.functional.mse_loss(decoded, sound)

    fit(vae, loss_at, steps, 2e-3, folder.with_suffix(".progress"))
    with torch.no_grad():
        save_with_statistics(vae, vae.encode(sound_batch(-1, 128, 24)).latent_dist.mode(), folder)
