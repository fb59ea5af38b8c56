"""h3core lora: inspect, resize or merge LoRAs, or extract one from a full fine-tune."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from h3core.custom_modules.lora.adapters import select
from h3core.errors import ConfigError
from h3core.reporting.console import progress
from h3core.weights.hub import locate
from h3core.weights.lora_file import FILE_DTYPES
from h3core.weights.lora_tools.extract import extract
from h3core.weights.lora_tools.inspect import inspect
from h3core.weights.lora_tools.low_rank import Errors, Target
from h3core.weights.lora_tools.merge import merge
from h3core.weights.lora_tools.resize import resize
from h3core.weights.stored_lora import StoredLora, Strength

BAR_WIDTH = 40


def run(args: argparse.Namespace) -> int:
    dtype = FILE_DTYPES.get(args.dtype)
    if args.tool == "inspect":
        found = inspect(locate(args.file), dtype, args.lora_alpha)
        print(json.dumps(found, indent=1) if args.json else "\n".join(described(found)))
        return 0
    destination, target = Path(args.destination), Target(args.rank, args.energy)
    errors: Errors | None
    if args.tool == "resize":
        errors = resize(locate(args.file), destination, target, dtype, args.lora_alpha, with_bar)
    elif args.tool == "merge":
        errors = merge(sources_of(args), destination, target, args.to, dtype, args.lora_qkv)
    else:
        choose = partial(chosen_layers, args.layers)
        errors = extract(args.tuned, args.base, destination, target, choose, args.to, dtype, args.qkv, with_bar)
    print(*summary(destination, errors), sep="\n")
    return 0


def with_bar(names: Sequence[str]) -> Iterator[str]:
    with progress("Decomposing", len(names), transient=True) as bar:
        bar.iterable = names
        yield from bar


def sources_of(args: argparse.Namespace) -> list[tuple[Path, Strength]]:
    count = len(args.files)
    for flag, values in (("--strengths", args.strengths), ("--lora-alpha", args.lora_alpha)):
        if values is not None and len(values) != count:
            raise ConfigError(flag, f"has {len(values)} value(s) for {count} file(s). The last name is DEST.")
    strengths = map(Strength, args.strengths or [1.0] * count, args.lora_alpha or [None] * count)
    return list(zip(map(locate, args.files), strengths, strict=True))


def chosen_layers(patterns: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    """Pick the layers that match, as `lora.target_modules` does. Without patterns, pick all."""
    try:
        return select(patterns, names) if patterns else names
    except ConfigError as error:
        raise ConfigError("--layers", error.problem) from None


def summary(destination: Path, errors: Errors | None) -> Iterator[str]:
    written = StoredLora(destination)
    layers = f"{len(written.layers)} layers of rank {span(list(written.ranks.values()))}"
    yield f"Wrote {destination}: {layers}, {in_mib(written.file.stat().st_size)}."
    is_rounded = any(form.element_size() < 4 for form in written.tensors.meta_tensors.values())
    rounding = ", apart from the rounding to 16 bits" * is_rounded
    if errors is None:
        yield f"It is the exact sum{rounding}."
        return
    worst, by_layer = max(errors.by_layer, key=errors.by_layer.__getitem__), errors.by_layer
    yield f"Error: {errors.overall:.3%} of the update (Frobenius norm){rounding}."
    if by_layer[worst] > 1e-5:
        kept = f"It keeps {1 - errors.overall**2:.2%} of the energy."
        yield f"{kept} The worst layer is {worst}, with an error of {by_layer[worst]:.1%}."
        if any(name.endswith("qkv_proj") for name in errors.ranks):
            yield "In this dialect Q, K and V are one layer, and share its rank. In diffusers' each has its own."
    if others := [name for name in errors.energies if name not in errors.ranks]:
        yield f"That includes {len(others)} changed tensor(s) that the LoRA leaves out, such as {others[0]}."


def described(found: dict[str, Any]) -> Iterator[str]:
    guessed = " (the file states none, so this is a guess)" * found["alpha_is_guessed"]
    facts = {
        "Dialect": found["dialect"],
        "Size": f"{in_mib(found['bytes'])}, in {' and '.join(found['dtypes'])}",
        "Rank": span(found["ranks"]),
        "Alpha": span(found["alphas"]) + guessed,
    }
    for key in ("trigger_words", "base", "partition", "step"):  # as JSON, since a stranger's file may hold anything
        facts[key.replace("_", " ").capitalize()] = (
            json.dumps(found[key], ensure_ascii=False) if found[key] else "not stated"
        )
    if other := found.get("in_dtype"):
        facts[f"In {other['dtype']}"] = f"{in_mib(other['bytes'])}, with an error of {other['error']:.3%}"
    yield found["file"]
    yield from (f"  {name + ':':<15}{text}" for name, text in facts.items())
    yield f"{len(found['layers'])} layers" + f", and {len(found['differences'])} whole differences" * bool(
        found["differences"]
    )
    yield from (f"  {count:>4} {kind}" for kind, count in found["layer_kinds"].items())
    yield "Strength by block (the norm of the update)"
    strongest = max(found["strength_by_block"].values()) or 1
    for block, strength in found["strength_by_block"].items():
        yield f"  {block:>5} {strength:>9.3g} {'#' * round(BAR_WIDTH * strength / strongest)}"


def span(values: Sequence[float]) -> str:
    ends = dict.fromkeys([min(values), max(values)] if values else [])
    return " to ".join(f"{end:g}" for end in ends) or "none"


def in_mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
