"""h3core init: write a starting config from a recipe."""

from __future__ import annotations

import argparse
import json
import math
import os
import shlex
from pathlib import Path

from h3core.cli.recipe_edits.trigger import use_trigger
from h3core.config.recipe import Recipe, recipe_files, recipe_summaries
from h3core.errors import ConfigError, suggest
from h3core.files import write_text


def recipes() -> dict[str, str]:
    return {name: path.read_text(encoding="utf-8") for name, path in recipe_files().items()}


def run(args: argparse.Namespace) -> int:
    if args.list:
        for name, text in recipe_summaries().items():
            print(f"{name:<18}{text}")
        return 0
    known, output = recipes(), Path(args.output)
    if args.recipe not in known:
        raise ConfigError("--recipe", f"unknown recipe {args.recipe!r}. {suggest(args.recipe, known)}")
    if output.exists():
        raise ConfigError("--output", f"{output} already exists. Choose another name.")
    recipe = Recipe(known[args.recipe])
    if args.output_dir is not None:
        recipe.run.set("output_dir", args.output_dir)
    notes = fit_recipe(recipe, args)
    write_text(output, str(recipe))
    if args.json:
        print(json.dumps({"config": str(output), "notes": notes}))
        return 0
    for note in notes:
        print(note)
    print(f"Wrote {output}. Read it through and write your own validation prompts; then:")
    machine = ["--gpu", args.gpu] * bool(args.gpu) + ["--ram-gb", f"{args.ram_gb or 0:g}"] * bool(args.ram_gb)
    for command, flags in (("check", []), ("plan", machine), ("train", [])):
        print(" ", shlex.join(["h3core", command, "--config", str(output), *flags]))
    return 0


def fit_recipe(recipe: Recipe, args: argparse.Namespace) -> list[str]:
    """Apply the arguments, and return what the user should know. The late imports keep torch out of a plain copy."""
    notes, unchanged = [], str(recipe)
    if args.dataset is not None and not Path(args.dataset).exists():
        raise ConfigError("", f"{args.dataset} does not exist. Give a folder of clips, or a manifest.")
    for flag, value in (("--gpu", args.gpu), ("--ram-gb", args.ram_gb)):
        if value is not None and args.hours is None:
            raise ConfigError(flag, "has no effect without --hours.")
    if args.hours is not None and not 0 < args.hours < math.inf:
        raise ConfigError("--hours", f"must be above 0, got {args.hours:g}.")
    if args.model is not None:
        from h3core.cli.recipe_edits.depth import use_depth

        recipe.run.set("pretrained_model_name_or_path", args.model)
        notes += use_depth(recipe, args.model)
    if args.trigger is not None:
        use_trigger(recipe, args.trigger)
    elif placeholder := recipe.trainers[0].data.get("trigger_word"):
        notes.append(f"The config uses the recipe's trigger word, '{placeholder}'. Set your own with --trigger.")
    if args.comfyui is not None:
        from h3core.cli.recipe_edits.comfyui import use_comfyui

        notes += use_comfyui(recipe, args.comfyui)
    if args.dataset is not None:
        from h3core.cli.recipe_edits.dataset import use_dataset

        notes += use_dataset(recipe, args.dataset)
    if args.hours is not None:
        from h3core.cli.recipe_edits.hours import use_hours

        notes += use_hours(recipe, args)
    if str(recipe) != unchanged or args.dataset is not None:
        from h3core.cli.recipe_edits.checking import check_recipe

        notes += check_recipe(recipe, has_dataset=args.dataset is not None)
    if missing := [name for name in files_named(recipe) if not os.path.exists(name)]:
        fix = "The config cannot be trained until you create or change them."
        notes.append(f"These paths in the config do not exist yet: {', '.join(missing)}. {fix}")
    return notes


def files_named(recipe: Recipe) -> list[str]:
    """List the data folders and the validation prompts' files that the recipe names."""
    names = []
    for trainer in recipe.trainers:
        names += [
            trainer.data.get("dataset_name"),
            trainer.data.get("guide_dir"),
            *trainer.data.get("reference_dirs", []),
        ]
        for prompt in trainer.validation.get("prompts", []):
            if isinstance(prompt, dict):
                names += [prompt[key] for key in ("first_frame", "last_frame", "edit") if key in prompt]
                names += prompt.get("references", [])
    return list(filter(None, dict.fromkeys(names)))
