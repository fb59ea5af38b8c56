"""Open a file that stands in for the base's text encoder or one of its VAEs, and check that it can."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from h3core.errors import CheckpointError, ConfigError
from h3core.weights import kinds
from h3core.weights.comfyui.quantized import QuantizedWeights
from h3core.weights.comfyui.text_encoder import EncoderWeights, is_needed
from h3core.weights.comfyui.vaes import VaeFile
from h3core.weights.pretrained import Pretrained, Released
from h3core.weights.remote import RemoteShards, peek
from h3core.weights.shards import Shards, open_weights
from h3core.weights.side_models import NO_DOWNLOADED_KERNELS


def check_single_file(model: Pretrained, component: str, name: str) -> None:
    """Raise unless the file `name` is this component and fits the base. A file on the hub is not downloaded."""
    if os.path.isdir(name) or not (name.endswith(".safetensors") or os.path.isfile(name)):
        raise ConfigError("", f"{name} is not a .safetensors file. Give a ComfyUI file, local or as owner/repo/path.")
    path, shards = peek(name)
    weights = weights_of(component, path, shards)
    if not isinstance(shards, RemoteShards):  # there, each layer's description could take a request
        weights.check_formats()
    if isinstance(model, Released):  # its configs are out of reach
        return
    if component == "text_encoder":
        EncoderWeights(weights, encoder_config(model).text_config)
    else:
        VaeFile(component, weights, base_config(model, component))


def weights_of(component: str, path: Path, shards: Shards) -> QuantizedWeights:
    kind, wanted = kinds.identify(shards.meta_tensors, shards.metadata), kinds.COMPONENTS[component]
    if kind != wanted:
        raise ConfigError("", kinds.misplaced(path, kind, wanted))
    return QuantizedWeights(path, shards)


def open_vae_file(model: Pretrained, component: str) -> VaeFile:
    path = model.single_file(component)
    return VaeFile(component, weights_of(component, path, open_weights(path)), base_config(model, component))


def open_encoder_weights(model: Pretrained, vision: bool) -> EncoderWeights:
    """Open the text encoder's single file if one is set, or else those of the base's shards that are needed."""
    if "text_encoder" in model.single_files:
        path = model.single_file("text_encoder")
        weights = weights_of("text_encoder", path, open_weights(path))
    else:
        files = model.shards_with("text_encoder", lambda name: is_needed(name, vision))
        weights = QuantizedWeights(files[0].parent, Shards(files[0].parent, files=files))
    return EncoderWeights(weights, encoder_config(model).text_config)


def encoder_config(model: Pretrained) -> Any:
    from transformers import Qwen3VLConfig

    return Qwen3VLConfig.from_dict(base_config(model, "text_encoder"), **NO_DOWNLOADED_KERNELS)


def base_config(model: Pretrained, component: str) -> dict[str, Any]:
    config = model.config(component)
    if config is None:
        raise CheckpointError(f"{model.name} has no {component}/config.json, and this run needs it. Download it.")
    return config
