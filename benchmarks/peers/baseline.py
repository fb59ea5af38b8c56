"""The baseline's step: stock diffusers with a peft LoRA, gradient checkpointing and the plain loss."""

from __future__ import annotations

from pathlib import Path

import torch

from benchmarks.gpu.weights import stock_model
from benchmarks.peers.contender import Contender, after_backward
from benchmarks.peers.inputs import AUDIO_SIGMA, GEOMETRY, VIDEO_SIGMA, Inputs, as_rows
from benchmarks.peers.lora import add_peft_lora, share_lora
from h3core.packing import pack


def build(inputs: Inputs, folder: Path) -> Contender:
    job = inputs.job
    model = stock_model(inputs.source, job.dtype)
    add_peft_lora(model, job.rank)
    share_lora(model)
    model.enable_gradient_checkpointing()

    def step() -> torch.Tensor:
        noised, targets = [], []
        for clean, sigma in zip(as_rows(inputs.video, inputs.audio), (VIDEO_SIGMA, AUDIO_SIGMA), strict=True):
            noise = torch.randn_like(clean)
            noised.append((1 - sigma) * clean + sigma * noise)
            targets.append((clean - noise).to(job.device))
        arguments = pack(
            inputs.text,
            *noised,
            latent_shape=tuple(inputs.video.shape[1:]),
            patch_size=GEOMETRY.patch_size,
            video_time=1 - VIDEO_SIGMA,
            audio_time=1 - AUDIO_SIGMA,
            device=job.device,
        )
        del arguments["layout"]  # only our model takes one
        pairs = zip(model(**arguments, return_dict=False), targets, strict=True)
        errors = [(prediction[0].float() - target).square().mean() for prediction, target in pairs]
        return after_backward(torch.stack(errors).sum())

    return Contender(model, step)
