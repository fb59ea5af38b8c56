"""The README.md beside a run's result, and its opt-in upload to the hub."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml
from safetensors import safe_open

from h3core.engine.config import RunConfig
from h3core.errors import CheckpointError
from h3core.files import write_text
from h3core.weights.hub import advice, looks_like_hub_id
from h3core.weights.lora_file import COMFYUI_FILE, EXTRA_FILE, LORA_FILE
from h3core.weights.pretrained import MINI, RELEASED

logger = logging.getLogger(__name__)

MARK = "<!-- Written by h3core, and again after each run. Remove this line to keep your edits. -->"
LICENCE_PAGE = f"https://huggingface.co/{RELEASED}"
LICENCE = f"""## Licence

This is a derivative of MiniMax H3, so the [MiniMax H3 Community License]({LICENCE_PAGE}) applies to it, with its
limits on territory and use.
"""
GUIDES = """It was trained with guides. In ComfyUI, connect each guide through the node `MiniMaxH3AddGuide`, at the
frame where it starts. diffusers' pipeline cannot play guides, so outside ComfyUI use `h3core sample --guide`.
"""
MASKS = """It was trained with a part of each clip given. In ComfyUI 0.35 or later, encode that part into the latent,
and mark what to generate with the node `SetLatentNoiseMask`. diffusers' pipeline has no masks, so outside ComfyUI use
`h3core sample` with `--extend`, `--inpaint`, `--audio` or `--video`.
"""
UPLOADS = ("README.md", LORA_FILE, COMFYUI_FILE, EXTRA_FILE, "adapters/*", "attn_configs/*", "transformer*/*")


def write_model_card(config: RunConfig, folder: Path, about: Mapping[str, Any], has_guides: bool = False) -> None:
    path, base = folder / "README.md", about["base"]
    if path.exists() and MARK.encode() not in path.read_bytes():
        return
    header: dict[str, Any] = {"library_name": "diffusers", "tags": ["text-to-video", "h3core"]}
    if config.lora:
        header["tags"].append("lora")
    if looks_like_hub_id(base):
        header["base_model"] = base
    if base != MINI:
        header |= {"license": "other", "license_name": "minimax-h3-community-license", "license_link": LICENCE_PAGE}
    # One line of JSON in an indented block, so that a trigger word stays text whatever it contains.
    facts = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in about.items()]
    parts = [
        f"---\n{yaml.safe_dump(header)}---\n{MARK}\n",
        f"# A {'LoRA for' if config.lora else 'fine-tune of'} MiniMax H3\n",
        f"Trained with h3core:\n\n{indented(facts)}",
        f"## Loading\n\n{indented(loading_code(config, base))}",
    ]
    if config.lora:
        parts.append(f"In ComfyUI, put `{COMFYUI_FILE}` in `models/loras` and load it at strength 1.\n")
    if has_guides:
        parts.append(GUIDES)
    if any(trainer.gives_rows for trainer in config.trainers):
        parts.append(MASKS)
    if (folder / EXTRA_FILE).exists():
        parts.append(
            f"The run also trained the weights in `{EXTRA_FILE}`, which belong to its own trainers or processors. "
            "diffusers and ComfyUI do not load them, so only `h3core sample` uses the complete result. They are:\n"
        )
        parts.append(indented(extra_names(folder / EXTRA_FILE)))
    if base != MINI:
        parts.append(LICENCE)
    write_text(path, "\n".join(parts))


def extra_names(path: Path) -> list[str]:
    """List a file's tensors. Those that differ only in a number, such as their block's, stand once."""
    with safe_open(path, "pt") as file:
        return [
            json.dumps(name) for name in dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in sorted(file.keys()))
        ]


def indented(lines: list[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)


def loading_code(config: RunConfig, base: str) -> list[str]:
    """The lines of Python that load the result in stock diffusers."""
    code, source = ["import torch"], json.dumps(base)
    if base == MINI:
        code.append("from h3core.mini import MINI_FOLDER")
        source = "str(MINI_FOLDER)"
    code += ["from diffusers import MiniMaxH3Transformer3DModel, ModularPipeline", ""]
    code.append(f'pipeline = ModularPipeline.from_pretrained({source}, workflow="{config.trainers[0].task}")')
    if config.lora is None:
        trained = f'"THIS_FOLDER/{config.partition}"'
        code.append(f"model = MiniMaxH3Transformer3DModel.from_pretrained({trained}, dtype=torch.bfloat16)")
        code.append(f"pipeline.update_components({config.partition}=model)")
    code.append("pipeline.load_components(dtype=torch.bfloat16)")
    names = list(config.exported_adapters())
    for name in names:
        place = f"THIS_FOLDER/adapters/{name}" if name in config.adapters else "THIS_FOLDER"
        options = f'weight_name="{LORA_FILE}", adapter_name="{name}", use_safetensors=True'
        code.append(f'pipeline.load_lora_weights("{place}", {options})')
    if len(names) > 1:
        code.append(f"pipeline.set_adapters({json.dumps(names, ensure_ascii=False)})  # or only some")
    return code


def push(config: RunConfig) -> None:
    """Upload the result. A new repository is private. Checkpoints, logs and the config (local paths) stay here."""
    try:
        repo = huggingface_hub.create_repo(
            config.hub_model_id or Path(config.output_dir).name, private=True, exist_ok=True
        )
        huggingface_hub.upload_folder(repo_id=repo.repo_id, folder_path=config.output_dir, allow_patterns=list(UPLOADS))
    except Exception as error:  # the hub's client raises many kinds
        raise CheckpointError(
            f"The result is in {config.output_dir}, but its upload failed: {advice(error)} Then run again."
        ) from None
    logger.info("Uploaded to %s.", repo)
