"""Point a recipe at the files that ComfyUI already has."""

from __future__ import annotations

import os
from pathlib import Path

from h3core.config.recipe import Recipe
from h3core.config.schema import under
from h3core.data.sources.folder import walk
from h3core.errors import ConfigError
from h3core.reporting.console import progress
from h3core.weights import kinds
from h3core.weights.comfyui.search import COMPONENTS, SUFFIXES, Findings, find_components, model_folders
from h3core.weights.pretrained import Pretrained, or_released


def use_comfyui(recipe: Recipe, folder: str) -> list[str]:
    """Set the `_path` key of each component that is found under `folder`."""
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    if not root.is_dir():
        raise ConfigError("--comfyui", f"{folder} is no folder. Give ComfyUI's folder, or the one of its models.")
    partition = "transformer_ref" if recipe.trainers[0].get("task") == "ref2va" else "transformer"
    base = recipe.run.get(kinds.BASE_KEY)
    model = or_released(lambda: Pretrained(os.path.expanduser(base), partition), partition, has_transformer=False)
    with under("--comfyui"):
        findings = search(root, model, allow_pruned=recipe.run.get("lora", {}) is not None)
    passed_over = [f"  Passed over: {reason}" for reason in findings.passed_over]
    if not findings.usable:
        problem = f"{root} holds no usable MiniMax H3 file. They are in Comfy-Org/MiniMax-H3 on the hub."
        raise ConfigError("--comfyui", "\n".join([problem, *passed_over]))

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
            notes.append(f"    Neither its header nor its name tells FL2VA from Ref2VA. Make sure that it is {needed}.")
    return notes + passed_over


def search(root: Path, model: Pretrained, *, allow_pruned: bool) -> Findings:
    files: dict[str, Path] = {}  # links to one file count once, and keep their own name
    for folder in model_folders(root):
        for path in walk(folder, SUFFIXES):
            files.setdefault(os.path.realpath(path), path)
    with progress("Reading headers", len(files), transient=True) as bar:
        bar.iterable = files.values()
        return find_components(bar, model, allow_pruned=allow_pruned)
