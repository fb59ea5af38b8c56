"""Find H3's four files among ComfyUI's models by their headers, and choose where there are several."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from h3core.errors import CheckpointError, ConfigError
from h3core.weights import kinds
from h3core.weights.comfyui.files import check_single_file
from h3core.weights.comfyui.text_encoder import TABLE, TEXT_LAYER
from h3core.weights.damage import describe_unfinished, describe_zeros
from h3core.weights.pretrained import Pretrained
from h3core.weights.shards import Shards, open_weights
from h3core.weights.source import TIME_TABLE, open_source

SUFFIXES = (".safetensors", ".gguf")  # the second only to say that it cannot be read
COMPONENTS = {"transformer": kinds.TRANSFORMER, **kinds.COMPONENTS}
# The transformer stays in memory, so int8 is best. The encoders only pass through it, so the most exact is.
TRANSFORMER_PREFERENCE = ("int8", "unquantised", "fp8", "nvfp4")
ENCODER_PREFERENCE = ("unquantised", "int8", "fp8", "nvfp4")


class Candidate(NamedTuple):
    path: Path
    precision: str
    pruned: bool

    def __str__(self) -> str:
        form = f"pruned, {self.precision}" if self.pruned else self.precision
        return f"{self.path} ({form}, {self.path.stat().st_size / 2**30:.2f} GiB)"


@dataclass
class Findings:
    usable: dict[str, list[Candidate]] = field(default_factory=dict)  # by component, the best first
    passed_over: list[str] = field(default_factory=list)  # H3's files that cannot serve, each with the reason


def find_components(files: Iterable[Path], model: Pretrained, *, allow_pruned: bool) -> Findings:
    """Sort `files` by what they are, keeping those that fit the base and its partition."""
    findings = Findings()
    found: dict[str, list[Candidate]] = defaultdict(list)
    for path in files:
        try:
            shards = open_weights(path)
        except CheckpointError:
            if "h3" in path.name.lower():
                unreadable = f"{path} is cut short, a broken link, or not a safetensors file."
                findings.passed_over.append(describe_unfinished(path) or unreadable)
            continue
        kind = kinds.identify(shards.meta_tensors, shards.metadata)
        if kind == kinds.IMAGE_MODEL:
            findings.passed_over.append(f"{path} is {kind.description}.")
        for component, wanted in COMPONENTS.items():
            if kind != wanted:
                continue
            if damage := describe_unfinished(path) or describe_zeros(shards):
                findings.passed_over.append(damage)
            else:
                pruned = any(name.endswith(TIME_TABLE) for name in shards)
                found[component].append(Candidate(path, precision_of(shards), pruned))

    for component in COMPONENTS:  # the transformer first, since the text encoder must fit it
        for candidate in sorted(found[component], key=lambda one: rank(component, one, model.partition)):
            try:
                if component == "transformer":
                    check_transformer(candidate, model, allow_pruned)
                else:
                    check_single_file(model, component, str(candidate.path))
                if component == "text_encoder":
                    check_encoder_size(candidate.path, findings, model)
            except (CheckpointError, ConfigError) as error:
                findings.passed_over.append(str(error))
            else:
                findings.usable.setdefault(component, []).append(candidate)
    return findings


def precision_of(shards: Shards) -> str:
    dtypes = {tensor.dtype for name, tensor in shards.meta_tensors.items() if name.endswith(".weight")}
    for dtype, name in ((torch.uint8, "nvfp4"), (torch.float8_e4m3fn, "fp8"), (torch.int8, "int8")):
        if dtype in dtypes:
            return name
    return "unquantised"


def rank(component: str, candidate: Candidate, partition: str) -> tuple[bool | int | str, ...]:
    """Make a sort key, best first. A published name comes before what may be somebody's fine-tune or merge."""
    is_transformer = component == "transformer"
    preference = TRANSFORMER_PREFERENCE if is_transformer else ENCODER_PREFERENCE
    return (
        is_transformer and kinds.partition_named(str(candidate.path)) != partition,
        not candidate.path.name.startswith(("minimax_h3_", "qwen3vl_32b_minimax_h3_")),
        preference.index(candidate.precision),
        not candidate.pruned,
        len(candidate.path.name),
        str(candidate.path),
    )


def check_transformer(candidate: Candidate, model: Pretrained, allow_pruned: bool) -> None:
    path = candidate.path
    if kinds.partition_named(str(path)) not in (None, model.partition):
        needed = kinds.ORIGINAL_FOLDERS[model.partition]
        raise ConfigError("", f"{path} is named like the other partition, but this recipe trains {needed}.")
    if candidate.pruned and not allow_pruned:
        raise ConfigError("", f"{path} is pruned, so it can only train a LoRA, but this recipe trains full weights.")
    try:
        model.check_transformer(open_source(path).config)
    except ConfigError as error:
        raise ConfigError("", f"{path}: {error}") from None


def check_encoder_size(path: Path, findings: Findings, model: Pretrained) -> None:
    """Refuse the smaller Qwen3-VL files of other models. Offline, there is no base config to compare them with."""
    transformers = findings.usable.get("transformer")
    width = open_source(transformers[0].path).config["text_dim"] if transformers else None
    if width is None and model.config("text_encoder") is None:
        width = model.geometry.text_dim
    tensors = open_weights(path).meta_tensors
    table = next(tensor for name, tensor in tensors.items() if name.endswith(TABLE))
    if width not in (None, table.shape[1]) or not any(f"layers.{TEXT_LAYER - 1}." in name for name in tensors):
        raise ConfigError("", f"{path} is a Qwen3-VL model of the wrong size for this transformer.")
