"""Point a recipe at the files that ComfyUI already has."""

from __future__ import annotations

import os
from pathlib import Path

from h3core.cli.recipe_edits.few_step import use_few_step_lora
from h3core.config.recipe import Recipe
from h3core.config.schema import under
from h3core.data.sources.folder import walk
from h3core.errors import ConfigError
from h3core.reporting.console import progress
from h3core.weights import kinds
from h3core.weights.comfyui.folders import local_path, model_folders
from h3core.weights.comfyui.search import COMPONENTS, SUFFIXES, Findings, find_components
from h3core.weights.pretrained import Pretrained, or_released


def use_comfyui(recipe: Recipe, folder: str) -> list[str]:
    """Set the `_path` key of each component that is found under `folder`, and validate under a few-step LoRA."""
    root = Path(os.path.abspath(local_path(folder, Path.cwd())))
    if not root.is_dir():
        raise ConfigError("--comfyui", f"{folder} is not a folder. Give ComfyUI's folder, or its models folder.")
    partition = "transformer_ref" if recipe.trainers[0].data.get("task") == "ref2va" else "transformer"
    base = recipe.run.get(kinds.BASE_KEY)
    model = or_released(lambda: Pretrained(os.path.expanduser(base), partition), partition, has_transformer=False)
    with under("--comfyui"):
        folders = model_folders(root)
        files = weight_files(folders)
        findings = search(files, model, allow_pruned=recipe.run.get("lora", {}) is not None)
    remarks = [*places_looked_in(folders), *(f"  Not used: {reason}" for reason in findings.passed_over)]
    if not findings.usable:
        problem = f"{root} contains no usable MiniMax H3 file. Download the files from Comfy-Org/MiniMax-H3 on the hub."
        raise ConfigError("--comfyui", "\n".join([problem, *remarks]))

    notes, previous = [f"Under {root}:"], kinds.BASE_KEY
    for component in COMPONENTS:
        key = f"{component}_path"
        if component not in findings.usable:
            notes.append(f"  {key}: none found, so the weights must come from {base}.")
            continue
        best, *others = findings.usable[component]
        recipe.run.set(key, str(best.path), after=previous)
        previous = key
        notes.append(f"  {key}: {best}")
        notes += [f"    or else {other}" for other in others]
        if component == "transformer" and kinds.partition_named(str(best.path)) is None:
            needed = kinds.ORIGINAL_FOLDERS[partition]
            notes.append(f"    The file does not say whether it is FL2VA or Ref2VA. Make sure that it is {needed}.")
    return notes + use_few_step_lora(recipe, files, model) + remarks


def places_looked_in(folders: list[Path]) -> list[str]:
    """Return a line for each folder that was searched, except those inside another one that exists."""
    there = [folder for folder in folders if folder.is_dir()]
    outer = [folder for folder in folders if not any(other in folder.parents for other in there)]
    return [
        f"  Looked in {os.path.abspath(folder)}"
        if folder in there
        else f"  ComfyUI's settings name {os.path.normpath(folder)}, which does not exist here."
        for folder in outer
    ]


def weight_files(folders: list[Path]) -> list[Path]:
    files: dict[str, Path] = {}  # links to one file count once, and keep their own name
    for folder in folders:
        for path in walk(folder, SUFFIXES):
            files.setdefault(os.path.realpath(path), path)
    return list(files.values())


def search(files: list[Path], model: Pretrained, *, allow_pruned: bool) -> Findings:
    with progress("Reading headers", len(files), transient=True) as bar:
        bar.iterable = files
        return find_components(bar, model, allow_pruned=allow_pruned)
