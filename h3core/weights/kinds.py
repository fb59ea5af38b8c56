"""Tell what a file or folder of weights is, and say what to do with one that is given in the wrong place."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from h3core.errors import ConfigError
from h3core.files import read_json

RELEASED = "MiniMaxAI/MiniMax-H3"
BASE_KEY = "pretrained_model_name_or_path"
ORIGINAL_FOLDERS = {"transformer": "FL2VA", "transformer_ref": "Ref2VA"}  # MiniMax's own layout, by partition


class WrongModel(ConfigError):
    """The base is known to be one that cannot be trained, so no other model's dimensions may stand in for it."""


class Kind(NamedTuple):
    description: str
    fix: str


TRANSFORMER = Kind("H3's transformer", "Give it as transformer_path.")
TEXT_ENCODER = Kind("a Qwen3-VL text encoder", "Give it as text_encoder_path.")
VAE = Kind("H3's video VAE", "Give it as vae_path.")
AUDIO_VAE = Kind("H3's audio VAE", "Give it as audio_vae_path.")
LORA = Kind("a LoRA", "Give it as lora.path, or under frozen_adapters.")
DIFFUSERS_VAE = Kind("a VAE in diffusers' layout", f"Give the checkpoint that contains it as {BASE_KEY}.")
IMAGE_MODEL = Kind(
    "part of MiniMax-H3-Image, another architecture, which makes stills without sound",
    f"h3core trains the video model, which learns from stills too: use {RELEASED} or Comfy-Org/MiniMax-H3's files.",
)
UNKNOWN = Kind("a file that h3core does not know as part of MiniMax H3", "Get the file from Comfy-Org/MiniMax-H3.")
COMPONENTS = {"text_encoder": TEXT_ENCODER, "vae": VAE, "audio_vae": AUDIO_VAE}


def identify(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> Kind:
    """Tell from a file's header what it is."""

    def has(pattern: str) -> bool:
        return any(re.search(pattern, name) for name in tensors)

    if has(r"lora_(A|B|up|down)\b|\.diff(_b)?$"):
        return LORA
    if has(r"video_patch_proj\.weight$") or ("proj_in.weight" in tensors and has(r"^token_refiner\.")):
        is_whole = has(r"final_layer\.|^norm_out\.")  # a single shard may lack the audio layers too
        return IMAGE_MODEL if is_whole and not has("audio") else TRANSFORMER
    if has(r"embed_tokens\.weight$") and has(r"visual\.deepstack_merger_list\."):
        return TEXT_ENCODER
    if "decoder.x_embedder.weight" in tensors:
        first = tensors.get("encoder.conv_in.weight")
        is_flat = first is not None and first.ndim != 5
        return IMAGE_MODEL if is_flat or any("h3_image" in key for key in metadata) else VAE
    if "dec_in_proj.weight" in tensors and "pre_block.proj.weight" in tensors:
        return DIFFUSERS_VAE if has(r"\.weight_g$") else AUDIO_VAE
    if "decoder.register_tokens" in tensors:
        return DIFFUSERS_VAE
    return UNKNOWN


def misplaced(name: str | Path, kind: Kind, wanted: Kind) -> str:
    return f"{name} is not {wanted.description}: it is {kind.description}. {kind.fix}"


def partition_named(name: str) -> str | None:
    """The partition that a path's words suggest. The two have the same tensors, so no header tells them apart."""
    for part in reversed(re.split(r"[/\\]", name.lower())):
        for_references = bool(re.search("ref2v|transformer_ref", part))
        for_keyframes = "fl2v" in part
        if for_references != for_keyframes:
            return "transformer_ref" if for_references else "transformer"
        if for_references:  # a merge of both
            return None
    return None


def check_base(name: str, folder: Path | None, partition: str) -> None:
    """Refuse MiniMax-H3-Image and MiniMax's own layout as the base. `folder` is None for a name on the hub."""
    if folder is None:
        if Path(name).name.lower() == "minimax-h3-image":
            raise image_model(name)
        if Path(name).name in ORIGINAL_FOLDERS.values() and name.startswith(f"{RELEASED}/"):
            raise original_layout(name, f"{name.rstrip('/')}/transformer")
        return
    for index in ("modular_model_index.json", "model_index.json"):
        config = read_json(folder / index)
        if isinstance(config, dict):
            check_class(name, config)
    if (folder / "video_vae").is_dir() and not (folder / "vae").is_dir():
        raise original_layout(name, str(folder / "transformer"))
    has_originals = any((folder / original).is_dir() for original in ORIGINAL_FOLDERS.values())
    if has_originals and not (folder / partition).is_dir() and not (folder / "vae").is_dir():
        raise original_layout(name, str(folder / ORIGINAL_FOLDERS[partition] / "transformer"))


def check_class(name: str, config: Mapping[str, Any]) -> None:
    """Refuse a base by the class that one of its configs names."""
    class_name = str(config.get("_class_name"))
    if "MiniMaxH3Image" in class_name:
        raise image_model(name)
    if class_name == "MiniMaxH3DiTModel":
        raise original_layout(name, f"{name}/transformer")


def check_not_above_transformer(name: str, inside: Collection[str], partition: str) -> None:
    """Refuse a whole checkpoint as the transformer. `inside` has the paths of the weight files under that folder."""
    folders = {path.rpartition("/")[0] for path in inside}
    if "" in folders:
        return
    if Path(name).name.lower() == "minimax-h3-image" or "transformer_diffusers" in folders:
        raise ConfigError("", misplaced(name, IMAGE_MODEL, TRANSFORMER))
    originals = [f"{ORIGINAL_FOLDERS[part]}/transformer" for part in (partition, *ORIGINAL_FOLDERS)]
    for folder in (partition, originals[0], "transformer", *originals):
        if folder in folders:
            is_original = folder in originals or any(other.startswith("video_vae") for other in folders)
            what = "a download in MiniMax's own layout" if is_original else "a whole checkpoint"
            raise ConfigError("", f"{name} is {what}. Give the transformer in it: {name.rstrip('/')}/{folder}")


def image_model(name: str) -> WrongModel:
    return WrongModel(BASE_KEY, f"{name} is {IMAGE_MODEL.description.removeprefix('part of ')}. {IMAGE_MODEL.fix}")


def original_layout(name: str, transformer: str) -> WrongModel:
    return WrongModel(
        BASE_KEY,
        f"{name} is a download in MiniMax's own layout (FL2VA/, Ref2VA/), of which only the transformer can be read. "
        f"Set {BASE_KEY} to {RELEASED}, which gives the encoders, and transformer_path to {transformer}",
    )
