"""SimpleTuner's step: its own transformer, batch preparation and loss, with a peft LoRA and checkpointing."""

from __future__ import annotations

import sys
from contextlib import chdir
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator

from benchmarks.gpu.weights import stock_model
from benchmarks.peers.contender import Contender, after_backward
from benchmarks.peers.inputs import VIDEO_SHIFT, VIDEO_SIGMA, Inputs
from benchmarks.peers.lora import add_peft_lora, share_lora

FAMILY = "minimaxh3"


def default_settings() -> dict[str, Any]:
    """Read SimpleTuner's defaults without importing its web server and its other models, which need many packages."""
    from simpletuner import simpletuner_sdk as sdk
    from simpletuner.helpers.models.registry import ModelRegistry

    for parts in (["server"], ["server", "services"]):  # empty packages, so that their `__init__` does not run
        package = ModuleType(".".join([sdk.__name__, *parts]))
        package.__path__ = [str(Path(sdk.__path__[0], *parts))]
        sys.modules[package.__name__] = package
    only_h3 = {FAMILY: ModelRegistry.model_families()[FAMILY]}
    with mock.patch.object(ModelRegistry, "model_families", return_value=only_h3):
        from simpletuner.helpers.configuration.cmd_args import get_default_config

        return dict(get_default_config())


def build(inputs: Inputs, folder: Path) -> Contender:
    job = inputs.job
    with chdir(folder):  # importing it starts a log file in the current folder
        defaults = default_settings()
        from simpletuner.helpers.models.minimaxh3.model import MiniMaxH3, MiniMaxH3Transformer3DModel
        from simpletuner.helpers.training.state_tracker import StateTracker

    settings = {
        "model_family": FAMILY,
        "model_type": "lora",
        "pretrained_model_name_or_path": str(folder),
        "vae_path": None,
        "weight_dtype": job.dtype,
        "flow_matching": True,
        "flow_schedule_shift": VIDEO_SHIFT,
        "minimax_h3_target_mode": "av",  # the sound gets a loss too
    }
    config, accelerator = SimpleNamespace(**defaults | settings), Accelerator(cpu=job.device.type == "cpu")
    StateTracker.set_args(config)
    StateTracker.set_accelerator(accelerator)
    family = MiniMaxH3(config, accelerator)
    model = family.model = MiniMaxH3Transformer3DModel(**job.model)
    model.load_state_dict(stock_model(inputs.source, job.dtype).state_dict(), assign=True)
    model.to(job.device).requires_grad_(False).train()
    add_peft_lora(model, job.rank)
    share_lora(model)
    model.enable_gradient_checkpointing()
    sigmas = torch.tensor([VIDEO_SIGMA], device=job.device)
    family.sample_flow_sigmas = lambda **_: (sigmas.clone(), family.flow_matching_timesteps_from_sigmas(sigmas))

    def step() -> torch.Tensor:
        tensors = {
            "latent_batch": inputs.video,
            "audio_latent_batch": inputs.audio,
            "prompt_embeds": inputs.text.embeds,
        }
        batch = family.prepare_batch({name: tensor[None] for name, tensor in tensors.items()}, {"global_step": 0})
        return after_backward(family.loss(batch, family.model_predict(batch)))

    return Contender(model, step)
