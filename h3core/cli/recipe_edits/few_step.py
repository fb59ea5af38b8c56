"""Have a recipe validate under a few-step LoRA that ComfyUI already has."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from h3core.config.recipe import Recipe, Section, Trainer, quote
from h3core.custom_modules.loading import empty_transformer
from h3core.custom_modules.lora.adapters import FrozenAdapterConfig
from h3core.engine.stages.frozen_adapters import FrozenAdapter
from h3core.errors import CheckpointError, ConfigError
from h3core.weights import kinds
from h3core.weights.comfyui.few_step import FewStepLora, FoundLora, find_known, find_unknown
from h3core.weights.damage import describe_unfinished, describe_zeros
from h3core.weights.pretrained import Pretrained, Released
from h3core.weights.shards import open_weights
from h3core.weights.source import open_source
from h3core.weights.stored_lora import StoredLora
from h3core.weights.time_embedder import open_time_embedder


def use_few_step_lora(recipe: Recipe, files: Sequence[Path], base: Pretrained) -> list[str]:
    """Use the best known few-step LoRA among `files` that fits, and return what the user should know."""
    unused, chosen = [], None
    for found in find_known(files):
        if reason := why_not_for_recipe(found, recipe, base.partition):
            unused.append(f"  Not used: {found.path} {reason}")
        elif chosen:
            unused.append(f"  Also found: {found.path} ({found.lora.name}).")
        else:
            try:
                chosen = found.lora, checked_entry(found, recipe.run.get("transformer_path"), base)
            except (CheckpointError, ConfigError) as error:
                unused.append(f"  Not used: {error}")
    for path in find_unknown(files):
        unused.append(f"  Not used: {path} may be a few-step LoRA, but h3core does not know its settings.")
    if chosen is None:
        return ["  frozen_adapters: no usable few-step LoRA found, so validation samples without one.", *unused]
    lora, entry = chosen
    write_entry(recipe.run, entry)
    for trainer in filter(validates, recipe.trainers):
        write_schedule(trainer.validation, lora)
    steps = "re-noising" if lora.step_kind == "renoise" else "Euler"
    return [
        f"  frozen_adapters: {entry.path} ({lora.name}{f', alpha {entry.alpha:g}' if entry.alpha else ''})",
        f"    Validation samples under this few-step LoRA, in {lora.passes} {steps} steps at the shifts "
        f"{lora.shifts[0]:g} and {lora.shifts[1]:g}. Training and the health report do not use it.",
        *unused,
    ]


def validates(trainer: Trainer) -> bool:
    samples_data = trainer.validation.get("held_out") or trainer.get("trainer_name") == "overfit"
    return bool(trainer.validation.get("prompts") or samples_data)


def why_not_for_recipe(found: FoundLora, recipe: Recipe, partition: str) -> str | None:
    if found.partition != partition:
        names = kinds.ORIGINAL_FOLDERS
        return f"was made for {names[found.partition]}, but this recipe trains {names[partition]}."
    if recipe.run.get("lora", {}) is None:
        return "was made for the base's weights, and this recipe trains those."
    prompts = [prompt for trainer in recipe.trainers for prompt in trainer.validation.get("prompts", [])]
    if found.lora.step_kind == "renoise" and any(isinstance(prompt, dict) and "edit" in prompt for prompt in prompts):
        return "needs re-noising steps, which this recipe's edits cannot retrace."
    return None


def checked_entry(found: FoundLora, transformer_path: str | None, base: Pretrained) -> FrozenAdapterConfig:
    """Make the entry of `frozen_adapters`, and raise unless a run can use it."""
    path = found.path
    if damage := describe_unfinished(path) or describe_zeros(open_weights(path)):
        raise CheckpointError(damage)
    source = open_source(Path(transformer_path)) if transformer_path else None
    table = source.time_table if source else None
    try:
        alpha = found.lora.alpha if StoredLora(path).lacks_alpha else None
        entry = FrozenAdapterConfig(path=str(path), use="validation", alpha=alpha)
        model = empty_transformer(source.config if source else base.transformer_config, torch.float32, table)
        adapter = FrozenAdapter.read(entry, model)
        if adapter.full_width and table is not None and not isinstance(base, Released):  # which is out of reach now
            open_time_embedder(base, adapter.full_width)
    except (ConfigError, ValueError) as error:  # the second is for damaged metadata
        raise CheckpointError(f"{path}: {error}") from None
    if adapter.is_for_one_pruned_file:
        problem = f"{path} has AdaLN keys for one pruned file, and h3core cannot tell whether that is yours."
        raise CheckpointError(f"{problem} Get the original LoRA, which h3core fits to your file.")
    return entry


def write_entry(run: Section, entry: FrozenAdapterConfig) -> None:
    alpha = f"    alpha: {entry.alpha:g}\n" if entry.alpha else ""
    run.entries["frozen_adapters"] = (
        "frozen_adapters:  # a few-step LoRA. If you remove it, also remove the keys that validation has for it\n"
        f"  - path: {quote(entry.path)}\n    use: validation\n{alpha}"
    )


def write_schedule(validation: Section, lora: FewStepLora) -> None:
    """Put the LoRA's settings at the top of a trainer's validation section."""
    values = {
        "num_inference_steps": f"{lora.passes + 1}  # {lora.passes} passes of the few-step LoRA, and the final zero",
        "video_shift": f"{lora.shifts[0]:g}",
        "audio_shift": f"{lora.shifts[1]:g}",
    }
    if lora.levels:
        values["levels"] = str(list(lora.levels))
    if lora.step_kind != "euler":
        values["step_kind"] = lora.step_kind
    lines = {key: f"{validation.margin}{key}: {value}\n" for key, value in values.items()}
    validation.entries = lines | validation.entries | lines
