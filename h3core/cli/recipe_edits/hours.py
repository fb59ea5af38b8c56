"""Fit a recipe to the time that the user has, and say in it which shortcuts that took."""

from __future__ import annotations

import argparse
import textwrap

import torch
import yaml

from h3core.cli.plan import Machine, plan_config
from h3core.config.recipe import Recipe
from h3core.engine.config import load_config
from h3core.engine.planning.saving.fitting import fit_to_hours
from h3core.engine.planning.saving.savings import Planned, Saving
from h3core.engine.planning.time.estimate import ASSUMED_FILES, span
from h3core.errors import ConfigError


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise ConfigError("--hours", "this machine has no GPU to measure. Name the card, as in --gpu rtx4090.")


def use_hours(recipe: Recipe, args: argparse.Namespace) -> list[str]:
    machine = Machine.of(args)
    if machine is None:
        require_gpu()
    whole = plan_config(load_config(yaml.safe_load(str(recipe))), machine)
    if not whole.plan.fits:
        fix = "Give ComfyUI's folder with --comfyui to use its int8 file, or name a larger machine with --ram-gb."
        raise ConfigError("--hours", f"the recipe does not fit {machine or 'this machine'}. {fix}\n{whole.plan}")
    if whole.plan.time is None:
        raise ConfigError("--hours", "the card could not be measured. Name it, as in --gpu rtx4090.")
    taken, planned = fit_to_hours(whole, args.hours)

    for number, saving in enumerate(taken, 1):
        for key, value in saving.changes.items():
            keys = key.split(".")
            section, keys = (recipe.trainers[int(keys[1])], keys[2:]) if keys[0] == "trainers" else (recipe.run, keys)
            section.put(keys, value, f"shortcut {number}")
    recipe.run.put(["max_train_hours"], args.hours, "if the card is slower than planned, the run takes fewer steps")
    summary = summary_of(planned, whole, machine, bool(taken))
    lines = [summary, *(line for number, saving in enumerate(taken, 1) for line in explained(number, saving))]
    recipe.run.preamble += "#\n" + "".join(map(commented, lines))
    return [summary, *(f"  {saving.shortcut.name}: saves {saving.hours:.2g} hours" for saving in taken)]


def summary_of(planned: Planned, whole: Planned, machine: Machine | None, has_shortcuts: bool) -> str:
    time = planned.plan.time
    assert time
    assert time.hours
    basis = f"on {machine}, estimated from peak rates" if machine else f"on this {time.speed.card}, as measured"
    summary = f"This run takes {span(*map(sum, time.hours))} hours {basis}"
    summary += "." if time.counted else f", if each dataset has {ASSUMED_FILES} files."
    if not has_shortcuts:
        return f"{summary} It needs no shortcut."
    return f"{summary} Without these shortcuts, the safest first, it would take up to {whole.hours:.1f}:"


def explained(number: int, saving: Saving) -> list[str]:
    shortcut = saving.shortcut
    title = f"Shortcut {number}, {shortcut.name}, saves {saving.hours:.2g} hours."
    return [title, f"  Risk: {shortcut.risk}", f"  Evidence: {shortcut.evidence}"]


def commented(line: str) -> str:
    return textwrap.fill(line, 120, initial_indent="# ", subsequent_indent="#     " if line[0] == " " else "# ") + "\n"
