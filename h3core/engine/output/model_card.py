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
from h3core.engine.output.about import describe
from h3core.engine.output.card_samples import CARD_SAMPLES, copy_samples, has_any, prompts_of, shareable_samples
from h3core.engine.output.marker import RUN_MARKER, read_record
from h3core.engine.output.saved_steps import verdict_on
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
RESULT_FILES = (LORA_FILE, COMFYUI_FILE, EXTRA_FILE, "adapters/*", "attn_configs/*", "transformer*/*")
UPLOADS = ("README.md", f"{CARD_SAMPLES}/*.mp4", *RESULT_FILES)


def write_model_card(
    config: RunConfig, run_folder: Path, folder: Path, step: int, played_as: RunConfig | None = None
) -> None:
    """Write the card of `step`, whose files are in `folder`. The run's own card shows the samples of its best step.

    `played_as` is the config for the other partition, if the files are for that.
    """
    path, about = folder / "README.md", describe(config, step)
    if path.exists() and MARK.encode() not in path.read_bytes():
        return
    base, words = about["base"], about["trigger_words"]
    best, problem = verdict_on(config, run_folder)
    shown = best.step if best and folder == run_folder else step
    samples = copy_samples(shareable_samples(config, run_folder, shown), folder)
    has_guides = read_record(run_folder / RUN_MARKER).get("guides") or any(map(names_guides, config.trainers))
    header = header_of(config, base, task_tag(played_as or config, has_guides), words, samples)
    # Users' texts stand in indented blocks, so that they stay text whatever they contain.
    parts = [f"---\n{yaml.safe_dump(header, allow_unicode=True)}---\n{MARK}\n"]
    parts.append(f"# A {'LoRA for' if config.lora else 'fine-tune of'} MiniMax H3\n")
    if problem:
        parts.append("**h3core's health report found no step of this run usable.**\n")
    if words:
        parts.append(f"Put the trigger word{'s' * (len(words) > 1)} in your prompt:\n\n{indented(words)}")
    parts.append(f"An example prompt:\n\n{indented([example_prompt(config, words)])}")
    if samples:
        parts += samples_section(samples, shown, step, is_best=best is not None and best.step == shown)
    facts = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in about.items()]
    parts.append(f"## Training\n\nTrained with h3core:\n\n{indented(facts)}")
    parts.append(f"## Loading\n\n{indented(loading_code(played_as or config, base))}")
    if config.lora:
        parts.append(f"In ComfyUI, put `{COMFYUI_FILE}` in `models/loras` and load it at strength 1.\n")
    if played_as:
        parts.append(
            f"It was trained and sampled on `{config.partition}`. These files are for `{played_as.partition}`.\n"
        )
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
    write_text(path, "\n".join(parts).encode(errors="replace").decode())


def header_of(config: RunConfig, base: str, task: str, words: list[str], samples: Mapping[str, str]) -> dict[str, Any]:
    """Build the part of the card that the hub reads."""
    header: dict[str, Any] = {"library_name": "diffusers", "pipeline_tag": task, "tags": [task, "h3core"]}
    if config.lora:
        header["tags"].append("lora")
    if looks_like_hub_id(base):
        header |= {"base_model": base, "base_model_relation": "adapter" if config.lora else "finetune"}
    if base != MINI:
        header |= {"license": "other", "license_name": "minimax-h3-community-license", "license_link": LICENCE_PAGE}
    if words:
        header["instance_prompt"] = ", ".join(words)
    if samples:
        header["widget"] = [{"text": prompt, "output": {"url": file}} for file, prompt in samples.items()]
    return header


def names_guides(trainer: Any) -> bool:
    return bool(trainer.guide_dir or trainer.guide_column or trainer.guide_from)


def task_tag(config: RunConfig, has_guides: bool) -> str:
    """Name the task as the hub does, by what the model is given besides text."""
    if has_guides or any(trainer.gives_rows for trainer in config.trainers):
        return "video-to-video"
    return "text-to-video" if all(trainer.task == "t2va" for trainer in config.trainers) else "image-to-video"


def example_prompt(config: RunConfig, words: list[str]) -> str:
    """Choose a validation prompt, with a trigger word if one has it. Captions are never shared."""
    if own := next((prompt for prompt in prompts_of(config) if prompt.strip() and has_any(prompt, words)), None):
        return own
    subject = " and ".join(words) or "a person"
    fields = f"[Shot 1] A medium shot of {subject}.", "overall_soundscape: A quiet room.", "non_diegetic_music: N/A"
    return "integrated_multimodal_description: " + "\n\n".join(fields)


def samples_section(samples: Mapping[str, str], shown: int, step: int, is_best: bool) -> list[str]:
    about = f"These are from step {shown}{', the best of the run' * is_best}."
    if shown != step:
        about += f" The files here are from step {step}. `h3core export --step best` writes those of step {shown}."
    listed = (f"[{file}]({file})\n\n{indented([prompt])}" for file, prompt in samples.items())
    return [f"## Samples\n\n{about}\n\n<Gallery />\n", *listed]


def extra_names(path: Path) -> list[str]:
    """List a file's tensors. Those that differ only in a number, such as their block's, stand once."""
    with safe_open(path, "pt") as file:
        return [
            json.dumps(name) for name in dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in sorted(file.keys()))
        ]


def indented(lines: list[str]) -> str:
    return "".join(f"    {part}\n" for line in lines for part in line.splitlines() or [""])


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
