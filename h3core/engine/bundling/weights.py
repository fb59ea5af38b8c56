"""Decide where the other machine gets a bundle's weights from. They are too large to travel with it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from h3core.engine.base_model import list_downloads, open_transformer
from h3core.engine.output.home import ENCODER_KEYS
from h3core.engine.output.provenance import fingerprint
from h3core.engine.stages.blueprint import Blueprint
from h3core.weights.commits import HubPath, at_commit
from h3core.weights.hub import hub_location
from h3core.weights.kinds import BASE_KEY, RELEASED
from h3core.weights.pretrained import MINI
from h3core.weights.published import COMFYUI_REPO, published_as


def portable_weights(blueprint: Blueprint) -> tuple[dict[str, Any], list[str]]:
    """Return the keys that name weights differently in the bundle, and what the user should know about them."""
    config, model, digest_of = blueprint.config, blueprint.model, blueprint.shared.cache.content_digest
    changes: dict[str, Any] = {}
    notes = []
    if model.local and model.name != MINI:
        part = model.local / ("vae" if config.transformer_path else config.partition)
        if published_as(sorted(part.glob("*.safetensors")), RELEASED, digest_of):
            changes[BASE_KEY] = RELEASED
        else:
            notes.append(bring_along(BASE_KEY, model.name, " Of its text encoder, only config.json is needed."))
    for key in ("transformer_path", *ENCODER_KEYS):
        name, component = getattr(config, key), key.removesuffix("_path")
        if name is None or hub_location(name):
            continue
        if os.path.isfile(name) and (paths := published_as([Path(name)], COMFYUI_REPO, digest_of)):
            changes[key] = f"{COMFYUI_REPO}/{paths[0]}"
            at_commit(HubPath(COMFYUI_REPO, None, paths[0]))  # so that the run records this commit
        elif key == "text_encoder_path" or (key in ENCODER_KEYS and base_has(blueprint, component)):
            changes[key] = None  # the data is encoded, and the base's VAEs can decode the samples
        else:
            notes.append(bring_along(key, name))
    published = [f"  {key}: {name}" for key, name in changes.items() if name]
    return changes, ["The other machine downloads these instead of your copies:", *published] * bool(published) + notes


def base_has(blueprint: Blueprint, component: str) -> bool:
    folder = blueprint.model.local
    return folder is None or any((folder / component).glob("*.safetensors"))


def bring_along(key: str, path: str, more: str = "") -> str:
    return f"{path} was not found on the hub. Copy it to the other machine too, and add {key}=ITS_PATH there.{more}"


def base_fingerprint(blueprint: Blueprint) -> str | None:
    """Hash the transformer if it is on this machine. One that is only on the hub is fixed by its commit."""
    config, model = blueprint.config, blueprint.model
    name = config.transformer_path
    if name and not hub_location(name):
        is_here = os.path.exists(name)
    elif model.local and not name:
        is_here = model.has_local_weights(config.partition)
    else:
        is_here = not list_downloads(config, model, encoders=False, vaes=False)
    return fingerprint(open_transformer(config, model)) if is_here else None
