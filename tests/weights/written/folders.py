"""Fill the two folders of examples, each with its `inputs` and `expected` files. Each is written once in a process."""

import functools
from contextlib import contextmanager

import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import save_file

from tests.weights.written.loras import write_loras
from tests.weights.written.random_models import random_model
from tests.weights.written.text_encoder import write_nvfp4_layer, write_text_encoders
from tests.weights.written.transformer import CONFIG, forward_inputs, write_transformers
from tests.weights.written.vaes import write_audio_vae, write_video_vaes


@contextmanager
def own_draws():
    """The files do not depend on the test that first asks for them, nor its draws on whether it is the first."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield


def save_inputs_and_outputs(folder, inputs, expected):
    for stem, tensors in (("inputs", inputs), ("expected", expected)):
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / f"{stem}.safetensors")


@functools.cache
@own_draws()
def write_models_and_loras(folder):
    folder.mkdir(exist_ok=True)
    model, inputs = random_model(MiniMaxH3Transformer3DModel, **CONFIG), forward_inputs()
    expected = write_transformers(folder, model, inputs) | write_loras(folder, model, inputs)
    save_inputs_and_outputs(folder, inputs, expected)


@functools.cache
@own_draws()
def write_components(folder, checkpoint):
    folder.mkdir(exist_ok=True)
    inputs, expected = {}, write_nvfp4_layer(folder)
    for write in (write_text_encoders, write_video_vaes, write_audio_vae):
        own_inputs, outputs = write(folder, checkpoint)
        inputs |= own_inputs
        expected |= outputs
    save_inputs_and_outputs(folder, inputs, expected)
