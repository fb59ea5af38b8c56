"""Write a LoRA again at a lower rank, under its own keys. Only one layer is in memory at a time."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from h3core.errors import CheckpointError, ConfigError
from h3core.files import atomic, write_json
from h3core.weights.comfyui.vaes import Track
from h3core.weights.convert import check_names
from h3core.weights.differences import FLAT_PREFIX, diffusers_layers
from h3core.weights.lora_file import PREFIX, peft_metadata, peft_settings
from h3core.weights.lora_tools.destination import check_absent, check_new_file
from h3core.weights.lora_tools.low_rank import Errors, Target, Truncation, truncate
from h3core.weights.shards import write_tensors
from h3core.weights.stored_lora import PEFT_CONFIG, PEFT_FILE, StoredLora, Strength

OUTDATED = ("alpha", "sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")  # in the metadata
RANK_KEYS = ("ss_network_dim", "ss_network_alpha")


def resize(
    source: Path,
    destination: Path,
    target: Target,
    dtype: torch.dtype | None = None,
    alpha: float | None = None,
    track: Track = iter,
) -> Errors:
    """Write the best approximation of each layer as the file stores it. A fused QKV counts as one layer.

    Every scale is folded into the weights, so that programs agree on it although the ranks differ.
    """
    if not target:
        raise ConfigError("", "Give --rank, or the share to keep as --energy.")
    stored = StoredLora(source, Strength(alpha=alpha))
    is_folder = stored.file.name == PEFT_FILE and destination.suffix != ".safetensors"
    (check_absent if is_folder else check_new_file)(destination)
    if destination.name == PEFT_FILE:
        raise ConfigError(
            "", f"{PEFT_FILE} is read with the config beside it. Give another name, or for peft a folder."
        )
    if not stored.layers:
        raise CheckpointError(f"{stored.file} has only .diff and .diff_b keys, which have no rank to lower.")
    check_names([name for layer in stored.layers for name in diffusers_layers(layer)], stored.file)
    stored.warn_if_no_alpha()

    errors, truncations = Errors(), {}
    for name in track(list(stored.layers)):
        truncations[name] = own = truncate(stored.pair(name), target)
        errors.add(name, own.lost, own.whole, len(own.of_down))
    shapes = {name: (rank, float(rank)) for layer, rank in errors.ranks.items() for name in diffusers_layers(layer)}
    settings = stored.config | peft_settings(shapes) | ({"use_rslora": False} if "use_rslora" in stored.config else {})
    metadata = metadata_for(stored, errors)
    if is_folder:
        with atomic(destination) as folder:
            write_truncated(folder / PEFT_FILE, stored, truncations, metadata, dtype)
            write_json(folder / PEFT_CONFIG, without_anchors(settings))
    else:
        is_for_references = any(key.startswith("transformer_ref.") for key in stored.tensors)
        metadata |= peft_metadata(settings, "transformer_ref." if is_for_references else PREFIX)
        write_truncated(destination, stored, truncations, metadata, dtype)
    return errors


def without_anchors(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Let peft's patterns match at any depth, since its own loader may see the layers under a wrapper."""
    patterns = {key: settings[key] for key in ("rank_pattern", "alpha_pattern")}
    return {
        **settings,
        **{key: {name.lstrip("^"): value for name, value in own.items()} for key, own in patterns.items()},
    }


def metadata_for(stored: StoredLora, errors: Errors) -> dict[str, str]:
    """Keep the file's metadata, except what is no longer true."""
    metadata = {key: value for key, value in stored.metadata.items() if key not in OUTDATED}
    metadata |= {key: str(max(errors.ranks.values())) for key in RANK_KEYS if key in metadata}
    if "h3core" in metadata:
        about = stored.about | {"resized": {"rank": max(errors.ranks.values()), "error": round(errors.overall, 6)}}
        if isinstance(training := about.get("training"), dict):  # so that no conversion brings the old rank back
            about["training"] = {key: value for key, value in training.items() if key not in ("rank", "alpha")}
        metadata["h3core"] = json.dumps(about)
    return metadata


def write_truncated(
    path: Path,
    stored: StoredLora,
    truncations: Mapping[str, Truncation],
    metadata: Mapping[str, str],
    dtype: torch.dtype | None,
) -> None:
    old, forms, alphas = stored.tensors.meta_tensors, {}, {}
    for key in stored.differences.values():
        forms[key] = old[key].to(dtype or old[key].dtype)
    for name, keys in stored.layers.items():
        rank, down, up = len(truncations[name].of_down), old[keys["down"]], old[keys["up"]]
        own_dtype = dtype or (down.dtype if down.element_size() > 1 else torch.bfloat16)
        forms[keys["down"]] = down.new_empty(rank, down.shape[1], dtype=own_dtype)
        forms[keys["up"]] = up.new_empty(len(up), rank, dtype=own_dtype)
        if "alpha" in keys or name.startswith(FLAT_PREFIX):
            alphas[keys.get("alpha", f"{name}.alpha")] = torch.tensor(float(rank))
    places = {key: (truncations[name], side) for name, keys in stored.layers.items() for side, key in keys.items()}

    def load(key: str) -> torch.Tensor:
        if key in alphas or key not in places:
            return alphas[key] if key in alphas else stored.matrix(key)
        (truncation, side), matrix = places[key], stored.tensors[key].double()
        return truncation.of_down @ matrix if side == "down" else matrix @ truncation.of_up

    write_tensors(path, forms | alphas, metadata, load)
